//! The normal form of what an agent emits.

use std::collections::HashMap;

use ostler_record::{Event, Kind, Status};
use serde_json::Value;

/// More tool calls than any agent has open at once.
const OPEN_CALLS_MAX: usize = 256;
/// A message that grows past this is stored in parts.
const PIECES_BYTES_MAX: usize = 64 << 10;
/// Far more replies than one session has. Past it, their usage is folded into one sum.
const MESSAGES_REMEMBERED_MAX: usize = 10_000;

/// How the agent itself says that its turn ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Outcome {
    /// It has not said.
    #[default]
    Interrupted,
    Completed,
    Failed(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tokens {
    /// Includes cached input.
    pub input: u64,
    pub output: u64,
}

impl Tokens {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { input: self.input.saturating_add(other.input), output: self.output.saturating_add(other.output) }
    }
}

/// A subscription's usage limit was reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quota {
    /// Seconds from the Unix epoch.
    pub resets_at: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Transcript {
    pub quota: Option<Quota>,
    /// The start of what it last said.
    pub last_message: String,
    pub(crate) in_step: bool,
    has_made_a_call: bool,
    /// A message that is still arriving in pieces.
    unfinished_message: String,
    pub session_id: Option<String>,
    pub outcome: Outcome,
    /// What the agent is doing now, in a few words.
    pub step: Option<String>,
    /// It has done something since it last reported a result.
    pub is_working: bool,
    events: Vec<Event>,
    open_calls: Vec<OpenCall>,
    usage_by_message: HashMap<String, Tokens>,
    stated_total: Option<Tokens>,
}

#[derive(Debug)]
struct OpenCall {
    id: String,
    name: String,
    input: String,
    rejected: bool,
}

impl Transcript {
    /// Reads one line of standard output. A line that is not understood is kept as it is.
    pub fn read(&mut self, line: &str, reader: impl FnOnce(&Value, &mut Self) -> bool) {
        if !line.trim().is_empty() && !serde_json::from_str(line).is_ok_and(|value| reader(&value, self)) {
            self.custom("unknown", Status::Success, line);
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// Once a tool has been called, the agent has stored enough of the conversation to resume it.
    pub fn has_made_a_call(&self) -> bool {
        self.has_made_a_call
    }

    pub fn has_open_call(&self) -> bool {
        self.in_step || !self.open_calls.is_empty()
    }

    /// The stream has ended, so calls with no result never get one.
    pub fn close(&mut self) {
        self.finish_message();
        for call in std::mem::take(&mut self.open_calls) {
            self.push_call(call, Status::Unresolved, "");
        }
    }

    /// The agent's own count. It comes late and can be short, so money is metered at the gateway where there is one.
    pub fn tokens(&self) -> Option<Tokens> {
        self.stated_total.or(self.usage_by_message.values().copied().reduce(Tokens::plus))
    }

    pub fn custom(&mut self, name: &str, status: Status, payload: &str) {
        self.finish_message();
        self.events.push(Event::new(Kind::Custom, status, name, payload));
    }

    fn set_step(&mut self, text: &str) {
        (self.step, self.is_working) = (Some(text[..text.floor_char_boundary(1000)].into()), true);
    }

    pub(crate) fn said(&mut self, speaker: &str, text: &str) {
        if !text.trim().is_empty() {
            self.set_step(text);
            self.last_message = self.step.clone().unwrap_or_default();
            self.events.push(Event::new(Kind::Message, Status::Success, speaker, text));
        }
    }

    /// The first id that the stream gives stands.
    pub(crate) fn identify(&mut self, id: &Value) {
        if self.session_id.is_none() {
            self.session_id = id.as_str().map(Into::into);
        }
    }

    pub(crate) fn saying(&mut self, piece: &str) {
        self.unfinished_message += piece;
        if self.unfinished_message.len() > PIECES_BYTES_MAX {
            self.finish_message();
        }
    }

    fn finish_message(&mut self) {
        let message = std::mem::take(&mut self.unfinished_message);
        self.said("assistant", &message);
    }

    pub(crate) fn call_refined(&mut self, id: &str, input: &Value) {
        let open = self
            .open_calls
            .iter_mut()
            .filter(|call| call.id == id && input.as_object().is_some_and(|fields| !fields.is_empty()));
        open.for_each(|call| call.input = input.to_string());
    }

    pub(crate) fn call_started(&mut self, id: &str, name: &str, input: &Value) {
        self.finish_message();
        if self.open_calls.iter().any(|call| call.id == id) {
            return;
        }
        self.has_made_a_call = true;
        if self.open_calls.len() == OPEN_CALLS_MAX {
            let oldest = self.open_calls.remove(0);
            self.push_call(oldest, Status::Unresolved, "");
        }
        let subject =
            ["command", "file_path", "filePath", "path", "pattern"].iter().find_map(|key| input[key].as_str());
        self.set_step(&format!("{name} {}", subject.unwrap_or_default()));
        self.open_calls.push(OpenCall { id: id.into(), name: name.into(), input: input.to_string(), rejected: false });
    }

    /// The call's result, when it comes, is a refusal and not a failure.
    pub(crate) fn call_rejected(&mut self, id: &str) {
        self.open_calls.iter_mut().filter(|call| call.id == id).for_each(|call| call.rejected = true);
    }

    /// False if no such call is open.
    pub(crate) fn call_ended(&mut self, id: &str, status: Status, output: &str) -> bool {
        let Some(position) = self.open_calls.iter().position(|call| call.id == id) else { return false };
        let call = self.open_calls.remove(position);
        let status = if call.rejected { Status::Rejected } else { status };
        self.push_call(call, status, output);
        true
    }

    fn push_call(&mut self, call: OpenCall, status: Status, output: &str) {
        self.events.push(Event::new(Kind::ToolCall, status, call.name, format!("{}\n{output}", call.input)));
    }

    /// A message's usage may be repeated, and grow as it is.
    pub(crate) fn used(&mut self, message: &str, tokens: Tokens) {
        if self.usage_by_message.len() >= MESSAGES_REMEMBERED_MAX && !self.usage_by_message.contains_key(message) {
            let earlier = self.usage_by_message.drain().map(|(_, tokens)| tokens).fold(Tokens::default(), Tokens::plus);
            self.usage_by_message.insert("earlier messages".into(), earlier);
        }
        let known = self.usage_by_message.entry(message.into()).or_default();
        *known = Tokens { input: known.input.max(tokens.input), output: known.output.max(tokens.output) };
    }

    pub(crate) fn used_in_total(&mut self, tokens: Tokens) {
        self.stated_total = Some(tokens).filter(|tokens| *tokens != Tokens::default()).or(self.stated_total);
    }

    /// A failure that directly follows a completed turn is recorded, and does not undo it.
    pub fn ended(&mut self, failure: Option<&str>) {
        self.in_step = false;
        let status = if failure.is_some() { Status::Failure } else { Status::Success };
        self.custom("result", status, failure.unwrap_or("completed"));
        // After further work, though, the failure is that work's.
        if std::mem::take(&mut self.is_working) || self.outcome != Outcome::Completed {
            self.outcome = failure.map_or(Outcome::Completed, |words| Outcome::Failed(words.into()));
        }
    }
}
