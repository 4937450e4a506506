//! Sessions that people start themselves, known from their agents' hooks.

use ostler_core::attention::{Signal, State, Watch};
use ostler_core::{text, trailers};
use ostler_store::Watches;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::asks::PROMPT_BYTES_MAX;
use super::silences::length_of;
use super::{ITEMS_MAX, processes};
use crate::config::Config;
use crate::secrets::Secrets;
use crate::{Caller, Engine, Result, now};

#[derive(Clone, Serialize, Deserialize)]
pub struct HookRequest {
    pub caller: Caller,
    pub agent: String,
    pub payload: Value,
    pub process: Option<(u32, u64)>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HookReply {
    /// A request that now waits in the inbox, and for how many milliseconds.
    pub ask: Option<(String, u64)>,
    /// A transcript that nothing records yet.
    pub record: Option<String>,
    /// What a test event gets back.
    pub echo: Option<String>,
}

pub(super) fn bounded(words: &str) -> String {
    text::head(words, PROMPT_BYTES_MAX)
}

impl Engine {
    pub fn hook(&self, HookRequest { caller, agent, payload, process }: HookRequest) -> Result<HookReply> {
        let Some(mut report) = ostler_agents::hooks::read(&payload) else { return Ok(HookReply::default()) };
        if payload["hook_event_name"] == ostler_agents::hooks::TEST_EVENT {
            return Ok(HookReply { echo: Some(report.session.into()), ..HookReply::default() });
        }
        let (id, mut reply, mut secrets) =
            (format!("{agent}-{}", &ostler_git::digest(report.session)[..8]), HookReply::default(), Secrets::default());
        let top = caller.directory.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
        secrets.gather(&caller.environment, &caller.directory.ancestors().take(top + 1).collect::<Vec<_>>());
        let redactor = secrets.redactor();
        if matches!(report.signal, Signal::Prompted(_)) {
            crate::lock(&self.turn_secrets).insert(id.clone(), redactor.clone());
        }
        let clean = |words: &mut String| *words = bounded(&text::plain(&redactor.redact(words)));
        let _turn = crate::lock(&self.asks.turn);
        match &mut report.signal {
            Signal::Asked { id: ask, key, prompt, .. } => {
                (*ask, *key) = (self.open_ask(&id), ostler_git::digest(redactor.redact(key)));
                let wait = Config::load(&caller.config_file).unwrap_or_default().attention.wait();
                reply.ask = Some((ask.clone(), wait.as_millis() as u64));
                *prompt = bounded(&redactor.redact(prompt));
            }
            Signal::Active { step, settles } => {
                *settles = settles.as_ref().map(|key| ostler_git::digest(redactor.redact(key)));
                *step = text::first_line(&redactor.redact(step), 200).unwrap_or_default();
            }
            Signal::Prompted(prompt) => *prompt = text::first_line(&redactor.redact(prompt), 200).unwrap_or_default(),
            Signal::Ended(Some(words)) => {
                *words = self.watch(&id)?.and_then(|watch| self.failure_in_turn(&watch)).unwrap_or(words.clone())
            }
            Signal::Waiting(_, words) | Signal::Warned(words) | Signal::Finished(words) | Signal::Failed(words) => {
                clean(words)
            }
            _ => {}
        }
        let watch = self.store.change_watch(&id, now(), |watch| {
            if watch.process != process && process.is_some() {
                (watch.process, watch.is_recorded) = (process, false);
                watch.state = if watch.state == State::Exited { State::Idle } else { watch.state };
            }
            (watch.agent, watch.session) = (agent.clone(), Some(text::plain(report.session)));
            (watch.folder, watch.since) =
                (caller.directory.display().to_string(), if watch.since == 0 { now() } else { watch.since });
            reply.record = report.transcript.filter(|_| !watch.is_recorded && process.is_some()).map(Into::into);
            watch.is_recorded |= reply.record.is_some();
            if let (Signal::Prompted(_), Some(file)) = (&report.signal, report.transcript) {
                watch.transcript = Some((file.into(), length_of(file)));
            }
            watch.apply(now(), report.signal);
        })?;
        self.close_settled(&watch);
        self.announce();
        Ok(reply)
    }

    /// The connected session whose agent is `pid` or one of its ancestors.
    pub(super) fn session_above(&self, pid: Option<u32>) -> Result<Option<Watch>> {
        let mut live = self.store.watches(Watches::Live, ITEMS_MAX)?;
        let lineage: Vec<_> = pid.filter(|_| !live.is_empty()).into_iter().flat_map(processes::lineage).collect();
        // Between turns, a command in an agent's terminal is the person's own.
        live.retain(|watch| watch.is_at_work() && watch.process.is_some_and(|process| lineage.contains(&process)));
        Ok(live.into_iter().max_by_key(|watch| watch.since))
    }

    /// The trailers for a commit that a connected agent is making. A person's commit gets none.
    pub fn trailers_for(&self, caller: &Caller) -> Result<Vec<String>> {
        let Some(Watch { id, agent, session: Some(session), .. }) = self.session_above(caller.pid)? else {
            return Ok(Vec::new());
        };
        let recorded = self
            .archive()?
            .recorded_as(&agent, &session)?
            .map(|id| self.store.session(&id))
            .transpose()?
            .flatten()
            .map(|session| session.about);
        let stated = caller.environment.get("OSTLER_INTENT").and_then(|intent| text::first_line(intent, 200));
        let intent = stated.or(recorded.as_ref().and_then(|about| about.intent.clone())).unwrap_or(id);
        let session = recorded.map(|about| format!("{}: {}", trailers::SESSION, about.id));
        Ok([format!("{}: {intent}", trailers::INTENT)].into_iter().chain(session).collect())
    }

    /// Those who asked the last daemon can no longer be answered.
    pub(crate) fn lapse_old_asks(&self) -> Result<()> {
        let live = self.store.watches(Watches::Live, u32::MAX)?;
        let mut asks = live.iter().flat_map(|watch| watch.asks.iter().map(move |ask| (&watch.id, &ask.id)));
        asks.try_for_each(|(row, ask)| self.signal(row, Signal::Lapsed(ask.clone())).map(drop))
    }
}
