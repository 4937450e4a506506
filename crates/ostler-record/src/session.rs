//! What is signed about a session, and how its events travel to the store.

use serde::{Deserialize, Serialize};

use crate::{Corrupt, Event, Header, Kind, Link, Predicate, REMAINDER, Segment, Subject};

/// More models than any session uses.
const MODELS_MAX: usize = 16;

/// What is fixed when a session starts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct About {
    pub id: String,
    pub started_at: u64,
    pub agent: String,
    pub run: Option<String>,
    pub stage: Option<String>,
    /// The git directory of its repository.
    pub repo: Option<String>,
    pub intent: Option<String>,
    /// The agent's own id for it, which a resume keeps.
    pub conversation: Option<String>,
    pub resumes: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Active,
    Suspended,
    Closed,
}

/// Why a checkpoint was made. The order of the variants is part of the spool's format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Boundary {
    Commit,
    Handoff,
    /// Ostler's own checks of the work were added.
    Verdict,
    Pause,
    End,
    /// The daemon died, and the agent with it.
    Crash,
    /// The recorder died, and the agent may have gone on.
    Lost,
}

impl Boundary {
    /// The boundary that these events cross, if any.
    pub fn within(events: &[Event]) -> Option<Self> {
        events.iter().rev().find_map(|event| match event.header.kind {
            Kind::Commit => Some(Self::Commit),
            Kind::Handoff => Some(Self::Handoff),
            _ => None,
        })
    }

    pub fn stops(self) -> bool {
        !matches!(self, Self::Commit | Self::Handoff | Self::Verdict)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub tool_calls: u64,
    pub tokens_in: Option<u64>,
    pub tokens_out: Option<u64>,
    /// Of the model calls that have a price.
    pub priced_micro_usd: Option<u64>,
    pub has_unpriced_calls: bool,
    pub models: Vec<String>,
    pub redactions: u64,
    /// Events that were too long to keep whole.
    pub cuts: u64,
    pub lost: u64,
}

impl Totals {
    pub fn add(&mut self, header: &Header) {
        let sum = |total: Option<u64>, more: Option<u64>| total.into_iter().chain(more).reduce(u64::saturating_add);
        self.tool_calls += u64::from(header.kind == Kind::ToolCall);
        self.cuts += u64::from(header.cut > 0);
        self.redactions = self.redactions.saturating_add(header.redactions);
        self.lost = self.lost.saturating_add(header.lost);
        if header.kind != Kind::ModelCall {
            return;
        }
        self.tokens_in = sum(self.tokens_in, header.tokens_in);
        self.tokens_out = sum(self.tokens_out, header.tokens_out);
        self.priced_micro_usd = sum(self.priced_micro_usd, header.cost_micro_usd);
        // A remainder with a cost makes up the whole that the agent stated.
        self.has_unpriced_calls =
            header.cost_micro_usd.is_none() || self.has_unpriced_calls && header.name != REMAINDER;
        let is_new = |model: &&String| !self.models.contains(model) && self.models.len() < MODELS_MAX;
        self.models.extend(header.model.as_ref().filter(is_new).cloned());
    }

    pub fn cost_micro_usd(&self) -> Option<u64> {
        self.priced_micro_usd.filter(|_| !self.has_unpriced_calls)
    }
}

/// A session as it stands. It is signed again at every write, and the earlier signature is not kept. That is why no
/// tail can be cut off unseen, even of a session that is still active.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session {
    #[serde(flatten)]
    pub about: About,
    /// Why it is no longer active.
    pub stopped: Option<Boundary>,
    /// How the agent itself said that it ended.
    pub outcome: Option<String>,
    pub updated_at: u64,
    pub events: u64,
    pub head: Link,
    pub checkpoints: u64,
    /// The payloads of this many events, from the first on, have aged out.
    pub aged: u64,
    /// Its seal was once found broken. Every later one says so, and so covers nothing up.
    pub was_altered: bool,
    /// How many of a recorder's batches have been taken in.
    pub batches: u64,
    /// The recorder's own note of how far it had read.
    pub progress: Option<String>,
    pub totals: Totals,
}

impl Session {
    pub fn new(about: About) -> Self {
        Self {
            head: Link::genesis(&about.id),
            updated_at: about.started_at,
            about,
            stopped: None,
            outcome: None,
            events: 0,
            checkpoints: 0,
            aged: 0,
            was_altered: false,
            batches: 0,
            progress: None,
            totals: Totals::default(),
        }
    }

    pub fn state(&self) -> State {
        match self.stopped {
            None => State::Active,
            Some(Boundary::End) => State::Closed,
            Some(_) => State::Suspended,
        }
    }
}

impl Predicate for Session {
    const TYPE: &'static str = "urn:ostler:session:1";

    fn subject(&self) -> Subject {
        Subject::of_chain(&self.about.id, self.head)
    }
}

/// A signed head that is kept for good.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub session: String,
    /// Counted from 1.
    pub number: u64,
    pub boundary: Boundary,
    pub at: u64,
    pub events: u64,
    pub head: Link,
}

impl Predicate for Checkpoint {
    const TYPE: &'static str = "urn:ostler:checkpoint:1";

    fn subject(&self) -> Subject {
        Subject::of_chain(&self.session, self.head)
    }
}

/// A recorder's events, already redacted. The order of the fields is part of the spool's format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    pub about: About,
    /// Counted from 0 in each session. One that comes again is ignored, and one that is skipped is a gap.
    pub number: u64,
    pub boundary: Option<Boundary>,
    pub outcome: Option<String>,
    pub progress: String,
    pub segment: Segment,
}

impl Batch {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_stdvec(self).expect("plain data always encodes");
        bytes.extend(crate::chain::digest(&bytes));
        bytes
    }

    /// Fails on a file that a power cut has damaged.
    pub fn decode(bytes: &[u8]) -> Result<Self, Corrupt> {
        let whole = bytes.split_last_chunk().filter(|(body, digest)| crate::chain::digest(body) == **digest);
        Ok(postcard::from_bytes(whole.ok_or(postcard::Error::DeserializeBadCrc)?.0)?)
    }
}
