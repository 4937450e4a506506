//! A run's story in order: its operations, with each session's events after the operation that opened it.

use std::sync::Arc;
use std::time::Duration;

use ostler_core::governed::{Fact, Opinion, Validation};
use ostler_core::supervisor::{Command, Event};
use ostler_core::text::{count, short_sha, some_of};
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

impl LogEntry {
    pub fn of(session: &str, ostler_record::Event { header, payload }: ostler_record::Event, is_aged: bool) -> Self {
        let used =
            header.tokens_in.zip(header.tokens_out).map(|(input, output)| format!("{input} tokens in, {output} out"));
        let text = match header.commit.filter(|_| header.kind == ostler_record::Kind::Commit) {
            Some(commit) => format!("{} {payload}", short_sha(&commit)),
            None if payload.is_empty() => used.or(is_aged.then(|| "(no longer kept)".into())).unwrap_or_default(),
            None => payload,
        };
        let (kind, status) = (name_of(header.kind), Some(name_of(header.status)));
        Self { at: header.at, session: Some(session.into()), kind, name: Some(header.name), status, text }
    }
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
                let entry = |(kind, text): (&str, String)| LogEntry {
                    at: operation.at,
                    session: None,
                    kind: kind.into(),
                    name: None,
                    status: None,
                    text,
                };
                entries.extend(Some(describe(&operation.event)).filter(|(kind, _)| *kind != "checkpoint").map(entry));
                cursor.entry = 1;
            }
            if let (Event::Session { id, .. }, true) = (&operation.event, with_sessions) {
                let Some(session) = self.store.session(id)? else { continue };
                let (first, events) =
                    self.store.events(id, cursor.entry - 1)?.unwrap_or((cursor.entry - 1, Vec::new()));
                let has_more = session.stopped.is_none() || !events.is_empty();
                cursor.entry = first + 1 + events.len() as u64;
                entries.extend(
                    (first + 1..).zip(events).map(|(number, event)| LogEntry::of(id, event, number <= session.aged)),
                );
                if has_more {
                    break;
                }
            }
            cursor = Cursor { operation: operation.seq, entry: 0 };
        }
        Ok(LogPage { entries, cursor, run })
    }
}

/// A kind, and a few words.
pub fn describe(event: &Event) -> (&'static str, String) {
    match event {
        Event::Created { title } => ("created", title.clone()),
        Event::Command { command: Command::Reject { note: Some(note) } } => ("command", format!("reject: {note}")),
        Event::Command { command: Command::Steer { message } } => ("command", format!("steer: {message}")),
        Event::Command { command: Command::Endorse { by } } => ("command", format!("approve, by {by}")),
        Event::Command { command: Command::Authorise { digest, by } } => {
            ("command", format!("authorise {digest}, by {by}"))
        }
        Event::Command { command: Command::Accept { by, .. } } => ("command", format!("accept, by {by}")),
        Event::Command { command: Command::Waive(waiver) } => {
            ("command", format!("waive, by {}: {}", waiver.by, waiver.reason))
        }
        Event::Governed(fact) => ("governed", describe_fact(fact)),
        Event::Hosted(it) => ("hosted", format!("{} in {}: {}", it.what, it.org, it.detail)),
        Event::Marked(mark) => ("marked", mark.to_string()),
        Event::Group { id, what } => ("group", format!("{id}: {what}")),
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
        Event::Landing(placed) => {
            ("landing", format!("{} onto {}", short_sha(&placed.commit), short_sha(&placed.onto)))
        }
        Event::QueueChecked { runs, outcome, .. } => {
            ("queue_checked", format!("{}: {}", name_of(outcome), some_of(runs, 20)))
        }
        Event::SentBack { to } => ("sent_back", format!("as run {to}")),
        Event::RolledBack { commit, to } => ("rolled_back", format!("from {} to {}", short_sha(commit), short_sha(to))),
        Event::RollbackRefused { detail } => ("rollback_refused", detail.clone()),
        Event::RevertProposed { by } => ("revert_proposed", format!("as run {by}")),
        Event::PullRequest { url, state, mergeable } => (
            "pull_request",
            format!(
                "{url} is {}{}",
                name_of(state),
                if *mergeable == Some(false) { ", and does not merge" } else { "" }
            ),
        ),
        Event::Attention { id, state, reason } => ("attention", format!("{id} is {}: {reason}", name_of(state))),
        Event::Alert { id, level, reason, .. } => ("alert", format!("{id} ({}): {reason}", name_of(level))),
        Event::Answered { id, answer } => ("answered", format!("{id}: {answer}")),
        Event::Checkpoint { session, boundary, events } => {
            ("checkpoint", format!("{session} after event {events} ({boundary})"))
        }
        Event::Attested { commit, paths } => ("attested", format!("{}: {}", short_sha(commit), some_of(paths, 5))),
        Event::Swept { session, events } => ("swept", format!("the payloads of {events} events of {session}")),
        Event::KeyRotated { key } => ("key_rotated", format!("to {key}")),
        Event::Landed { commit } => ("landed", short_sha(commit).into()),
        Event::LandRefused { unmet } => {
            ("land_refused", unmet.iter().map(|unmet| &*unmet.problem).collect::<Vec<_>>().join("\n"))
        }
    }
}

fn describe_fact(fact: &Fact) -> String {
    let blockers = |opinion: &Opinion| count(opinion.blockers().count(), "new blocker");
    match fact {
        Fact::Seated { role, session, agent } => {
            format!("{agent} is the {} ({session})", name_of(role).replace('_', " "))
        }
        Fact::Answered { session, provider, model } => format!("{session} uses {model} of {provider}"),
        Fact::Planned { plan, .. } => format!("planned: {}", plan.summary),
        Fact::PlanReviewed(opinion) => format!("the plan is reviewed, with {}", blockers(opinion)),
        Fact::Returned { objections } => format!("the plan goes back\n{}", objections.join("\n")).trim_end().into(),
        Fact::Sealed { tree, .. } => format!("sealed as tree {}", short_sha(tree)),
        Fact::Validated(Validation { results, .. }) => {
            format!(
                "validated: {} of {} criteria pass",
                results.iter().filter(|result| result.passed).count(),
                results.len()
            )
        }
        Fact::Reviewed { opinion, resolved } => {
            format!("reviewed, with {} and {} resolved", blockers(opinion), resolved.len())
        }
        Fact::Exporting(export) => {
            format!("{} to {}", if export.is_complete { "exported" } else { "exporting" }, export.folder)
        }
    }
}
