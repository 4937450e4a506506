//! Follows an agent process until it ends, and says how it did.

use std::time::Duration;

use futures_util::FutureExt;
use ostler_agents::{Outcome, Quota, acp};
use ostler_core::text;
use ostler_sandbox::{Exit, Process};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::launch::Sitting;
use super::reading::{LAST_WORDS_BYTES, Reading, STDERR, STDOUT};
use super::{Flow, Harness};
use crate::agent::{AgentChoice, AgentKind};
use crate::driver::{Notice, Query};
use crate::now;
use crate::session::Alarm;

/// How long an agent may linger after it has reported its result.
const GRACE: Duration = Duration::from_secs(5);
/// Output is stored in batches, so that a flood costs few transactions.
const FLUSH_EVERY: Duration = Duration::from_millis(50);
const BATCH_BYTES_MAX: usize = 512 << 10;
const SOFT_METER_EVERY: Duration = Duration::from_millis(250);
/// The wait for a subscription's limit when the agent names no time, and the least wait when it does.
const QUOTA_WAIT: (Duration, Duration) = (Duration::from_secs(15 * 60), Duration::from_secs(2));

pub(super) enum Ending {
    Finished,
    /// The supervisor stopped it.
    Stopped,
    /// A person has something to tell it.
    Steered,
    Failed(String),
    Killed(String),
    /// It gave up on a provider that was down, so trying again later may well work.
    ProviderFailed(String),
    RateLimited {
        wait: Duration,
        detail: String,
    },
}

async fn until(instant: Option<Instant>) {
    match instant {
        Some(instant) => tokio::time::sleep_until(instant).await,
        None => std::future::pending().await,
    }
}

impl Harness<'_> {
    pub(super) async fn watch(&self, mut process: Process, prompt: String, sitting: &mut Sitting<'_>) -> Flow<Ending> {
        let (agent, mut reading) = (sitting.agent, Reading::default());
        let mut dialogue = futures_util::future::Fuse::terminated();
        if let AgentKind::Acp(_) = agent.kind {
            let (sender, heard) = mpsc::unbounded_channel();
            let workspace = self.context.verifier.sandbox.workspace(sitting.workspace.checkout.path());
            (reading.dialogue, dialogue) =
                (Some(sender), acp::converse(process.stdin(), heard, workspace, prompt).boxed().fuse());
        } else {
            process.feed(prompt);
        }
        let (mut stdout, mut stderr) = process.output();
        let mut changes = self.office.changes();
        changes.mark_changed();
        let (mut pulse, mut metering) = (tokio::time::interval(self.pulse()), tokio::time::interval(SOFT_METER_EVERY));
        let (mut open, mut heard, mut flush_at, mut linger_until) = ([true; 2], false, None, None);
        // Set once it has been killed, with the reason unless it only lingered.
        let mut cut_short: Option<Option<Ending>> = None;
        // Init holds both streams open, so they end when the whole process tree has.
        while open != [false; 2] {
            let (mut line, mut stop, is_running) = (None, None, cut_short.is_none());
            tokio::select! {
                next = stdout.next(), if open[STDOUT] => line = Some((STDOUT, next)),
                next = stderr.next(), if open[STDERR] => line = Some((STDERR, next)),
                turn = &mut dialogue => {
                    reading.transcript.ended(turn.err().as_deref());
                    stop = is_running.then_some(None);
                }
                () = until(flush_at) => flush_at = None,
                _ = metering.tick(), if sitting.meter.is_some() => self.meter_softly(sitting),
                _ = pulse.tick() => {
                    // A tool call or a model request in flight is not silence.
                    if std::mem::take(&mut heard) || reading.transcript.has_open_call() || self.office.ask(Query::IsActive).await? {
                        self.peer.beat().await;
                    }
                }
                () = self.peer.closed(), if is_running => stop = Some(Some(Ending::Stopped)),
                () = until(linger_until), if is_running => stop = Some(None),
                Ok(()) = changes.changed(), if is_running => {
                    let is_steered = sitting.stage.is_author() && self.office.run().steering.len() > sitting.steering_given;
                    stop = self.ending_for(self.office.alarm(), agent).or(is_steered.then_some(Ending::Steered)).map(Some);
                }
            }
            match line {
                Some((stream, Some(line))) => {
                    reading.read(stream, line, agent);
                    heard = true;
                    flush_at.get_or_insert_with(|| Instant::now() + FLUSH_EVERY);
                    let is_over = reading.transcript.outcome != Outcome::Interrupted && !reading.transcript.is_working;
                    linger_until = is_over.then(|| linger_until.unwrap_or_else(|| Instant::now() + GRACE));
                }
                Some((stream, None)) => open[stream] = false,
                None => {}
            }
            if reading.unstored_bytes > 0 && (flush_at.is_none() || reading.unstored_bytes > BATCH_BYTES_MAX) {
                reading.store(self.office, self.context).await?;
                tokio::task::yield_now().await;
            }
            if stop.is_some() {
                cut_short = stop;
                process.kill();
            }
        }
        let exit = process.wait().await?;
        // An ACP agent may exit right after its last reply, which is then still on its way.
        if reading.dialogue.is_some()
            && let Ok(turn) = tokio::time::timeout(FLUSH_EVERY * 4, dialogue).await
        {
            reading.transcript.ended(turn.err().as_deref());
        }
        reading.transcript.close();
        reading.store(self.office, self.context).await?;
        self.meter_softly(sitting);
        if reading.transcript.has_made_a_call() {
            sitting.agents_session = reading.transcript.session_id.clone();
        }
        sitting.last_words = [&reading.transcript.last_message, &reading.last_words[STDOUT]]
            .into_iter()
            .find(|words| !words.is_empty())
            .cloned();
        let last_failure = self.office.ask(Query::LastFailure).await?;
        let stopped = (self.office.run().is_stopping() && sitting.meter.is_none()).then_some(Ending::Stopped);
        let alarmed = || self.ending_for(self.office.alarm(), agent);
        Ok(cut_short
            .flatten()
            .or(stopped)
            .or_else(alarmed)
            .unwrap_or_else(|| self.judge_exit(exit, &reading, agent, last_failure)))
    }

    fn meter_softly(&self, sitting: &mut Sitting<'_>) {
        let Some(Ok(session)) = self.office.here().map(|post| post.session()) else { return };
        let news = sitting.meter.iter_mut().flat_map(|meter| meter.news(&self.context.config.prices));
        for (model, spent) in news {
            sitting
                .agent
                .provider()
                .into_iter()
                .for_each(|provider| session.answered_by(provider, &text::head(&self.context.redact(&model), 100)));
            session.charge_after_the_fact(model, spent);
        }
    }

    fn ending_for(&self, alarm: Option<Alarm>, agent: &AgentChoice) -> Option<Ending> {
        match alarm? {
            Alarm::RateLimited { wait, detail } => Some(Ending::RateLimited { wait, detail }),
            // The known agents would go on retrying for minutes. A script decides for itself.
            Alarm::KeyRefused(words) => agent.built_in().map(|_| {
                // A key that stops working in mid-run must not cost the work that it has paid for.
                let ending =
                    if self.office.run().spend.tokens() == 0 { Ending::Failed } else { Ending::ProviderFailed };
                ending(self.context.redact(&format!("the provider refused the API key (401): {words}")))
            }),
        }
    }

    /// An agent that reports its end is judged by that, whatever its exit status. Any other has only its exit status.
    fn judge_exit(
        &self,
        exit: Exit,
        reading: &Reading,
        agent: &AgentChoice,
        last_failure: Option<(u16, String)>,
    ) -> Ending {
        let [stdout, stderr] = &reading.last_words;
        let reports_its_end =
            reading.dialogue.is_some() || agent.built_in().is_some_and(|agent| agent.reports_its_end());
        let words = match &reading.transcript.outcome {
            Outcome::Completed => return Ending::Finished,
            Outcome::Interrupted if !reports_its_end && exit.success() => return Ending::Finished,
            Outcome::Failed(words) => text::tail(&self.context.redact(words), LAST_WORDS_BYTES),
            Outcome::Interrupted => if stderr.is_empty() { stdout } else { stderr }.clone(),
        };
        if let Some(Quota { resets_at }) = reading.transcript.quota {
            let stated =
                resets_at.map(|seconds| Duration::from_secs(seconds.saturating_sub(now() / 1000).min(8 * 86_400)));
            return Ending::RateLimited { wait: stated.unwrap_or(QUOTA_WAIT.0).max(QUOTA_WAIT.1), detail: words };
        }
        if reading.dialogue.is_none() {
            self.office.tell(Notice::ExitStatus(exit.0));
        }
        let status = if reading.dialogue.is_some() { String::new() } else { format!(" (exit status {})", exit.0) };
        let detail = |what: &str| format!("the agent {what}{status}\n{words}").trim_end().to_owned();
        match (last_failure, &reading.transcript.outcome) {
            (Some((500.., _)), _) => Ending::ProviderFailed(detail("gave up on its provider")),
            (_, Outcome::Interrupted) if exit.was_killed() => Ending::Killed(detail("was killed")),
            (_, Outcome::Interrupted) if exit.success() => Ending::Killed(detail("ended without a result")),
            _ => Ending::Failed(detail("failed")),
        }
    }
}
