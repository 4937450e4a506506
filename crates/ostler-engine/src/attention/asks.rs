//! Requests that wait for a person's answer, and the answer's way back.

use std::collections::HashMap;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ostler_core::attention::{Level, Signal, State, Watch};
use ostler_core::run::{WaitCause, Waiting};
use ostler_core::supervisor::{Event, Input};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::context::Context;
use crate::driver::Driver;
use crate::session::Session;
use crate::{Engine, Problem, Result, lock, now};

/// How long an agent may take to confirm an answer.
pub(crate) const DELIVERY_WAIT: Duration = Duration::from_secs(5);
pub(super) const PROMPT_BYTES_MAX: usize = 4000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Allow,
    Deny,
    Text(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Stage {
    Open,
    Answered(Answer),
    Delivered,
    Lapsed,
}

/// They do not outlive the daemon, since their askers' connections do not.
#[derive(Default)]
pub(crate) struct Asks {
    /// By their ids, each with its row of the board.
    open: Mutex<HashMap<String, (String, watch::Sender<Stage>)>>,
    /// Held from opening a request until its row has it, so that nothing takes it for settled meanwhile.
    pub(super) turn: Mutex<()>,
}

/// How an agent in a sandbox asks: it writes this as `REQUEST`, finds the answer in `ANSWER`, and removes both.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AskFile {
    pub prompt: String,
    pub is_permission: bool,
}

impl AskFile {
    /// Names the folder for those files.
    pub const VARIABLE: &str = "OSTLER_ASKS";
    pub const REQUEST: &str = "ask.json";
    pub const ANSWER: &str = "answer.json";
}

/// Lets a request lapse when whoever waits on it has gone.
struct Lapse<'a>(&'a Engine, &'a str);

impl Drop for Lapse<'_> {
    fn drop(&mut self) {
        let _ = self.0.close_ask(self.1, Stage::Lapsed);
    }
}

impl Engine {
    pub(super) fn open_ask(&self, row: &str) -> String {
        let id = format!("q{}", crate::random_name(6));
        lock(&self.asks.open).insert(id.clone(), (row.into(), watch::Sender::new(Stage::Open)));
        id
    }

    /// Ends the requests of a row that its agent's own events have settled.
    pub(super) fn close_settled(&self, watch: &Watch) {
        let has_gone = matches!(watch.state, State::Failed | State::Exited);
        let is_settled = |id: &String, row: &String| *row == watch.id && watch.asks.iter().all(|ask| ask.id != *id);
        for (_, (_, stage)) in lock(&self.asks.open).extract_if(|id, (row, _)| is_settled(id, row)) {
            stage.send_modify(|stage| {
                *stage = if *stage == Stage::Open || has_gone { Stage::Lapsed } else { Stage::Delivered }
            });
        }
    }

    fn close_ask(&self, id: &str, end: Stage) -> Result<()> {
        let Some((row, stage)) = lock(&self.asks.open).remove(id) else { return Ok(()) };
        let signalled = self.signal(
            &row,
            if end == Stage::Delivered { Signal::Delivered(id.into()) } else { Signal::Lapsed(id.into()) },
        );
        stage.send_replace(end);
        signalled.map(drop)
    }

    /// For the asker. `None` if none comes in time.
    pub async fn await_answer(&self, id: &str, wait: Duration) -> Option<Answer> {
        let (lapse, mut stages) = (Lapse(self, id), lock(&self.asks.open).get(id)?.1.subscribe());
        let stage = timeout(wait, stages.wait_for(|stage| *stage != Stage::Open)).await.ok()?.ok()?.clone();
        let Stage::Answered(answer) = stage else { return None };
        std::mem::forget(lapse);
        Some(answer)
    }

    /// The asker has the answer.
    pub fn confirm(&self, id: &str) -> Result<()> {
        let is_answered =
            lock(&self.asks.open).get(id).is_some_and(|(_, stage)| matches!(*stage.borrow(), Stage::Answered(_)));
        if is_answered { self.close_ask(id, Stage::Delivered) } else { Ok(()) }
    }

    /// Its asker no longer waits on it.
    pub(crate) fn settle_ask(&self, id: &str, is_taken: bool) -> Result<()> {
        if is_taken { self.confirm(id) } else { Ok(()) }.and(self.close_ask(id, Stage::Lapsed))
    }

    pub(super) async fn deliver(&self, id: &str, answer: Answer) -> Result<()> {
        let stale = || Problem::refused(format!("{id} has been answered already, or has timed out"));
        let stage = lock(&self.asks.open).get(id).ok_or_else(stale)?.1.clone();
        let (mut stages, said) = (
            stage.subscribe(),
            if let Answer::Text(_) = answer { "text".into() } else { ostler_core::name_of(&answer) },
        );
        let is_first = stage.send_if_modified(|stage| {
            *stage == Stage::Open && std::mem::replace(stage, Stage::Answered(answer)) == Stage::Open
        });
        let _lapse = is_first.then(|| Lapse(self, id)).ok_or_else(stale)?;
        let ended = timeout(DELIVERY_WAIT, stages.wait_for(|stage| !matches!(stage, Stage::Answered(_)))).await;
        if !ended.is_ok_and(|stage| stage.is_ok_and(|stage| *stage == Stage::Delivered)) {
            return Err(
                Problem::refused("the agent did not take the answer").hint("Answer it in the agent's own terminal.")
            );
        }
        Ok(self.store.log(None, "person", now(), Event::Answered { id: id.into(), answer: said })?)
    }
}

impl Driver {
    /// Puts a request of the run's agent in the inbox, if it `may_ask`. Gives its id, and the answer if one comes.
    pub(crate) async fn ask_a_person(
        self: &Arc<Self>,
        context: &Context,
        session: &Session,
        asked: AskFile,
        may_ask: bool,
    ) -> (String, Option<Answer>) {
        let (engine, row, prompt) =
            (&self.engine, self.run().order.id, super::hooks::bounded(&context.redact(&asked.prompt)));
        let (id, level) = (engine.open_ask(&row), if asked.is_permission { Level::Permission } else { Level::Input });
        let mut answer = None;
        if may_ask
            && engine
                .signal(&row, Signal::Asked { id: id.clone(), key: id.clone(), level, prompt: prompt.clone() })
                .is_ok()
        {
            self.tell(Input::Waiting(Some(Waiting {
                cause: WaitCause::Question,
                detail: format!("the agent asks: {prompt}"),
                until: None,
            })));
            answer = engine.await_answer(&id, context.config.attention.wait_in_runs()).await;
            self.tell(Input::Waiting(None));
        }
        let text = format!("{prompt}\n{}", serde_json::json!(answer));
        session.record(vec![ostler_record::Event::new(
            ostler_record::Kind::Message,
            Default::default(),
            "answer",
            text,
        )]);
        (id, answer)
    }
}
