//! One thing that happened in a session.

use serde::{Deserialize, Serialize};

/// The name of a model call that holds what an agent's own total has beyond the calls that it reported.
pub const REMAINDER: &str = "remainder";

/// The order of the variants is part of the stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Message,
    ModelCall,
    ToolCall,
    Handoff,
    Commit,
    TestResult,
    #[default]
    Custom,
}

/// The order of the variants is part of the stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Success,
    Failure,
    Rejected,
    Unresolved,
}

/// Everything but the payload. The order of the fields is part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct Header {
    /// Milliseconds from the Unix epoch.
    pub at: u64,
    pub kind: Kind,
    pub status: Status,
    /// The tool, the speaker of a message, or the type of a custom event.
    pub name: String,
    pub model: Option<String>,
    pub tokens_in: Option<u64>,
    pub tokens_out: Option<u64>,
    pub cost_micro_usd: Option<u64>,
    pub duration_ms: Option<u64>,
    pub commit: Option<String>,
    /// How many secrets were removed from the event.
    pub redactions: u64,
    /// How many bytes were left out of a payload, or a line, that was too long.
    pub cut: u64,
    /// How many events that belong before this one never arrived.
    pub lost: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub header: Header,
    /// Text. For a tool call: its input on the first line, then its output.
    pub payload: String,
}

impl Event {
    pub fn new(kind: Kind, status: Status, name: impl Into<String>, payload: impl Into<String>) -> Self {
        Self { header: Header { kind, status, name: name.into(), ..Header::default() }, payload: payload.into() }
    }

    /// Stands for events that never arrived.
    pub fn gap(lost: u64, why: &str, at: u64) -> Self {
        let header = Header { at, status: Status::Failure, name: "gap".into(), lost, ..Header::default() };
        Self { header, payload: why.into() }
    }

    pub fn commit(id: &str, subject: &str, at: u64) -> Self {
        let header =
            Header { at, kind: Kind::Commit, name: "commit".into(), commit: Some(id.into()), ..Header::default() };
        Self { header, payload: subject.into() }
    }
}
