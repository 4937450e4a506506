//! One thing that happened in a session.

use serde::{Deserialize, Serialize};

/// The order of the variants is part of the stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Success,
    Failure,
    Rejected,
    Unresolved,
}

/// Everything but the payload. The order of the fields is part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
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

    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, crate::Corrupt> {
        Ok(postcard::from_bytes(bytes)?)
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}
