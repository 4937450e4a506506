//! The board: one row for each run and each outside session.

use ostler_core::Millis;
use ostler_core::attention::{Level, Watch};
use ostler_core::supervisor::Event;
use ostler_core::text::first_line;

use crate::sql::values;
use crate::{Result, Store, Writing, operations};

/// The log is kept for good, and alerts leave the machine.
const REASON_CHARS_MAX: usize = 300;

/// Which rows to list.
#[derive(Debug, Clone, Copy)]
pub enum Watches<'a> {
    One(&'a str),
    /// Those that want a person first, then those at work, then the latest.
    Board,
    NeedingAPerson,
    /// Their process is thought to be alive, or they have an open request.
    Live,
    WithReason(&'a str),
}

/// Logs what is worth an alert, and each turn in an outside session.
pub(crate) fn change(db: &Writing<'_>, id: &str, at: Millis, change: impl FnOnce(&mut Watch)) -> Result<Watch> {
    let stored: Option<String> = db.one("SELECT state FROM watches WHERE id = ?", values![id])?;
    let before: Watch =
        stored.map_or_else(|| Ok(Watch { id: id.into(), ..Watch::default() }), |state| serde_json::from_str(&state))?;
    let mut watch = before.clone();
    change(&mut watch);
    if watch == before {
        return Ok(watch);
    }
    let level = watch.attention.as_ref().map(|attention| attention.level);
    let rank = match level.filter(|level| *level >= Level::Input) {
        Some(level) => level as u8,
        None => u8::from(watch.state == ostler_core::attention::State::Working || level == Some(Level::Warning)),
    };
    let upsert = "INSERT INTO watches VALUES (?1, ?2, ?3, ?4, ?5, ?6)
        ON CONFLICT (id) DO UPDATE SET rank = ?2, changed_at = ?3, is_live = ?4, reason = ?5, state = ?6";
    let is_live = watch.process.is_some() || !watch.asks.is_empty();
    db.run(
        upsert,
        values![id, u32::from(rank), at, is_live, crate::key(&watch.reason), serde_json::to_string(&watch)?],
    )?;
    let is_alert = watch.alerts > before.alerts;
    if is_alert || watch.run.is_none() && watch.state != before.state {
        let (state, reason, title) =
            (watch.state, first_line(&watch.reason, REASON_CHARS_MAX).unwrap_or_default(), watch.title.clone());
        let event = match level.filter(|_| is_alert) {
            Some(level) => Event::Alert { id: id.into(), agent: watch.agent.clone(), title, level, reason },
            None => Event::Attention { id: id.into(), state, reason },
        };
        operations::append(db, None, "ostler", at, &[event])?;
    }
    Ok(watch)
}

impl Store {
    pub fn change_watch(&self, id: &str, at: Millis, apply: impl FnOnce(&mut Watch)) -> Result<Watch> {
        self.write(|db| change(db, id, at, apply))
    }

    pub fn watches(&self, which: Watches<'_>, limit: u32) -> Result<Vec<Watch>> {
        let (rest, value) = match which {
            Watches::One(id) => ("id = ?1", id),
            Watches::Board => ("?1 = '' ORDER BY rank DESC, changed_at DESC", ""),
            Watches::NeedingAPerson => ("?1 = '' AND rank > 1 ORDER BY rank DESC, changed_at DESC", ""),
            Watches::Live => ("?1 = '' AND is_live = 1", ""),
            Watches::WithReason(reason) => ("reason = ?1 ORDER BY changed_at DESC", reason),
        };
        let states =
            self.strings(&format!("SELECT state FROM watches WHERE {rest} LIMIT ?2"), values![value, limit])?;
        states.iter().map(|state| Ok(serde_json::from_str(state)?)).collect()
    }

    /// The last operation that has gone to a receiver of alerts.
    pub fn cursor(&self, receiver: &str) -> Result<Option<u64>> {
        self.connection().one("SELECT seq FROM cursors WHERE receiver = ?", values![receiver])
    }

    pub fn set_cursor(&self, receiver: &str, seq: u64) -> Result<()> {
        let upsert = "INSERT INTO cursors VALUES (?1, ?2) ON CONFLICT (receiver) DO UPDATE SET seq = ?2";
        self.write(|db| db.run(upsert, values![receiver, seq]).map(drop))
    }
}
