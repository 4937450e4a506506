//! Checks stored events against what was signed about them.

use std::ops::Range;

use rayon::prelude::*;
use serde::Serialize;

use crate::{Checkpoint, Envelope, Keyring, Link, Segment, Session};

/// How many segments are in memory, and checked side by side, at a time.
pub const SEGMENTS_AT_ONCE: usize = 8;
/// One edit can put everything after it out of step, and the first few faults say where.
const FAULTS_MAX: usize = 20;

/// A segment in its place: events `first` to `next - 1`, counted from 0.
#[derive(Debug, Clone)]
pub struct Stored {
    pub first: u64,
    pub next: u64,
    /// The link after its last event.
    pub head: Link,
    pub marks: Vec<u8>,
    pub segment: Segment,
}

/// A signed claim that the chain stood at `head` after this many events.
#[derive(Debug, Clone)]
pub struct Pin {
    pub events: u64,
    pub head: Link,
    pub by: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    Edited,
    /// It was stored once, and is gone. That is both an edit and something missing.
    Removed,
    /// It never arrived.
    Missing,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Fault {
    pub kind: FaultKind,
    /// A session's id, `operations`, or a commit.
    pub chain: String,
    /// The first and the last event that it concerns, counted from 1.
    pub events: Option<(u64, u64)>,
    pub detail: String,
}

/// What was checked of one chain.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Findings {
    pub events: u64,
    pub signed_heads: u64,
    pub not_retained: u64,
    #[serde(skip)]
    pub faults: Vec<Fault>,
}

impl Findings {
    /// `events` is counted from 0.
    pub fn fault(&mut self, kind: FaultKind, chain: &str, events: Option<Range<u64>>, detail: impl Into<String>) {
        let events = events.map(|range| (range.start + 1, range.end.max(range.start + 1)));
        if self.faults.iter().filter(|fault| fault.kind == kind).count() < FAULTS_MAX {
            self.faults.push(Fault { kind, chain: chain.into(), events, detail: detail.into() });
        }
    }
}

/// The check of one session. It is given the segments that hold [`Self::range`], in order.
pub struct Audit {
    id: String,
    aged: u64,
    length: u64,
    range: Range<u64>,
    pins: Vec<Pin>,
    /// Where the segments so far have ended.
    reached: Option<(u64, Link)>,
    /// Everything before this event is either vouched for or already reported.
    settled: u64,
    findings: Findings,
}

/// What one segment holds, worked out from the link before it.
#[derive(Default)]
struct Recomputed {
    damage: Option<(FaultKind, Range<u64>, String)>,
    /// For each pin in the segment, whether it holds.
    pins: Vec<bool>,
    gaps: Vec<(u64, u64)>,
}

impl Audit {
    /// `wanted` is widened to the next signed head, because nothing short of that vouches for it.
    pub fn new(
        session: &Session,
        checkpoints: &[String],
        keys: &Keyring,
        mut pins: Vec<Pin>,
        wanted: Range<u64>,
    ) -> Self {
        let (id, mut findings) = (&session.about.id, Findings::default());
        for (stored, number) in checkpoints.iter().zip(1..) {
            match Envelope::parse(stored).and_then(|envelope| envelope.open::<Checkpoint>(keys)) {
                Ok(found) if found.session == *id && found.number == number => {
                    pins.push(Pin { events: found.events, head: found.head, by: format!("checkpoint {number}") });
                }
                Ok(_) => findings.fault(FaultKind::Edited, id, None, format!("checkpoint {number} is another's")),
                Err(error) => findings.fault(FaultKind::Edited, id, None, format!("checkpoint {number}: {error}")),
            }
        }
        if checkpoints.len() as u64 != session.checkpoints {
            let detail = format!("{} of its {} checkpoints are stored", checkpoints.len(), session.checkpoints);
            findings.fault(FaultKind::Removed, id, None, detail);
        }
        if session.was_altered {
            findings.fault(FaultKind::Edited, id, None, "its seal was changed before a later write");
        }
        pins.push(Pin { events: session.events, head: session.head, by: "the session's seal".into() });
        pins.sort_by_key(|pin| pin.events);
        let length = pins.last().map_or(0, |pin| pin.events);
        let end = pins.iter().map(|pin| pin.events).find(|events| *events >= wanted.end).unwrap_or(length);
        let range = wanted.start.min(end)..end;
        Self { id: id.clone(), aged: session.aged, length, settled: range.start, range, pins, reached: None, findings }
    }

    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// `before` is the stored link ahead of the first segment of all. The next signed head vouches for it too.
    pub fn check(&mut self, segments: &[Stored], before: Option<Link>) {
        let Some(first) = segments.first() else { return };
        let at_start = (first.first == 0).then(|| Link::genesis(&self.id)).or(before).unwrap_or(first.head);
        let (mut reached, link) = self.reached.unwrap_or((first.first.min(self.range.start), at_start));
        let starts: Vec<Link> = [link].into_iter().chain(segments.iter().map(|stored| stored.head)).collect();
        let results: Vec<_> =
            segments.par_iter().zip(starts).map(|(stored, link)| self.recompute(stored, link)).collect();
        for (stored, result) in segments.iter().zip(results) {
            self.take(stored, result, reached);
            (reached, self.reached) = (stored.next, Some((stored.next, stored.head)));
        }
    }

    fn pins_in(&self, stored: &Stored) -> &[Pin] {
        let after = |events: u64| self.pins.partition_point(|pin| pin.events <= events);
        self.pins.get(after(stored.first)..after(stored.next)).unwrap_or_default()
    }

    fn recompute(&self, stored: &Stored, link: Link) -> Recomputed {
        let (mut result, mut number, mut marks) = (Recomputed::default(), stored.first, stored.marks.chunks(4));
        let (mut pins, mut differs_at) = (self.pins_in(stored).iter().peekable(), None);
        let head = stored.segment.chain(link, |header, link| {
            if marks.next() != Some(&link.mark()) {
                differs_at.get_or_insert(number);
            }
            result.gaps.extend((header.lost > 0).then_some((number, header.lost)));
            number += 1;
            while let Some(pin) = pins.next_if(|pin| pin.events == number) {
                result.pins.push(pin.head == link);
            }
        });
        let whole = stored.first..stored.next;
        result.damage = match (head, differs_at) {
            (Err(error), _) => Some((FaultKind::Edited, whole, error.to_string())),
            (_, at) if number < stored.next => {
                let at = at.unwrap_or(number);
                Some((FaultKind::Removed, at..at + stored.next - number, "deleted".into()))
            }
            (_, Some(at)) => Some((FaultKind::Edited, at..at + 1, "edited or moved".into())),
            (Ok(head), _) if head != stored.head || number != stored.next => {
                Some((FaultKind::Edited, whole, "edited".into()))
            }
            _ => None,
        };
        result
    }

    fn take(&mut self, stored: &Stored, result: Recomputed, reached: u64) {
        let (id, pins) = (self.id.clone(), self.pins_in(stored).to_vec());
        let findings = &mut self.findings;
        let damage = match reached.cmp(&stored.first) {
            std::cmp::Ordering::Less => Some((FaultKind::Removed, reached..stored.first, "deleted".into())),
            std::cmp::Ordering::Greater => Some((FaultKind::Edited, stored.first..reached, "stored twice".into())),
            std::cmp::Ordering::Equal => result.damage,
        };
        let covered = stored.next.min(self.range.end).saturating_sub(stored.first.max(self.range.start));
        findings.events += covered;
        if stored.segment.is_aged() {
            findings.not_retained += covered;
            if stored.next > self.aged {
                findings.fault(
                    FaultKind::Removed,
                    &id,
                    Some(stored.first..stored.next),
                    "payloads dropped, and not by a sweep",
                );
            }
        }
        if stored.next > self.length {
            findings.fault(
                FaultKind::Edited,
                &id,
                Some(self.length.max(stored.first)..stored.next),
                "added, and never signed",
            );
        }
        if let Some((kind, events, detail)) = damage {
            self.settled = stored.next;
            return findings.fault(kind, &id, Some(events), detail);
        }
        for (at, lost) in result.gaps.into_iter().filter(|(at, _)| self.range.contains(at)) {
            findings.fault(
                FaultKind::Missing,
                &id,
                Some(at..at + 1),
                format!("a gap: {lost} of the producer's events or batches never arrived"),
            );
        }
        for (pin, holds) in pins.iter().zip(result.pins) {
            findings.signed_heads += 1;
            if !holds && findings.faults.iter().all(|fault| fault.kind == FaultKind::Missing || fault.events.is_none())
            {
                let detail = format!("rewritten: the hashes agree with each other, and not with {}", pin.by);
                findings.fault(FaultKind::Edited, &id, Some(self.settled.min(pin.events - 1)..pin.events), detail);
            }
            self.settled = pin.events;
        }
    }

    pub fn finish(mut self) -> Findings {
        let reached = self.reached.map_or(self.range.start, |(reached, _)| reached);
        if reached < self.range.end {
            self.findings.fault(FaultKind::Removed, &self.id, Some(reached..self.range.end), "cut off");
        }
        self.findings
    }
}
