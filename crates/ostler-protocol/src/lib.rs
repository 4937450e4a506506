//! Harness protocol 0.1: JSON-RPC 2.0, one object a line.
//!
//! This crate knows what a message means and whether it is legal on the wire. It knows nothing of phases or time.

mod frame;
mod monitor;
mod types;

pub use frame::{Frame, LINE_BYTES_MAX, RpcError, method};
pub use monitor::{Inbound, Monitor, Request, Violation};
pub use types::*;

pub const VERSION: &str = "0.1";

/// The extension under which a harness may ask Ostler to prepare, brief and check its stages.
pub const STAGES_EXTENSION: &str = "stages";

/// Versions are compatible when their major numbers are equal.
pub fn compatible(version: &str) -> bool {
    version.split('.').next() == VERSION.split('.').next()
}
