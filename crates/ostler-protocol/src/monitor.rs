//! Classifies each line from a harness, or names the rule that it breaks.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    Empty, Frame, GateRequest, Hello, Initialize, LINE_BYTES_MAX, Metering, STAGES_EXTENSION, UnitEvent, UnitOutcome,
    UnitResult, VERSION, compatible, method,
};

#[derive(Debug, Clone, PartialEq)]
pub enum Inbound {
    Hello(Hello),
    StartAck,
    Event(UnitEvent),
    Request { id: u64, request: Request },
    InterruptAck,
    InterruptRefused,
    Result(UnitResult),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Gate(GateRequest),
    Prepare,
    Brief,
    Check,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("a line is not JSON-RPC: {0}")]
    Malformed(String),
    #[error("a line is longer than {LINE_BYTES_MAX} bytes")]
    Overlong,
    #[error("a message is neither an expected request, a notification nor a reply")]
    InvalidMessage,
    #[error("unknown method {0}")]
    UnknownMethod(String),
    #[error("bad parameters for {method}: {detail}")]
    InvalidParams { method: String, detail: String },
    #[error("{method} was refused: {message}")]
    Refused { method: String, message: String },
    #[error("protocol version {0} is not compatible with {VERSION}")]
    Version(String),
    #[error("invalid result: {0}")]
    InvalidResult(&'static str),
    #[error("{0} was sent after the result")]
    MessageAfterResult(String),
    #[error("the harness declared metering and sent no metric")]
    MeteringDeclaredButSilent,
}

/// One conversation with one harness process.
#[derive(Debug, Default)]
pub struct Monitor {
    hello: Option<Hello>,
    offered_stages: bool,
    sent: u64,
    unanswered: Vec<(u64, &'static str)>,
    metric_seen: bool,
    result_seen: bool,
}

impl Monitor {
    /// With `stages`, it offers that extension. A harness has it only if both sides list it.
    pub fn initialize(&mut self, stages: bool) -> Frame {
        self.offered_stages = stages;
        let extensions = stages.then(|| STAGES_EXTENSION.into()).into_iter().collect();
        self.request(method::INITIALIZE, Initialize { protocol_version: VERSION.into(), extensions })
    }

    /// Numbers an outbound request, so that its reply can be classified.
    pub fn request(&mut self, method: &'static str, params: impl serde::Serialize) -> Frame {
        self.sent += 1;
        self.unanswered.push((self.sent, method));
        Frame::request(self.sent, method, params)
    }

    /// A blank line yields nothing.
    pub fn on_line(&mut self, line: &str) -> Result<Option<Inbound>, Violation> {
        if line.len() > LINE_BYTES_MAX {
            return Err(Violation::Overlong);
        }
        if line.trim().is_empty() {
            return Ok(None);
        }
        let frame: Frame =
            serde_json::from_str(line).map_err(|_| Violation::Malformed(line.chars().take(200).collect()))?;
        if frame.jsonrpc != "2.0" {
            return Err(Violation::InvalidMessage);
        }
        match (&frame.method, frame.id) {
            (Some(name), id) => self.on_call(name, id, frame.params.unwrap_or_default()),
            (None, Some(id)) => self.on_reply(id, frame),
            (None, None) => Err(Violation::InvalidMessage),
        }
        .map(Some)
    }

    fn on_reply(&mut self, id: u64, frame: Frame) -> Result<Inbound, Violation> {
        let position = self.unanswered.iter().position(|(sent, _)| *sent == id).ok_or(Violation::InvalidMessage)?;
        let (_, name) = self.unanswered.remove(position);
        match (name, frame.result, frame.error) {
            (method::HALT | method::ABANDON, Some(_), None) => Ok(Inbound::InterruptAck),
            (method::HALT | method::ABANDON, None, Some(_)) => Ok(Inbound::InterruptRefused),
            (_, None, Some(error)) => Err(Violation::Refused { method: name.into(), message: error.message }),
            (method::INITIALIZE, Some(result), None) => {
                let hello: Hello = parse(name, result)?;
                if !compatible(&hello.protocol_version) {
                    return Err(Violation::Version(hello.protocol_version));
                }
                self.hello = Some(hello.clone());
                Ok(Inbound::Hello(hello))
            }
            (_, Some(result), None) => parse::<Empty>(name, result).map(|_| Inbound::StartAck),
            _ => Err(Violation::InvalidMessage),
        }
    }

    fn on_call(&mut self, name: &str, id: Option<u64>, params: Value) -> Result<Inbound, Violation> {
        if self.result_seen {
            return Err(Violation::MessageAfterResult(name.into()));
        }
        let hello = self.hello.as_ref().ok_or(Violation::InvalidMessage)?;
        let staged = self.offered_stages && hello.extensions.iter().any(|extension| extension == STAGES_EXTENSION);
        let metered = hello.capabilities.metering == Metering::Usd;
        let request = |request| id.map(|id| Inbound::Request { id, request }).ok_or(Violation::InvalidMessage);
        match name {
            method::EVENT | method::RESULT if id.is_some() => Err(Violation::InvalidMessage),
            method::EVENT => {
                let event = parse(name, params)?;
                self.metric_seen |= matches!(event, UnitEvent::Metric(_));
                Ok(Inbound::Event(event))
            }
            method::RESULT => self.on_result(parse(name, params)?, metered),
            method::GATE => request(Request::Gate(parse(name, params)?)),
            method::PREPARE if staged => request(Request::Prepare),
            method::BRIEF if staged => request(Request::Brief),
            method::CHECK if staged => request(Request::Check),
            _ => Err(Violation::UnknownMethod(name.into())),
        }
    }

    fn on_result(&mut self, result: UnitResult, metered: bool) -> Result<Inbound, Violation> {
        self.result_seen = true;
        match result.outcome {
            UnitOutcome::PrOpen if result.evidence.is_none() => Err(Violation::InvalidResult("pr_open needs evidence")),
            UnitOutcome::Failed if result.failure.is_none() => Err(Violation::InvalidResult("failed needs a failure")),
            UnitOutcome::PrOpen | UnitOutcome::NoChange if metered && !self.metric_seen => {
                Err(Violation::MeteringDeclaredButSilent)
            }
            _ => Ok(Inbound::Result(result)),
        }
    }
}

fn parse<T: DeserializeOwned>(method: &str, params: Value) -> Result<T, Violation> {
    serde_json::from_value(params)
        .map_err(|error| Violation::InvalidParams { method: method.into(), detail: error.to_string() })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn hello(version: &str) -> String {
        let capabilities = json!({"isolation": "host", "metering": "usd", "gates": ["oracle"], "delivery": "bundle",
            "resume": true, "halt": true});
        let harness = json!({"name": "x", "version": "1"});
        Frame::reply(
            1,
            json!({"protocol_version": version, "harness": harness, "capabilities": capabilities, "new": 1}),
        )
        .to_line()
    }

    fn greeted() -> Monitor {
        let mut monitor = Monitor::default();
        monitor.initialize(true);
        assert!(matches!(monitor.on_line(&hello("0.9")), Ok(Some(Inbound::Hello(_)))));
        monitor
    }

    fn notify(monitor: &mut Monitor, name: &str, params: Value) -> Result<Option<Inbound>, Violation> {
        monitor.on_line(&format!("{}\r", Frame::notification(name, params).to_line()))
    }

    #[test]
    fn another_major_version_is_refused() {
        let mut monitor = Monitor::default();
        monitor.initialize(true);
        assert_eq!(monitor.on_line(&hello("1.0")), Err(Violation::Version("1.0".into())));
    }

    #[test]
    fn replies_are_matched_to_requests_once() {
        let mut monitor = greeted();
        let start = monitor.request(method::START, Empty {}).id.unwrap();
        let halt = monitor.request(method::HALT, Empty {}).id.unwrap();
        let refusal = json!({"jsonrpc": "2.0", "id": halt, "error": {"code": -32601, "message": "no"}});
        assert_eq!(monitor.on_line(&refusal.to_string()), Ok(Some(Inbound::InterruptRefused)));
        let ack = Frame::reply(start, Empty {}).to_line();
        assert_eq!(monitor.on_line(&ack), Ok(Some(Inbound::StartAck)));
        assert_eq!(monitor.on_line(&ack), Err(Violation::InvalidMessage));
    }

    #[test]
    fn framing_faults_are_named() {
        let mut monitor = greeted();
        assert_eq!(monitor.on_line(" \r"), Ok(None));
        assert_eq!(monitor.on_line("hello"), Err(Violation::Malformed("hello".into())));
        assert_eq!(monitor.on_line(&"x".repeat(LINE_BYTES_MAX + 1)), Err(Violation::Overlong));
        assert_eq!(notify(&mut monitor, "x/y", json!({})), Err(Violation::UnknownMethod("x/y".into())));
        assert!(matches!(notify(&mut monitor, method::EVENT, json!({})), Err(Violation::InvalidParams { .. })));
    }

    #[test]
    fn a_damaged_line_is_read_or_refused_and_never_taken_for_a_delivery() {
        let line = Frame::notification(
            method::RESULT,
            json!({"outcome": "failed", "failure": {"scope": "agent", "detail": "é"}}),
        )
        .to_line();
        let mut refused = 0;
        for seed in 0..5000 {
            let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), line.clone().into_bytes());
            for _ in 0..random.usize(1..4) {
                let place = random.usize(..bytes.len());
                if random.bool() {
                    bytes[place] = random.u8(..)
                } else {
                    bytes.remove(place);
                }
            }
            match greeted().on_line(&String::from_utf8_lossy(&bytes)) {
                Ok(Some(Inbound::Result(result))) => {
                    assert!(result.outcome == UnitOutcome::Failed && result.failure.is_some())
                }
                Ok(other) => panic!("seed {seed}: {other:?}"),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 4000);
    }

    #[test]
    fn extension_messages_need_the_extension() {
        let check = Frame::request(1, method::CHECK, Empty {}).to_line();
        assert_eq!(greeted().on_line(&check), Err(Violation::UnknownMethod(method::CHECK.into())));
    }

    #[test]
    fn a_result_is_complete_metered_and_last() {
        let no_change = json!({"outcome": "no_change"});
        let bare = notify(&mut greeted(), method::RESULT, json!({"outcome": "pr_open"}));
        assert!(matches!(bare, Err(Violation::InvalidResult(_))));
        assert_eq!(
            notify(&mut greeted(), method::RESULT, no_change.clone()),
            Err(Violation::MeteringDeclaredButSilent)
        );

        let mut monitor = greeted();
        let metric = json!({"type": "metric", "tokens_in": 1, "tokens_out": 1, "cost_usd": 0.1, "elapsed_ms": 1});
        notify(&mut monitor, method::EVENT, metric.clone()).unwrap();
        assert!(matches!(notify(&mut monitor, method::RESULT, no_change), Ok(Some(Inbound::Result(_)))));
        assert!(matches!(notify(&mut monitor, method::EVENT, metric), Err(Violation::MessageAfterResult(_))));
    }
}
