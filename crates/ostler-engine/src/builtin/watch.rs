//! Follows an agent process until it ends, and says how it did.

use std::sync::Arc;
use std::time::Duration;

use ostler_agents::{Outcome, Transcript};
use ostler_core::text;
use ostler_record::Status;
use ostler_sandbox::{Exit, Line, Process};
use tokio::time::Instant;

use super::session::{Alarm, Session};
use super::{Flow, Harness};
use crate::agent::AgentChoice;

/// How long an agent may linger after it has reported its result.
const GRACE: Duration = Duration::from_secs(5);
/// Output is stored in batches, so that a flood costs few transactions.
const FLUSH_EVERY: Duration = Duration::from_millis(50);
const BATCH_BYTES_MAX: usize = 512 << 10;
const LAST_WORDS_BYTES: usize = 2000;

pub(super) enum Ending {
    Finished,
    /// The supervisor stopped it.
    Stopped,
    Failed(String),
    Killed(String),
    /// It gave up on a provider that was down, so trying again later may well work.
    ProviderFailed(String),
    RateLimited {
        wait: Duration,
        detail: String,
    },
}

/// What has been read from an agent and not yet stored.
#[derive(Default)]
struct Reading {
    transcript: Transcript,
    /// Plain lines of standard output and standard error. They are stored together, so that a secret that spans
    /// lines is still redacted.
    plain: [String; 2],
    last_words: [String; 2],
    unstored_bytes: usize,
}

impl Reading {
    fn read(&mut self, stream: usize, line: Line, agent: &AgentChoice) {
        self.unstored_bytes += line.text.len() + 1;
        match agent.built_in().filter(|_| stream == 0 && line.text.starts_with('{')) {
            Some(agent) => self.transcript.read(agent, &line.text),
            None => self.plain[stream].extend([&line.text, "\n"]),
        }
        if line.cut > 0 {
            self.transcript.custom(
                "cut",
                Status::Failure,
                &format!("{} bytes of an overlong line were dropped", line.cut),
            );
        }
    }

    fn store(&mut self, session: &Session, harness: &Harness<'_>) {
        for (stream, name) in ["stdout", "stderr"].into_iter().enumerate() {
            let plain = std::mem::take(&mut self.plain[stream]);
            if !plain.trim().is_empty() {
                self.transcript.custom(name, Status::Success, plain.trim_end());
                let end = &plain[plain.ceil_char_boundary(plain.len().saturating_sub(8 * LAST_WORDS_BYTES))..];
                self.last_words[stream] = text::tail(
                    &harness.context.redact(&format!("{}\n{end}", self.last_words[stream])),
                    LAST_WORDS_BYTES,
                );
                self.transcript.step = self.last_words[stream].lines().last().map(Into::into);
            }
        }
        session.record(self.transcript.take_events());
        if let Some(step) = self.transcript.step.take() {
            harness.driver.set_step(text::first_line(&harness.context.redact(&step), 100));
        }
        self.unstored_bytes = 0;
    }
}

impl Harness<'_> {
    pub(super) async fn watch(
        &self,
        mut process: Process,
        prompt: String,
        agent: &AgentChoice,
        session: &Arc<Session>,
    ) -> Flow<Ending> {
        process.feed(prompt);
        let (mut stdout, mut stderr) = process.output();
        let (mut reading, mut alarms, mut pulse) =
            (Reading::default(), session.alarm.subscribe(), tokio::time::interval(self.pulse()));
        let (mut open, mut heard, mut cut_short) = ([true; 2], false, None);
        let (mut flush_at, mut linger_until) = (None, None);
        let until = async |instant: Option<Instant>| match instant {
            Some(instant) => tokio::time::sleep_until(instant).await,
            None => std::future::pending().await,
        };
        // Init holds both streams open, so they end when the whole process tree has.
        while open != [false; 2] {
            let (mut line, mut stop) = (None, None);
            tokio::select! {
                next = stdout.next(), if open[0] => line = Some((0, next)),
                next = stderr.next(), if open[1] => line = Some((1, next)),
                () = until(flush_at) => flush_at = None,
                _ = pulse.tick() => {
                    // A tool call or a model request in flight is not silence.
                    if std::mem::take(&mut heard) || reading.transcript.has_open_call() || self.driver.budget.is_busy() || session.take_activity() {
                        self.peer.beat().await;
                    }
                }
                () = self.peer.closed(), if cut_short.is_none() => stop = Some(Some(Ending::Stopped)),
                () = until(linger_until), if cut_short.is_none() => stop = Some(None),
                Ok(()) = alarms.changed(), if cut_short.is_none() => stop = self.ending_for(alarms.borrow().clone(), agent).map(Some),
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
                reading.store(session, self);
                tokio::task::yield_now().await;
            }
            if stop.is_some() {
                cut_short = stop;
                process.kill();
            }
        }
        let exit = process.wait().await?;
        reading.transcript.close();
        reading.store(session, self);
        let stopped = self.driver.run().is_stopping().then_some(Ending::Stopped);
        let alarmed = || self.ending_for(session.alarm.borrow().clone(), agent);
        Ok(cut_short
            .flatten()
            .or(stopped)
            .or_else(alarmed)
            .unwrap_or_else(|| self.judge_exit(exit, &reading, agent, session)))
    }

    fn ending_for(&self, alarm: Option<Alarm>, agent: &AgentChoice) -> Option<Ending> {
        match alarm? {
            Alarm::RateLimited { wait, detail } => Some(Ending::RateLimited { wait, detail }),
            // The known agents would go on retrying for minutes. A script decides for itself.
            Alarm::KeyRefused(words) => agent.built_in().map(|_| {
                Ending::Failed(self.context.redact(&format!("the provider refused the API key (401): {words}")))
            }),
        }
    }

    /// A known agent is judged by what it reports, whatever its exit status. Any other has only its exit status.
    fn judge_exit(&self, exit: Exit, reading: &Reading, agent: &AgentChoice, session: &Session) -> Ending {
        let [stdout, stderr] = &reading.last_words;
        let words = match &reading.transcript.outcome {
            Outcome::Completed => return Ending::Finished,
            Outcome::Interrupted if agent.built_in().is_none() && exit.success() => return Ending::Finished,
            Outcome::Failed(words) => text::tail(&self.context.redact(words), LAST_WORDS_BYTES),
            Outcome::Interrupted => if stderr.is_empty() { stdout } else { stderr }.clone(),
        };
        let detail = |what: &str| format!("the agent {what} (exit status {})\n{words}", exit.0).trim_end().to_owned();
        match (session.last_failure(), &reading.transcript.outcome) {
            (Some((500.., _)), _) => Ending::ProviderFailed(detail("gave up on its provider")),
            (_, Outcome::Interrupted) if exit.was_killed() => Ending::Killed(detail("was killed")),
            (_, Outcome::Interrupted) if exit.success() => Ending::Killed(detail("ended without a result")),
            _ => Ending::Failed(detail("failed")),
        }
    }
}
