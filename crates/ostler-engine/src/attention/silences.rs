//! Notices what no hook reports: a process that has died, and a turn that has failed.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;
use std::time::Duration;

use ostler_agents::{Outcome, Transcript};
use ostler_core::attention::{Signal, State, Watch};
use ostler_core::text::plain;
use ostler_record::Redactor;
use ostler_store::Watches;

use super::hooks::bounded;
use super::processes::lineage;
use crate::{Engine, lock};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Holds a transcript's last few lines.
const TAIL_BYTES: u64 = 256 << 10;

pub(super) fn length_of(file: &str) -> u64 {
    std::fs::metadata(file).map_or(0, |found| found.len())
}

impl Engine {
    /// Runs for as long as the daemon does, and sleeps while no session is alive.
    pub(crate) async fn notice_silences(self: Arc<Self>) {
        let (mut changes, mut lengths) = (self.changes(), HashMap::new());
        loop {
            let (live, earlier) =
                (self.store.watches(Watches::Live, u32::MAX).unwrap_or_default(), std::mem::take(&mut lengths));
            for watch in &live {
                let length = watch
                    .transcript
                    .as_ref()
                    .filter(|_| watch.state == State::Working)
                    .map(|(file, _)| length_of(file));
                lengths.insert(watch.id.clone(), length);
                let failure = length
                    .filter(|_| earlier.get(&watch.id) != Some(&length))
                    .and_then(|_| self.failure_in_turn(watch));
                let is_dead = watch.process.is_some_and(|process| lineage(process.0).next() != Some(process));
                for signal in failure.map(Signal::Failed).into_iter().chain(is_dead.then_some(Signal::Died)) {
                    let _turn = lock(&self.asks.turn);
                    self.signal(&watch.id, signal).iter().for_each(|watch| self.close_settled(watch));
                }
            }
            lock(&self.turn_secrets).retain(|id, _| lengths.contains_key(id) || !earlier.contains_key(id));
            if live.is_empty() {
                let _ = changes.changed().await;
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    pub(super) fn failure_in_turn(&self, watch: &Watch) -> Option<String> {
        let (agent, (file, start)) = (ostler_agents::find(&watch.agent)?, watch.transcript.as_ref()?);
        let (mut opened, mut bytes, mut transcript) =
            (ostler_sandbox::open_untrusted(file.as_ref()).ok()?, Vec::new(), Transcript::default());
        opened.seek(SeekFrom::Start(length_of(file).saturating_sub(TAIL_BYTES).max(*start))).ok()?;
        opened.take(TAIL_BYTES).read_to_end(&mut bytes).ok()?;
        String::from_utf8_lossy(&bytes)
            .lines()
            .for_each(|line| transcript.read(line, |value, transcript| agent.read_stored(value, transcript)));
        let words = match transcript.final_outcome() {
            Outcome::Failed(words) => words,
            // Gemini's is a message like any other.
            _ => {
                transcript
                    .take_events()
                    .pop()
                    .filter(|last| last.header.name == "error" && watch.agent == "gemini")?
                    .payload
            }
        };
        let redactor = lock(&self.turn_secrets).get(&watch.id).cloned().unwrap_or_else(|| Redactor::new([]));
        Some(bounded(&plain(&redactor.redact(&words))))
    }
}
