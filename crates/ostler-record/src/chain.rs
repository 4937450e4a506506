//! The hash chain over a session's events, and over the operation log.

use sha2::{Digest, Sha256};

use crate::Event;
use crate::event::encode;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link(pub [u8; 32]);

impl Link {
    /// Starting from the chain's name keeps one chain from passing as another.
    pub fn genesis(name: &str) -> Self {
        Self(Sha256::new().chain_update(b"ostler-chain-1\0").chain_update(name).finalize().into())
    }

    /// The payload enters by its digest, so that dropping it later weakens nothing else.
    pub fn then(self, header: &[u8], payload: &[u8]) -> Self {
        let hasher = Sha256::new().chain_update(self.0).chain_update(Sha256::digest(payload)).chain_update(header);
        Self(hasher.finalize().into())
    }

    pub fn then_event(self, event: &Event) -> Self {
        self.then(&encode(&event.header), event.payload.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kind, Status};

    /// The digest was computed apart from this code, from the layout in docs/storage.md.
    #[test]
    fn the_hashed_bytes_are_pinned() {
        let mut event = Event::new(Kind::ToolCall, Status::Failure, "Bash", "ls");
        (event.header.at, event.header.tokens_in) = (300, Some(5));
        assert_eq!(encode(&event.header), b"\xac\x02\x02\x01\x04Bash\x00\x01\x05\x00\x00\x00\x00");
        let head = Link::genesis("s1").then_event(&event);
        assert_eq!(hex::encode(head.0), "ceb26e57221da806ecc5fe8f96955b01c65c19f6652a651c3b41ff61353ccad9");
    }
}
