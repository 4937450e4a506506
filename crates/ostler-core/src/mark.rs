//! Labels and evals: what someone says of a run, or measures of its work.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Millis;

/// They are part of the run's state.
pub const MARKS_MAX: usize = 100;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mark {
    pub run: String,
    /// The run's work at the time.
    pub commit: String,
    pub name: String,
    #[serde(flatten)]
    pub claim: Claim,
    /// A person's email, an agent's name, or `ostler` for a bake-off's score.
    pub by: String,
    pub at: Millis,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Claim {
    Label { value: String },
    Eval { value: f64, command: Option<String> },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SignedMark {
    #[serde(flatten)]
    pub mark: Mark,
    /// DSSE, as JSON text.
    pub envelope: String,
}

impl std::fmt::Display for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.claim {
            Claim::Label { value } if value.is_empty() => write!(f, "{}, by {}", self.name, self.by),
            Claim::Label { value } => write!(f, "{} = {value}, by {}", self.name, self.by),
            Claim::Eval { value, .. } => write!(f, "{} = {value}, by {}", self.name, self.by),
        }
    }
}
