//! The model of a run, its lifecycle, and the supervisor that moves it.
//!
//! Invariant: no clock, disk, randomness or async, so that replaying inputs rebuilds any state.

pub mod attention;
pub mod governed;
pub mod group;
pub mod hosting;
pub mod lifecycle;
pub mod mark;
pub mod money;
pub mod policy;
pub mod proposal;
pub mod run;
pub mod supervisor;
pub mod text;
pub mod trailers;
pub mod verdict;

/// Milliseconds: a duration, or an instant counted from the Unix epoch.
pub type Millis = u64;

/// The snake_case name that a unit variant has in JSON.
pub fn name_of(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}

/// The SHA-256 of a value's compact JSON.
pub fn digest_of(value: &impl serde::Serialize) -> String {
    sha256(serde_json::json!(value).to_string())
}
