//! The hash chain over a session's events, and over the operation log.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link(#[serde(with = "hex")] pub [u8; 32]);

impl Link {
    /// Starting from the chain's name keeps one chain from passing as another.
    pub fn genesis(name: &str) -> Self {
        Self(Sha256::new().chain_update(b"ostler-chain-1\0").chain_update(name).finalize().into())
    }

    /// The payload enters by its digest, so that dropping it later weakens nothing else.
    pub fn then(self, header: &[u8], payload: &[u8]) -> Self {
        self.then_digest(header, &digest(payload))
    }

    pub(crate) fn then_digest(self, header: &[u8], payload_digest: &[u8; 32]) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(payload_digest).chain_update(header).finalize().into())
    }

    /// Stored for each event, to tell which one was edited. It proves nothing.
    pub fn mark(self) -> [u8; 4] {
        [self.0[0], self.0[1], self.0[2], self.0[3]]
    }
}

pub(crate) fn digest(payload: &[u8]) -> [u8; 32] {
    Sha256::digest(payload).into()
}

impl std::fmt::Display for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
