//! The conformance kit for harnesses, and the reference peer that it is tested with.
//!
//! This crate knows nothing of the store or the verifier.

mod fake;
mod kit;

pub use fake::{Mode, fake};
pub use kit::{CaseResult, check};
