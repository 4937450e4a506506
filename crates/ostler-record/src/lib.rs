//! What an agent did, as bytes: events, their hash chain, their compressed segments, and redaction.
//!
//! This crate does not know where the bytes are kept.

mod chain;
mod event;
mod redact;
mod segment;

pub use chain::Link;
pub use event::{Event, Header, Kind, Status};
pub use redact::{Redactor, find_secret};
pub use segment::{Corrupt, Segment};
