//! A verified change on offer. A run and those that were sent back from it make one proposal.

use serde::{Deserialize, Serialize};

/// A person's approval. It lapses when the patch changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    pub by: String,
    pub patch: String,
}

/// A check's result that Ostler did not see for itself. It can block a change, and never clear one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Reported {
    pub name: String,
    /// `None` while it runs.
    pub passed: Option<bool>,
}

/// Where a change goes in its branch: `commit`, on top of `onto`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub onto: String,
    pub commit: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PullState {
    /// It is being pushed, or that failed.
    #[default]
    Unopened,
    Open,
    Closed,
    Merged,
}

/// The proposal on an outside forge, as it was last seen.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Pull {
    pub number: Option<u64>,
    pub url: Option<String>,
    pub state: PullState,
    /// `None` while the forge is working it out.
    pub mergeable: Option<bool>,
    /// Its head on the forge.
    pub head: Option<String>,
    /// Each commit that Ostler has pushed to its branch, or was about to, with the run's head that it stands for.
    pub pushed: Vec<(String, String)>,
    /// Whether the last of those is signed.
    pub is_signed: bool,
    /// The branch that it would be merged into.
    pub base: Option<String>,
    pub merged_as: Option<String>,
    /// Those who approve of the commit that was last pushed.
    pub approvers: Vec<String>,
    /// Those whose latest review asks for changes.
    pub objectors: Vec<String>,
    pub results: Vec<Reported>,
    /// The remarks that an agent has been given.
    pub answered: Vec<String>,
}

impl Pull {
    /// The commit that was pushed for this head of the run's.
    pub fn commit_for(&self, head: &str) -> Option<&str> {
        self.pushed.last().filter(|(_, stands_for)| stands_for == head).map(|(commit, _)| &**commit)
    }
}
