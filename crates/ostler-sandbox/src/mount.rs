//! Something of the host's, and where a sandbox sees it.

use std::path::PathBuf;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Writable, with every write thrown away afterwards.
    Throwaway,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    pub host: PathBuf,
    pub inside: PathBuf,
    pub access: Access,
}

impl Mount {
    pub fn new(host: impl Into<PathBuf>, inside: impl Into<PathBuf>, access: Access) -> Self {
        Self { host: host.into(), inside: inside.into(), access }
    }
}
