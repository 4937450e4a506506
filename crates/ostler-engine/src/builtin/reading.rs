//! An agent's output, on its way to the record.

use ostler_agents::{Transcript, acp};
use ostler_core::text;
use ostler_record::Status;
use ostler_sandbox::Line;
use tokio::sync::mpsc;

use super::Office;
use crate::agent::AgentChoice;
use crate::context::Context;
use crate::driver::Notice;

pub(super) const LAST_WORDS_BYTES: usize = 2000;

pub(super) const STDOUT: usize = 0;
pub(super) const STDERR: usize = 1;

#[derive(Default)]
pub(super) struct Reading {
    pub transcript: Transcript,
    /// The end of each stream's plain text, redacted.
    pub last_words: [String; 2],
    pub unstored_bytes: usize,
    /// Where an ACP agent's requests and replies go.
    pub dialogue: Option<mpsc::UnboundedSender<String>>,
    /// Plain lines are stored together, so that a secret that spans lines is still redacted.
    plain: [String; 2],
}

impl Reading {
    pub fn read(&mut self, stream: usize, line: Line, agent: &AgentChoice) {
        self.transcript.now = crate::now();
        self.unstored_bytes += line.text.len() + 1;
        let is_structured = stream == STDOUT && line.text.starts_with('{');
        match (agent.built_in(), &self.dialogue) {
            (Some(agent), _) if is_structured => {
                self.transcript.read(&line.text, |value, transcript| agent.read(value, transcript))
            }
            (_, Some(dialogue)) if is_structured => self.transcript.read(&line.text, |value, transcript| {
                acp::is_dialogue(value).then(|| dialogue.send(line.text.clone()));
                acp::read(value, transcript)
            }),
            _ => self.plain[stream].extend([&line.text, "\n"]),
        }
        if line.cut > 0 {
            self.transcript.cut(line.cut);
        }
    }

    pub async fn store(&mut self, office: &Office, context: &Context) -> crate::Result<()> {
        for (stream, name) in [(STDOUT, "stdout"), (STDERR, "stderr")] {
            let plain = std::mem::take(&mut self.plain[stream]);
            if !plain.trim().is_empty() {
                self.transcript.custom(name, Status::Success, plain.trim_end());
                let end = &plain[plain.ceil_char_boundary(plain.len().saturating_sub(8 * LAST_WORDS_BYTES))..];
                self.last_words[stream] =
                    text::tail(&context.redact(&format!("{}\n{end}", self.last_words[stream])), LAST_WORDS_BYTES);
                self.transcript.step = self.last_words[stream].lines().last().map(Into::into);
            }
        }
        self.unstored_bytes = 0;
        office.report(Notice::Record(self.transcript.take_events())).await?;
        if let Some(step) = self.transcript.step.take().and_then(|step| text::first_line(&context.redact(&step), 100)) {
            office.tell(Notice::Step(Some(step)));
        }
        Ok(())
    }
}
