//! Sessions that recorders send to a server.
//!
//! A session's id holds its repository and its user, so that no one can write to another's.

use std::sync::LazyLock;

use ostler_core::hosting::Person;
use ostler_core::{text, trailers};
use ostler_git::Commit;
use ostler_record::{About, Boundary, Event, Header, Intake, Redactor};
use ostler_store::Sessions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Grant;
use crate::record::{Archive, Extent, SessionView, Verification};
use crate::{Caller, Problem, Result, now};

const EVENTS_MAX: usize = 10_000;
static SHAPES: LazyLock<Redactor> = LazyLock::new(|| Redactor::new([]));

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SentEvent {
    #[serde(flatten)]
    pub header: Header,
    #[serde(default)]
    pub payload: String,
}

pub struct Delivery {
    pub agent: Option<String>,
    pub intent: Option<String>,
    /// How many events come before these. It makes the request safe to send again.
    pub after: Option<u64>,
    pub events: Vec<SentEvent>,
    /// With one, the session ends.
    pub outcome: Option<String>,
}

impl Grant {
    /// Gives the session's full name, and its length.
    pub fn receive(&self, name: &str, delivery: Delivery) -> Result<(String, u64)> {
        let Delivery { agent, intent, after, events, outcome } = delivery;
        if !text::is_name(name) || events.len() > EVENTS_MAX {
            return Err(Problem::usage(format!(
                "a session is named by one word, and is sent {EVENTS_MAX} events at a time at most"
            )));
        }
        let (person, at, mut intake) = (&self.who.person, now(), Intake::default());
        let admit = |SentEvent { header, payload }| {
            // The totals and the counts must not overflow.
            let mut event = Event {
                header: Header {
                    at: if header.at == 0 { at } else { header.at },
                    redactions: header.redactions.min(1 << 32),
                    cut: header.cut.min(1 << 48),
                    ..header
                },
                payload,
            };
            intake.admit(&SHAPES, &mut event);
            event
        };
        let events = Vec::from_iter(events.into_iter().map(admit));
        self.engine.store.amend(|db| {
            self.count(db, events.iter().map(|event| event.payload.len() + event.header.name.len() + 32).sum())
        })?;
        let (name, word) =
            (format!("{}.{name}", person.user), |text: Option<String>| text::first_line(&SHAPES.redact(&text?), 100));
        let agent = person.agent.clone().or(word(agent)).unwrap_or("unknown".into());
        let about = About {
            id: self.session_id(&name),
            started_at: at,
            agent,
            repo: Some(self.repo.git_dir()),
            intent: word(intent),
            ..About::default()
        };
        let boundary = |outcome: &str| match outcome {
            "completed" => Boundary::End,
            "lost" => Boundary::Lost,
            _ => Boundary::Pause,
        };
        match self.engine.store.receive(
            about,
            after,
            &events,
            word(outcome).map(|outcome| (boundary(&outcome), outcome)),
            at,
        )? {
            length if after.is_some_and(|after| after > length) => {
                Err(Problem::refused(format!("the session has {length} events, so these would leave a gap")))
            }
            length => Ok((name, length)),
        }
    }

    fn session_id(&self, name: &str) -> String {
        format!("{}.{name}", self.repo.id)
    }

    fn view(&self, archive: &Archive, id: &str) -> Result<SessionView> {
        let name = id.strip_prefix(&self.session_id("")).filter(|_| matches!(archive.store.seal(id), Ok(Some(_))));
        Ok(SessionView {
            session: name.ok_or_else(|| Problem::not_found("that session"))?.into(),
            ..archive.session(id)?
        })
    }

    /// Newest first.
    pub fn sessions(&self, offset: u32, limit: u32) -> Result<Vec<SessionView>> {
        let archive = self.engine.archive()?;
        let ids = archive.store.sessions(Sessions::InRepo(&self.repo.git_dir()), offset.saturating_add(limit))?;
        ids.iter().skip(offset as usize).map(|id| self.view(&archive, id)).collect()
    }

    pub fn session(&self, name: &str) -> Result<SessionView> {
        self.view(&self.engine.archive()?, &self.session_id(name))
    }

    /// Some of those after number `after`, each with its number.
    pub fn events(&self, name: &str, after: u64) -> Result<Vec<(u64, SentEvent)>> {
        let (archive, id) = (self.engine.archive()?, self.session_id(name));
        self.view(&archive, &id)?;
        Ok(archive
            .page(&id, after, 500, |_| true)?
            .0
            .into_iter()
            .map(|(number, Event { header, payload })| (number, SentEvent { header, payload }))
            .collect())
    }

    pub async fn verify_session(&self, name: &str) -> Result<Verification> {
        let (archive, id) = (self.engine.archive()?, self.session_id(name));
        self.view(&archive, &id)?;
        crate::off_the_runtime(async move { archive.verify(Some(&id), None, Extent::Whole, &Caller::default()).await })
            .await
    }

    pub(super) fn sessions_behind(&self, commit: &Commit, pusher: Option<&Person>) -> Result<Vec<SessionView>> {
        let archive = self.engine.archive()?;
        let mut ids =
            std::collections::BTreeSet::from_iter(archive.store.sessions(Sessions::ThatMade(&commit.id), 100)?);
        for name in trailers::values(&commit.message, trailers::SESSION) {
            ids.extend(pusher.map(|pusher| self.session_id(&format!("{}.{name}", pusher.user))));
        }
        Ok(ids.iter().filter_map(|id| self.view(&archive, id).ok()).collect())
    }
}
