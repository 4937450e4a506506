//! The chained audit log.

use ostler_core::Millis;
use ostler_core::supervisor::Event;
use ostler_record::Link;
use rusqlite::{Connection, OptionalExtension, params};

use crate::{Result, Store};

/// Bounds the memory of one read.
const PAGE_ROWS_MAX: u32 = 500;

#[derive(Debug, Clone)]
pub struct Operation {
    pub seq: u64,
    pub at: Millis,
    pub event: Event,
}

pub(crate) fn append(db: &Connection, run: &str, actor: &str, at: Millis, event: &Event) -> Result<()> {
    let mut last = db.prepare_cached("SELECT hash FROM operations ORDER BY seq DESC LIMIT 1")?;
    let previous = last.query_row([], |row| row.get(0)).optional()?.map_or_else(|| Link::genesis("operations"), Link);
    let body = serde_json::to_string(event)?;
    let hash = previous.then(format!("{at}\0{actor}\0{run}").as_bytes(), body.as_bytes());
    db.prepare_cached("INSERT INTO operations (at, actor, run, body, hash) VALUES (?, ?, ?, ?, ?)")?
        .execute(params![at as i64, actor, run, body, hash.0])?;
    Ok(())
}

impl Store {
    /// One page of a run's operations, oldest first.
    pub fn operations(&self, run: &str, after: u64) -> Result<Vec<Operation>> {
        let db = self.connection();
        let mut query =
            db.prepare_cached("SELECT seq, at, body FROM operations WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?")?;
        let rows = query.query_and_then(params![run, after as i64, PAGE_ROWS_MAX], |row| {
            let (seq, at, body): (i64, i64, String) = row.try_into()?;
            Ok(Operation { seq: seq as u64, at: at as u64, event: serde_json::from_str(&body)? })
        })?;
        rows.collect()
    }
}
