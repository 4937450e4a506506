//! A compressed stretch of events.

use crate::event::encode;
use crate::{Event, Header};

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
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    pub headers: Vec<u8>,
    pub payloads: Vec<u8>,
}

impl Segment {
    pub fn pack(events: &[Event]) -> Self {
        let (headers, payloads): (Vec<&Header>, Vec<&String>) =
            events.iter().map(|event| (&event.header, &event.payload)).unzip();
        let compress = |bytes: Vec<u8>| zstd::bulk::compress(&bytes, 3).expect("compressing in memory cannot fail");
        Self { headers: compress(encode(&headers)), payloads: compress(encode(&payloads)) }
    }

    pub fn unpack(&self) -> Result<Vec<Event>, Corrupt> {
        let headers: Vec<Header> = postcard::from_bytes(&zstd::decode_all(&self.headers[..])?)?;
        let payloads: Vec<String> = postcard::from_bytes(&zstd::decode_all(&self.payloads[..])?)?;
        if headers.len() != payloads.len() {
            return Err(Corrupt::Uneven);
        }
        Ok(headers.into_iter().zip(payloads).map(|(header, payload)| Event { header, payload }).collect())
    }
}
