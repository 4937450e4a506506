//! The normal form of what an agent emits.

use std::collections::HashMap;

use ostler_record::{Event, Kind, Status};
use serde_json::Value;

use crate::Agent;

/// More tool calls than any agent has open at once.
const OPEN_CALLS_MAX: usize = 256;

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

#[derive(Debug, Default)]
pub struct Transcript {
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
    pub fn read(&mut self, agent: &dyn Agent, line: &str) {
        if !line.trim().is_empty() && !serde_json::from_str(line).is_ok_and(|value| agent.read(&value, self)) {
            self.custom("unknown", Status::Success, line);
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub fn has_open_call(&self) -> bool {
        !self.open_calls.is_empty()
    }

    /// The stream has ended, so calls with no result never get one.
    pub fn close(&mut self) {
        for call in std::mem::take(&mut self.open_calls) {
            self.push_call(call, Status::Unresolved, "");
        }
    }

    /// The agent's own count. It comes late and can be short, so money is metered at the gateway where there is one.
    pub fn tokens(&self) -> Option<Tokens> {
        self.stated_total.or(self.usage_by_message.values().copied().reduce(Tokens::plus))
    }

    pub fn custom(&mut self, name: &str, status: Status, payload: &str) {
        self.events.push(Event::new(Kind::Custom, status, name, payload));
    }

    fn set_step(&mut self, text: &str) {
        (self.step, self.is_working) = (Some(text[..text.floor_char_boundary(1000)].into()), true);
    }

    pub(crate) fn said(&mut self, speaker: &str, text: &str) {
        if !text.trim().is_empty() {
            self.set_step(text);
            self.events.push(Event::new(Kind::Message, Status::Success, speaker, text));
        }
    }

    pub(crate) fn call_started(&mut self, id: &str, name: &str, input: &Value) {
        if self.open_calls.iter().any(|call| call.id == id) {
            return;
        }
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
        let known = self.usage_by_message.entry(message.into()).or_default();
        *known = Tokens { input: known.input.max(tokens.input), output: known.output.max(tokens.output) };
    }

    pub(crate) fn used_in_total(&mut self, tokens: Tokens) {
        self.stated_total = Some(tokens).filter(|tokens| *tokens != Tokens::default()).or(self.stated_total);
    }

    /// A failure that directly follows a completed turn is recorded, and does not undo it.
    pub(crate) fn ended(&mut self, failure: Option<&str>) {
        let status = if failure.is_some() { Status::Failure } else { Status::Success };
        self.custom("result", status, failure.unwrap_or("completed"));
        // After further work, though, the failure is that work's.
        if std::mem::take(&mut self.is_working) || self.outcome != Outcome::Completed {
            self.outcome = failure.map_or(Outcome::Completed, |words| Outcome::Failed(words.into()));
        }
    }
}
