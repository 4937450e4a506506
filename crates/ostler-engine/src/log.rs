//! A run's story in order: its operations, with each session's events after the operation that opened it.

use std::sync::Arc;
use std::time::Duration;

use ostler_core::supervisor::{Command, Event};
use ostler_core::text::short_sha;
use ostler_core::{Millis, name_of};
use serde::{Deserialize, Serialize};

use crate::{Engine, Result, RunView};

/// How long a page waits for news. It also paces the clock on a terminal.
const WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    /// The last operation that was read to its end.
    pub operation: u64,
    /// How many entries of the next one were read.
    pub entry: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogEntry {
    pub at: Millis,
    /// Set for an agent's events.
    pub session: Option<String>,
    pub kind: String,
    pub name: Option<String>,
    pub status: Option<String>,
    pub text: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogPage {
    pub entries: Vec<LogEntry>,
    pub cursor: Cursor,
    /// As it was before the entries were read, so that a settled run with no new entries has none to come.
    pub run: RunView,
}

impl Engine {
    /// With `wait`, an empty page of a run that is still going is held until something changes.
    pub async fn log(self: &Arc<Self>, id: &str, cursor: Cursor, with_sessions: bool, wait: bool) -> Result<LogPage> {
        let driver = self.driver(id)?;
        let mut changes = driver.changes();
        let page = self.read_log(driver.view()?, cursor, with_sessions)?;
        if !wait || !page.entries.is_empty() || page.run.settled {
            return Ok(page);
        }
        let _ = tokio::time::timeout(WAIT_MAX, changes.changed()).await;
        self.read_log(driver.view()?, page.cursor, with_sessions)
    }

    fn read_log(&self, run: RunView, mut cursor: Cursor, with_sessions: bool) -> Result<LogPage> {
        let mut entries = Vec::new();
        for operation in self.store.operations(&run.id, cursor.operation)? {
            if cursor.entry == 0 {
                let (kind, text) = describe(&operation.event);
                entries.push(LogEntry {
                    at: operation.at,
                    session: None,
                    kind: kind.into(),
                    name: None,
                    status: None,
                    text,
                });
                cursor.entry = 1;
            }
            if let (Event::Session { id, .. }, true) = (&operation.event, with_sessions) {
                let page = self.store.session_page(id, cursor.entry - 1)?;
                let has_more = page.open || !page.events.is_empty();
                cursor.entry += page.events.len() as u64;
                entries.extend(page.events.into_iter().map(|ostler_record::Event { header, payload }| LogEntry {
                    at: header.at,
                    session: Some(id.clone()),
                    kind: name_of(header.kind),
                    name: Some(header.name),
                    status: Some(name_of(header.status)),
                    text: payload,
                }));
                if has_more {
                    break;
                }
            }
            cursor = Cursor { operation: operation.seq, entry: 0 };
        }
        Ok(LogPage { entries, cursor, run })
    }
}

fn describe(event: &Event) -> (&'static str, String) {
    match event {
        Event::Created { title } => ("created", title.clone()),
        Event::Command { command: Command::Reject { note: Some(note) } } => ("command", format!("reject: {note}")),
        Event::Command { command: Command::Steer { message } } => ("command", format!("steer: {message}")),
        Event::Handoff { from, to } => ("handoff", format!("from {from} to {to}")),
        Event::Command { command } => {
            ("command", serde_json::json!(command)["name"].as_str().unwrap_or_default().into())
        }
        Event::Phase { to, reason: Some(reason), detail } => {
            ("phase", format!("{to} ({}): {}", name_of(reason), detail.as_deref().unwrap_or_default()))
        }
        Event::Phase { to, .. } => ("phase", to.to_string()),
        Event::Attempt { number } => ("attempt", number.to_string()),
        Event::Session { id, stage } => ("session", format!("{stage} ({id})")),
        Event::Saved(save) => ("saved", short_sha(save.draft.as_ref().unwrap_or(&save.head)).into()),
        Event::Verdict { outcome, summary, .. } => {
            ("verdict", format!("{}\n{summary}", name_of(outcome)).trim_end().into())
        }
        Event::Finding(finding) => ("review", format!("{}: {}", name_of(finding.severity), finding.title)),
        Event::Waiting(waiting) => ("waiting", waiting.detail.clone()),
        Event::Note { text } => ("note", text.clone()),
        Event::Landed { commit } => ("landed", short_sha(commit).into()),
        Event::LandRefused { unmet } => {
            ("not_landed", unmet.iter().map(|unmet| &*unmet.problem).collect::<Vec<_>>().join("\n"))
        }
    }
}
