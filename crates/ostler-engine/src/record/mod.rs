//! The record: recording agents that Ostler did not start, signing for changes, and reading and checking it all.
//!
//! Only the daemon writes the store. A [`Recorder`] writes to the spool, and an [`Archive`] only reads, so both work
//! with no daemon.

mod archive;
mod attest;
mod evidence;
mod inspect;
mod reading;
mod recorder;
mod spool;
mod upkeep;
mod verify;
mod why;
mod writer;

pub use archive::{Archive, SessionView};
pub(crate) use attest::Statement;
pub(crate) use evidence::statements;
pub use evidence::{Bundle, Evidence, Fit};
pub use recorder::{Pace, RecordOptions, Recorder};
pub use upkeep::PublicKey;
pub use verify::{Coverage, Extent, Verification};
pub use why::Why;
