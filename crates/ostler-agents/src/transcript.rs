//! The normal form of what an agent emits.

use ostler_gateway::Usage;
use ostler_record::{Event, Header, Kind, Status};
use serde_json::Value;

use crate::Meter;
use crate::meter::{Scope, Share};

/// More tool calls than any agent has open at once.
const OPEN_CALLS_MAX: usize = 256;
/// A message that grows past this is stored in parts.
const PIECES_BYTES_MAX: usize = 64 << 10;

/// How the agent itself says that its turn ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Outcome {
    /// It has not said.
    #[default]
    Interrupted,
    Completed,
    Failed(String),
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
    /// Its last failure was a signal's doing.
    pub(crate) was_aborted: bool,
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
    /// The agent's own count. It comes late and can be short, so where there is a gateway, that counts instead.
    pub meter: Option<Meter>,
    /// The time of the line that is being read, in milliseconds. The line's own timestamp replaces it.
    pub now: u64,
    /// The last message that a stored transcript repeated, with how many of its calls have ended.
    pub(crate) repeated: (String, usize),
    /// The last number that an outside reader gave.
    pub(crate) last_number: Option<u64>,
}

#[derive(Debug)]
struct OpenCall {
    id: String,
    name: String,
    input: String,
    started_at: u64,
    /// Its status is known before its result.
    status: Option<Status>,
}

impl Transcript {
    /// Reads one line of standard output. A line that is not understood is kept as it is.
    pub fn read(&mut self, line: &str, reader: impl FnOnce(&Value, &mut Self) -> bool) {
        let read = |value: Value| {
            let parsed = value["timestamp"].as_str().and_then(|text| text.parse::<jiff::Timestamp>().ok());
            let stated = parsed.and_then(|time| time.as_millisecond().try_into().ok()).or(value["timestamp"].as_u64());
            self.now = stated.unwrap_or(self.now);
            reader(&value, self)
        };
        if !line.trim().is_empty() && !serde_json::from_str(line).is_ok_and(read) {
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

    pub fn custom(&mut self, name: &str, status: Status, payload: &str) {
        self.finish_message();
        self.push(Event::new(Kind::Custom, status, name, payload));
    }

    /// A line was too long to read.
    pub fn cut(&mut self, bytes: u64) {
        let mut event =
            Event::new(Kind::Custom, Status::Failure, "cut", format!("{bytes} bytes of an overlong line were dropped"));
        event.header.cut = bytes;
        self.push(event);
    }

    pub(crate) fn push(&mut self, mut event: Event) {
        event.header.at = self.now;
        self.events.push(event);
    }

    /// How it stands, where work may have followed its last result.
    pub fn final_outcome(&self) -> Outcome {
        if self.is_working || self.was_aborted { Outcome::Interrupted } else { self.outcome.clone() }
    }

    fn set_step(&mut self, text: &str) {
        (self.step, self.is_working) = (Some(text[..text.floor_char_boundary(1000)].into()), true);
    }

    pub(crate) fn said(&mut self, speaker: &str, text: &str) {
        if !text.trim().is_empty() {
            self.set_step(text);
            self.last_message = self.step.clone().unwrap_or_default();
            self.push(Event::new(Kind::Message, Status::Success, speaker, text));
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
            // Whole lines or words, where there are any, so that no secret is divided.
            let message = &mut self.unfinished_message;
            let late = |at: &usize| *at > PIECES_BYTES_MAX / 2;
            let end = message.rfind('\n').filter(late).or(message.rfind(' ').filter(late));
            if end.is_some() || message.len() > 16 * PIECES_BYTES_MAX {
                let rest = message.split_off(end.unwrap_or(message.len()));
                self.finish_message();
                self.unfinished_message = rest;
            }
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
        let (id, name, input) = (id.into(), name.into(), serde_json::to_string(input).unwrap_or_default());
        self.open_calls.push(OpenCall { id, name, input, started_at: self.now, status: None });
    }

    /// The call's result, when it comes, is a refusal and not a failure.
    pub(crate) fn call_rejected(&mut self, id: &str) {
        self.open_calls.iter_mut().filter(|call| call.id == id).for_each(|call| call.status = Some(Status::Rejected));
    }

    /// Something has failed within the latest call, whatever its result will say.
    pub(crate) fn call_went_wrong(&mut self, status: Status) {
        self.open_calls.last_mut().into_iter().for_each(|call| call.status = Some(status));
    }

    /// False if no such call is open.
    pub(crate) fn call_ended(&mut self, id: &str, status: Status, output: &str) -> bool {
        let Some(position) = self.open_calls.iter().position(|call| call.id == id) else { return false };
        let call = self.open_calls.remove(position);
        let status = call.status.unwrap_or(status);
        self.push_call(call, status, output);
        true
    }

    fn push_call(&mut self, call: OpenCall, status: Status, output: &str) {
        let duration_ms =
            self.now.checked_sub(call.started_at).filter(|_| call.started_at > 0 && status != Status::Unresolved);
        let header = Header { kind: Kind::ToolCall, status, name: call.name, duration_ms, ..Header::default() };
        self.push(Event { header, payload: [&call.input, "\n", output].concat() });
    }

    pub(crate) fn uses_model(&mut self, model: &Value) {
        if let (Some(meter), Some(model)) = (&mut self.meter, model.as_str()) {
            meter.use_model(model);
        }
    }

    /// A reply's usage may be repeated, and grow as it is. `usd` is what the agent says that it cost.
    pub(crate) fn used(&mut self, reply: &str, usage: Usage, usd: Option<f64>) {
        self.meter
            .as_mut()
            .and_then(|meter| meter.reply(reply, usage, usd))
            .into_iter()
            .for_each(|call| self.push(call));
    }

    pub(crate) fn used_in_total(&mut self, scope: Scope, shares: Vec<Share<'_>>) {
        // A result that comes with no work since the last one only repeats it.
        if scope == Scope::Conversation || self.is_working || self.outcome == Outcome::Interrupted {
            self.meter
                .as_mut()
                .and_then(|meter| meter.total(scope, &shares))
                .into_iter()
                .for_each(|call| self.push(call));
        }
    }

    /// A stored transcript has no result. Its turn is over when the agent has had the last word.
    pub(crate) fn rests(&mut self) {
        (self.outcome, self.is_working) = (Outcome::Completed, false);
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
