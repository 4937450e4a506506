//! A compressed stretch of events.

use serde::{Deserialize, Serialize};

use crate::chain::digest;
use crate::{Event, Header, Link};

/// Large enough to compress well, and small enough to unpack for one page.
pub const SEGMENT_BYTES: usize = 1 << 20;
/// Far above any segment that Ostler writes, so that a damaged one cannot exhaust memory.
const UNPACKED_BYTES_MAX: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Corrupt {
    #[error("a stored event does not decode: {0}")]
    Encoding(#[from] postcard::Error),
    #[error("a stored segment does not decompress: {0}")]
    Compression(#[from] std::io::Error),
    #[error("a stored segment's headers and payloads differ in number")]
    Uneven,
}

/// Headers and payloads are kept apart: each compresses better so, and payloads can be dropped alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    #[serde(with = "serde_bytes")]
    pub headers: Vec<u8>,
    pub payloads: Payloads,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Payloads {
    Kept(#[serde(with = "serde_bytes")] Vec<u8>),
    /// All that is left once they have aged out.
    Digests(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl Segment {
    pub fn pack(events: &[Event]) -> Self {
        fn pack(mut items: impl Iterator<Item = impl Serialize>, bytes: usize) -> Vec<u8> {
            let written = items.try_fold(Vec::with_capacity(bytes), |bytes, item| postcard::to_io(&item, bytes));
            compress(&written.expect("plain data always encodes"))
        }
        let payload_bytes = events.iter().map(|event| event.payload.len() + 3).sum();
        Self {
            headers: pack(events.iter().map(|event| &event.header), events.len() * 64),
            payloads: Payloads::Kept(pack(events.iter().map(|event| &event.payload), payload_bytes)),
        }
    }

    /// A payload that has aged out reads as empty.
    pub fn unpack(&self) -> Result<Vec<Event>, Corrupt> {
        let mut events = Vec::new();
        self.walk(|header, _, payload| {
            let payload = String::from_utf8_lossy(payload.unwrap_or_default()).into_owned();
            events.push(Event { header, payload });
        })?;
        Ok(events)
    }

    /// Calls `visit` with each event's header and the link after it, and gives the last link.
    pub fn chain(&self, mut link: Link, mut visit: impl FnMut(&Header, Link)) -> Result<Link, Corrupt> {
        let of_nothing = digest(b"");
        self.walk(|header, encoded, payload| {
            link = match payload {
                Ok([]) => link.then_digest(encoded, &of_nothing),
                Ok(payload) => link.then(encoded, payload),
                Err(digest) => link.then_digest(encoded, digest),
            };
            visit(&header, link);
        })?;
        Ok(link)
    }

    /// The same events, with only the digests of their payloads.
    pub fn aged(&self) -> Result<Self, Corrupt> {
        let mut digests = Vec::new();
        self.walk(|_, _, payload| digests.extend(payload.map_or_else(|digest| *digest, digest)))?;
        Ok(Self { headers: self.headers.clone(), payloads: Payloads::Digests(compress(&digests)) })
    }

    pub fn unpacked_bytes(&self) -> u64 {
        let (Payloads::Kept(payloads) | Payloads::Digests(payloads)) = &self.payloads;
        stated_size(&self.headers) + stated_size(payloads)
    }

    pub fn is_aged(&self) -> bool {
        matches!(self.payloads, Payloads::Digests(_))
    }

    /// Visits each header, its bytes, and its payload or else that payload's digest.
    fn walk(&self, mut visit: impl FnMut(Header, &[u8], Result<&[u8], &[u8; 32]>)) -> Result<(), Corrupt> {
        let (Payloads::Kept(packed) | Payloads::Digests(packed)) = &self.payloads;
        let (headers, payloads) = (decompress(&self.headers)?, decompress(packed)?);
        let (mut headers, mut payloads) = (&headers[..], &payloads[..]);
        while !headers.is_empty() {
            let (header, later_headers) = postcard::take_from_bytes(headers)?;
            let (payload, later_payloads) = match self.is_aged() {
                true => {
                    payloads.split_first_chunk().map(|(digest, rest)| (Err(digest), rest)).ok_or(Corrupt::Uneven)?
                }
                false => postcard::take_from_bytes(payloads).map(|(payload, rest)| (Ok(payload), rest))?,
            };
            visit(header, &headers[..headers.len() - later_headers.len()], payload);
            (headers, payloads) = (later_headers, later_payloads);
        }
        payloads.is_empty().then_some(()).ok_or(Corrupt::Uneven)
    }
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    zstd::bulk::compress(bytes, 1).expect("compressing in memory cannot fail")
}

fn decompress(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    zstd::bulk::decompress(bytes, stated_size(bytes) as usize)
}

fn stated_size(packed: &[u8]) -> u64 {
    zstd::zstd_safe::get_frame_content_size(packed).ok().flatten().unwrap_or(0).min(UNPACKED_BYTES_MAX)
}
