//! Agents' events: compressed segments, behind a small open tail.

use ostler_core::{Millis, supervisor};
use ostler_record::{Event, Link, Segment};
use rusqlite::{Connection, OptionalExtension, params};

use crate::{Result, Store, operations};

/// Large enough to compress well, and small enough to unpack for one page.
const SEGMENT_BYTES: i64 = 256 << 10;

pub struct SessionPage {
    pub events: Vec<Event>,
    pub open: bool,
}

struct Session {
    number: i64,
    open: bool,
    events: i64,
    head: Link,
    tail_bytes: i64,
}

impl Store {
    pub fn open_session(&self, run: &str, stage: &str, at: Millis) -> Result<String> {
        self.write(|db| {
            let earlier: u32 = db.query_row("SELECT count(*) FROM sessions WHERE run = ?", [run], |row| row.get(0))?;
            let id = format!("{run}.{}", earlier + 1);
            let insert = "INSERT INTO sessions (id, run, open, events, head, tail_bytes) VALUES (?, ?, 1, 0, ?, 0)";
            db.execute(insert, params![id, run, Link::genesis(&id).0])?;
            let opened = supervisor::Event::Session { id: id.clone(), stage: stage.into() };
            operations::append(db, run, "ostler", at, &opened)?;
            Ok(id)
        })
    }

    pub fn append(&self, id: &str, events: &[Event]) -> Result<()> {
        self.write(|db| {
            let mut session = Session::load(db, id)?;
            let mut insert = db.prepare_cached("INSERT INTO tails VALUES (?, ?, ?)")?;
            for event in events {
                let bytes = event.encode();
                insert.execute(params![session.number, session.events, bytes])?;
                session.events += 1;
                session.head = session.head.then_event(event);
                session.tail_bytes += bytes.len() as i64;
                if session.tail_bytes >= SEGMENT_BYTES {
                    session.seal_tail(db)?;
                }
            }
            session.save(db)
        })
    }

    pub fn close_sessions(&self, run: &str) -> Result<()> {
        for id in self.strings("SELECT id FROM sessions WHERE run = ? AND open", [run])? {
            self.write(|db| {
                let mut session = Session { open: false, ..Session::load(db, &id)? };
                session.seal_tail(db)?;
                session.save(db)
            })?;
        }
        Ok(())
    }

    pub fn sessions(&self, run: &str) -> Result<Vec<String>> {
        self.strings("SELECT id FROM sessions WHERE run = ? ORDER BY number", [run])
    }

    /// Events from number `from` on, at most one segment's worth. No events means that there are no more yet.
    pub fn session_page(&self, id: &str, from: u64) -> Result<SessionPage> {
        let db = self.connection();
        let (session, from) = (Session::load(&db, id)?, from as i64);
        let query =
            "SELECT first, headers, payloads FROM segments WHERE session = ? AND next > ? ORDER BY next LIMIT 1";
        let read = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, Segment { headers: row.get(1)?, payloads: row.get(2)? }));
        let found: Option<(i64, Segment)> = db.query_row(query, [session.number, from], read).optional()?;
        let events = match found {
            Some((first, segment)) => segment.unpack()?.into_iter().skip((from - first) as usize).collect(),
            None => session.tail(&db, from)?,
        };
        Ok(SessionPage { events, open: session.open })
    }
}

impl Session {
    fn load(db: &Connection, id: &str) -> Result<Self> {
        let mut query =
            db.prepare_cached("SELECT number, open, events, head, tail_bytes FROM sessions WHERE id = ?")?;
        let (number, open, events, head, tail_bytes) = query.query_row([id], |row| row.try_into())?;
        Ok(Self { number, open, events, head: Link(head), tail_bytes })
    }

    fn save(&self, db: &Connection) -> Result<()> {
        db.prepare_cached("UPDATE sessions SET open = ?, events = ?, head = ?, tail_bytes = ? WHERE number = ?")?
            .execute(params![self.open, self.events, self.head.0, self.tail_bytes, self.number])?;
        Ok(())
    }

    fn tail(&self, db: &Connection, from: i64) -> Result<Vec<Event>> {
        let mut query = db.prepare_cached("SELECT event FROM tails WHERE session = ? AND seq >= ? ORDER BY seq")?;
        query.query_and_then([self.number, from], |row| Ok(Event::decode(&row.get::<_, Vec<u8>>(0)?)?))?.collect()
    }

    fn seal_tail(&mut self, db: &Connection) -> Result<()> {
        let events = self.tail(db, 0)?;
        if !events.is_empty() {
            let (first, Segment { headers, payloads }) = (self.events - events.len() as i64, Segment::pack(&events));
            let values = params![self.number, first, self.events, self.head.0, headers, payloads];
            db.execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?)", values)?;
            db.execute("DELETE FROM tails WHERE session = ?", [self.number])?;
        }
        self.tail_bytes = 0;
        Ok(())
    }
}
