//! Sessions' events: compressed segments, of which the newest are small.

use std::ops::Range;

use ostler_core::{Millis, supervisor};
use ostler_record::audit::{Audit, Findings, SEGMENTS_AT_ONCE, Stored};
use ostler_record::{Event, Kind, Link, Payloads, SEGMENT_BYTES, Segment};

use crate::sessions::Open;
use crate::sql::{Db, Value, values};
use crate::{Result, Store, Writing};

/// What a segment of the tail counts as at least, which bounds their number.
const ROW_BYTES: u64 = 2048;

impl Open {
    pub fn add_segment(&mut self, db: &Writing<'_>, segment: &Segment) -> Result<()> {
        let (session, mut marks, mut commits) = (&mut self.session, Vec::new(), Vec::new());
        let first = session.events;
        session.head = segment.chain(session.head, |header, link| {
            marks.extend(link.mark());
            commits.extend(header.commit.clone().filter(|_| header.kind == Kind::Commit));
            session.totals.add(header);
            session.events += 1;
        })?;
        if session.events == first {
            return Ok(());
        }
        for commit in commits {
            db.run("INSERT INTO session_commits VALUES (?, ?) ON CONFLICT DO NOTHING", values![commit, self.row])?;
        }
        let loose = Some(segment.unpacked_bytes()).filter(|bytes| *bytes < SEGMENT_BYTES as u64 / 2);
        if loose.is_none() {
            self.merge_tail(db)?;
        }
        let stored =
            Stored { first, next: self.session.events, head: self.session.head, marks, segment: segment.clone() };
        self.insert(db, &stored, self.session.updated_at, loose.map_or(0, |bytes| bytes.max(ROW_BYTES)))?;
        let tail = "SELECT CAST(sum(loose) AS INTEGER) FROM segments WHERE session = ? AND loose > 0";
        if db.number(tail, values![self.row])? >= SEGMENT_BYTES as u64 { self.merge_tail(db) } else { Ok(()) }
    }

    fn insert(&self, db: &Writing<'_>, stored: &Stored, at: Millis, loose: u64) -> Result<()> {
        let Stored { first, next, head, marks, segment } = stored;
        let (Payloads::Kept(payloads) | Payloads::Digests(payloads)) = &segment.payloads;
        let upsert = "INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (session, next) DO UPDATE SET
            stored_at = excluded.stored_at, loose = excluded.loose, aged = excluded.aged, headers = excluded.headers, payloads = excluded.payloads";
        db.run(
            upsert,
            values![self.row, first, next, at, loose, segment.is_aged(), head.0, marks, segment.headers, payloads],
        )
        .map(drop)
    }

    /// Links and marks are carried over as they are stored, so that an edit stays as plain as it was.
    pub fn merge_tail(&self, db: &Writing<'_>) -> Result<()> {
        let tail = select(db, "session = ? AND loose > 0 ORDER BY first", values![self.row])?;
        let events: std::result::Result<Vec<_>, _> = tail.iter().map(|stored| stored.segment.unpack()).collect();
        let is_whole = tail.windows(2).all(|pair| pair[0].next == pair[1].first)
            && !tail.iter().any(|stored| stored.segment.is_aged());
        if let ([first, .., last], Ok(events), true) = (&tail[..], events, is_whole) {
            let marks = tail.iter().flat_map(|stored| stored.marks.iter().copied()).collect();
            let merged = Stored {
                first: first.first,
                next: last.next,
                head: last.head,
                marks,
                segment: Segment::pack(&events.concat()),
            };
            db.run("DELETE FROM segments WHERE session = ? AND loose > 0", values![self.row])?;
            return self.insert(db, &merged, self.session.updated_at, 0);
        }
        db.run("UPDATE segments SET loose = 0 WHERE session = ? AND loose > 0", values![self.row]).map(drop)
    }
}

fn select(db: &Db, rest: &str, values: &[Value<'_>]) -> Result<Vec<Stored>> {
    let stored = |(first, next, head, marks, headers, is_aged, payloads)| {
        let payloads = if is_aged { Payloads::Digests(payloads) } else { Payloads::Kept(payloads) };
        Stored { first, next, head: Link(head), marks, segment: Segment { headers, payloads } }
    };
    let query = format!("SELECT first, next, head, marks, headers, aged, payloads FROM segments WHERE {rest}");
    Ok(db.all(&query, values)?.into_iter().map(stored).collect())
}

const OF_SESSION: &str = "session = (SELECT number FROM sessions WHERE id = ?)";

impl Store {
    fn segments(&self, id: &str, events: Range<u64>, limit: usize) -> Result<Vec<Stored>> {
        let rest = format!("{OF_SESSION} AND next > ? AND first < ? ORDER BY next LIMIT ?");
        select(&self.connection(), &rest, values![id, events.start, events.end, limit as u64])
    }

    /// One segment's worth of events from number `from` on, counted from 0, with the number of the first of them.
    pub fn events(&self, id: &str, from: u64) -> Result<Option<(u64, Vec<Event>)>> {
        let Some(stored) = self.segments(id, from..u64::MAX, 1)?.pop() else { return Ok(None) };
        let events = stored.segment.unpack()?.into_iter().skip(from.saturating_sub(stored.first) as usize);
        Ok(Some((from.max(stored.first), events.collect::<Vec<_>>())).filter(|(_, events)| !events.is_empty()))
    }

    /// With `to_the_end`, whatever is stored past the signed length is looked at too.
    pub fn audit_events(&self, id: &str, mut audit: Audit, to_the_end: bool) -> Result<Findings> {
        let Range { mut start, end } = audit.range();
        let earlier = format!("{OF_SESSION} AND next <= ? ORDER BY next DESC LIMIT 1");
        let before = select(&self.connection(), &earlier, values![id, start])?.pop().map(|stored| stored.head);
        loop {
            let segments = self.segments(id, start..if to_the_end { u64::MAX } else { end }, SEGMENTS_AT_ONCE)?;
            let Some(last) = segments.last() else { return Ok(audit.finish()) };
            start = last.next;
            audit.check(&segments, before);
        }
    }

    /// Drops the payloads that were stored before `cutoff`, and logs that. Gives how many went. With no `hosted`
    /// repository, it takes the sessions that are of none.
    pub fn age_out(&self, hosted: Option<&str>, cutoff: Millis, at: Millis) -> Result<u64> {
        let due =
            "SELECT id FROM sessions WHERE number IN (SELECT session FROM segments WHERE aged = 0 AND stored_at < ?1)
                   AND (repo = ?2 OR ?2 IS NULL AND coalesce(repo, '') NOT LIKE 'hosted/%')";
        let mut count = 0;
        for id in self.strings(due, values![cutoff, hosted])? {
            // A few segments at a time, so that no run waits long for the store.
            while let swept @ 1.. = self.write(|db| age_some(db, &id, cutoff, at))? {
                count += swept;
            }
        }
        Ok(count)
    }
}

/// What is damaged is left as it is for `verify` to find.
fn age_some(db: &Writing<'_>, id: &str, cutoff: Millis, at: Millis) -> Result<u64> {
    let Ok(Some(mut open)) = Open::load(db, id) else { return Ok(0) };
    // Unlike `stored_at`, the start is signed.
    let (was_aged, cutoff) = (open.session.aged, if open.session.about.started_at < cutoff { cutoff } else { 0 });
    let rest = "session = ? AND next > ? AND stored_at < ? ORDER BY next LIMIT 32";
    for stored in select(db, rest, values![open.row, was_aged, cutoff])? {
        let Ok(segment) = stored.segment.aged() else { break };
        open.session.aged = stored.next;
        open.insert(db, &Stored { segment, ..stored }, at, 0)?;
    }
    let swept = open.session.aged - was_aged;
    if swept > 0 {
        open.session.updated_at = at;
        open.log(db, supervisor::Event::Swept { session: id.into(), events: swept })?;
        open.save(db)?;
    }
    Ok(swept)
}
