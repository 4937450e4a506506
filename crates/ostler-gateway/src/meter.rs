//! Reads usage out of a reply as it streams past.

use crate::Usage;
use crate::api::{Api, Tally};

pub(crate) struct Meter {
    api: &'static dyn Api,
    /// An unfinished line of an event stream, or all of any other reply.
    pending: Vec<u8>,
    is_event_stream: bool,
    tally: Tally,
}

impl Meter {
    pub fn new(api: &'static dyn Api, is_event_stream: bool) -> Self {
        Self { api, pending: Vec::new(), is_event_stream, tally: Tally::default() }
    }

    pub fn feed(&mut self, chunk: &[u8]) {
        if !self.is_event_stream {
            return self.pending.extend_from_slice(chunk);
        }
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.pending.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                self.read_pending();
            }
        }
    }

    fn read_pending(&mut self) {
        let json = if self.is_event_stream { self.pending.strip_prefix(b"data:") } else { Some(&self.pending[..]) };
        if let Some(Ok(reply)) = json.map(serde_json::from_slice) {
            self.api.read(&reply, &mut self.tally);
        }
        self.pending.clear();
    }

    /// `None` if the reply ended before it gave its final figures.
    pub fn finish(mut self) -> Option<Usage> {
        self.read_pending();
        self.tally.complete.then_some(self.tally.usage)
    }
}
