//! What an agent did, as bytes: events, their redaction, hash chain and segments, signatures, and the checking of all these.
//!
//! This crate does not know where the bytes are kept.

pub mod audit;
mod chain;
mod envelope;
mod event;
mod intake;
pub mod otlp;
mod redact;
mod segment;
mod session;

pub use chain::Link;
pub use envelope::{Envelope, Key, KeyError, Keyring, Predicate, SignatureError, Statement, Subject};
pub use event::{Event, Header, Kind, REMAINDER, Status};
pub use intake::{Intake, OnSecret};
pub use redact::{Redactor, find_secret, secrets_in};
pub use segment::{Corrupt, Payloads, SEGMENT_BYTES, Segment};
pub use session::{About, Batch, Boundary, Checkpoint, Session, State, Totals};
