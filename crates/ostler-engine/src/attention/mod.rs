//! Who needs a person: the board, the inbox, and answers.

mod alerts;
mod asks;
mod hooks;
mod processes;
mod silences;

use std::sync::Arc;

pub(crate) use alerts::Webhook;
pub use asks::{Answer, AskFile};
pub(crate) use asks::{Asks, DELIVERY_WAIT};
pub use hooks::{HookReply, HookRequest};
use ostler_core::attention::{Attention, Level, Signal, State, Watch};
use ostler_core::lifecycle::Phase;
use ostler_core::run::Decision;
use ostler_core::supervisor::{Command, Event};
use ostler_core::{Millis, name_of};
use ostler_store::{Operation, Watches};
pub use processes::agent_process;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Caller, CommandRequest, Engine, GroupCommand, Problem, Result, now};

/// More than a person can see to.
const ITEMS_MAX: u32 = 500;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct InboxItem {
    pub id: String,
    /// `permission` or `question`; a run's `start`, `tests`, `plan`, `exception` or `ship`; a swarm's `lanes`; or, with nothing
    /// to answer here, a bake-off's `pick`, `terminal`, `not_landed` or `error`.
    pub kind: String,
    pub level: Level,
    pub run: Option<String>,
    /// Set where it is a bake-off's or a swarm's own.
    pub group: Option<String>,
    pub session: Option<String>,
    pub agent: String,
    pub title: String,
    pub prompt: String,
    pub since: Millis,
    pub answerable: bool,
    pub can_dismiss: bool,
}

/// What a row of the board puts in the inbox.
pub fn items_of(watch: &Watch) -> Vec<InboxItem> {
    let item = |id: &str, kind: &str, attention: &Attention, answerable| InboxItem {
        id: id.into(),
        kind: kind.into(),
        level: attention.level,
        run: watch.run.clone(),
        group: Some(watch.id.clone()).filter(|id| ostler_core::group::is_group_id(id)),
        session: watch.session.clone(),
        agent: watch.agent.clone(),
        title: watch.title.clone(),
        prompt: attention.reason.clone(),
        since: attention.since,
        answerable,
        can_dismiss: watch.state != State::Blocked,
    };
    let asked = watch.asks.iter().map(|ask| {
        item(
            &ask.id,
            if ask.attention.level == Level::Permission { "permission" } else { "question" },
            &ask.attention,
            true,
        )
    });
    let standing = watch
        .attention
        .iter()
        .filter(|attention| watch.asks.is_empty() && attention.level >= Level::Input)
        .map(|attention| {
            let otherwise = match (attention.level, &watch.run) {
                (Level::Error, _) => "error",
                (_, Some(_)) => "not_landed",
                (_, None) => "terminal",
            };
            // Each decision has its own id, so that a repeated answer cannot fall on the run's next one.
            let id = if watch.decision.is_some() { format!("{}-{}", watch.id, watch.alerts) } else { watch.id.clone() };
            item(
                &id,
                &watch.decision.map_or(otherwise.into(), name_of),
                attention,
                watch.decision.is_some_and(|decision| decision != Decision::Pick),
            )
        });
    asked.chain(standing).collect()
}

impl Engine {
    pub fn board(&self, limit: u32) -> Result<Vec<Watch>> {
        Ok(self.store.watches(Watches::Board, limit)?)
    }

    pub fn watch(&self, id: &str) -> Result<Option<Watch>> {
        Ok(self.store.watches(Watches::One(id), 1)?.pop())
    }

    /// The runs whose reason is this, newest first.
    pub fn runs_that_are(&self, reason: &str, limit: u32) -> Result<Vec<Watch>> {
        Ok(self
            .store
            .watches(Watches::WithReason(reason), limit)?
            .into_iter()
            .filter(|watch| watch.run.is_some())
            .collect())
    }

    /// The most pressing first.
    pub fn inbox(&self) -> Result<Vec<InboxItem>> {
        Ok(self.store.watches(Watches::NeedingAPerson, ITEMS_MAX)?.iter().flat_map(items_of).collect())
    }

    /// Changes whenever anything that a live view shows may have.
    pub fn changes(&self) -> tokio::sync::watch::Receiver<u64> {
        self.changed.subscribe()
    }

    pub(crate) fn announce(&self) {
        self.changed.send_modify(|count| *count += 1);
    }

    /// One page of the log, oldest first.
    pub fn operations_after(&self, seq: u64) -> Result<Vec<Operation>> {
        Ok(self.store.operations_after(seq, None)?)
    }

    pub fn history(&self, filter: &ostler_store::Filter) -> Result<Vec<Operation>> {
        Ok(self.store.find_operations(filter)?)
    }

    /// The phases that a run has been in.
    pub fn phases(&self, id: &str) -> Result<Vec<Phase>> {
        let filter = ostler_store::Filter {
            run: Some(id.into()),
            verb: Some("phase".into()),
            limit: ITEMS_MAX,
            ..Default::default()
        };
        let entered =
            |operation: Operation| if let Event::Phase { to, .. } = operation.event { Some(to) } else { None };
        Ok(self.history(&filter)?.into_iter().filter_map(entered).collect())
    }

    fn signal(&self, id: &str, signal: Signal) -> Result<Watch> {
        let watch = self.store.change_watch(id, now(), |watch| watch.apply(now(), signal))?;
        self.announce();
        Ok(watch)
    }

    /// Marks a row as read. That never clears an open decision.
    pub fn dismiss(&self, id: &str, caller: &Caller) -> Result<()> {
        self.require_person(caller)?;
        let watch = self.watch(id)?.ok_or_else(|| {
            Problem::usage(format!("`{id}` is no row of the board. A request is answered, not dismissed"))
        })?;
        if watch.state == State::Blocked {
            return Err(Problem::refused(format!("{id} still waits for you, so it stays in the inbox")));
        }
        self.signal(id, Signal::Read).map(drop)
    }

    /// Returns once the answer has been delivered.
    pub async fn answer(self: &Arc<Self>, prefix: &str, text: &str, caller: Caller) -> Result<InboxItem> {
        self.require_person(&caller)?;
        let mut matching = self.inbox()?;
        // What follows the dash tells one decision from the next, so it cannot be shortened.
        let is_whole =
            |item: &InboxItem| item.id == prefix || prefix.matches('-').count() < item.id.matches('-').count();
        matching.retain(|item| item.id.starts_with(prefix) && !prefix.is_empty() && is_whole(item));
        let gone = || {
            Problem::refused(format!(
                "`{prefix}` is not one open request; it may have been answered, or have timed out"
            ))
        };
        let item = matching
            .pop()
            .filter(|_| matching.is_empty())
            .ok_or_else(|| gone().hint("`ostler inbox` shows what is open."))?;
        let answer = match (&*item.kind, text.trim()) {
            _ if !item.answerable => {
                return Err(Problem::refused(format!("{} cannot be answered from here: {}", item.id, item.prompt)));
            }
            ("question", "") => return Err(Problem::usage("the answer is empty")),
            ("question", _) => Answer::Text(text.into()),
            (_, "allow") => Answer::Allow,
            (_, "deny") => Answer::Deny,
            _ => return Err(Problem::usage("the answer must be `allow` or `deny`")),
        };
        if let Some(group) = &item.group {
            let command = if answer == Answer::Allow { GroupCommand::Approve } else { GroupCommand::Abandon };
            self.command_group(group, command, caller).await?;
        } else if let Some(run) = item.run.as_ref().filter(|run| item.id.starts_with(&format!("{run}-"))) {
            let command = match answer {
                Answer::Allow if item.kind == name_of(Decision::Ship) => Command::Ship,
                Answer::Allow => Command::Approve,
                _ => Command::Reject { note: None },
            };
            self.command(run, CommandRequest::plain(caller, command)).await?;
        } else {
            self.deliver(&item.id, answer).await?;
        }
        Ok(item)
    }

    /// The agent that a call comes from: through an agent's credential, or from within a connected agent's processes.
    pub(crate) fn agent_behind(&self, caller: &Caller) -> Result<Option<String>> {
        let is_agent = |watch: &Watch| watch.process.is_some_and(|(pid, _)| processes::is_named(pid, &watch.agent));
        Ok(caller.agent.clone().or(self.session_above(caller.pid)?.filter(is_agent).map(|watch| watch.agent)))
    }

    /// For the operation log.
    pub(crate) fn actor(&self, caller: &Caller) -> Result<&'static str> {
        Ok(if self.agent_behind(caller)?.is_some() { "agent" } else { "person" })
    }

    pub fn require_person(&self, caller: &Caller) -> Result<()> {
        let refusal = |agent| {
            Problem::refused(format!("only a person can decide this, and the request comes from the agent {agent}"))
        };
        self.agent_behind(caller)?
            .map_or(Ok(()), |agent| Err(refusal(agent).hint("Ask your user to look at `ostler inbox`.")))
    }
}
