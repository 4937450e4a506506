//! A harness with no agent in it. It conforms, or breaks one chosen rule.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use ostler_protocol::{Empty, Frame, LINE_BYTES_MAX, RpcError, VERSION, WireTier, WorkOrder, compatible, method};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Conformant,
    /// Conforms, and its first review finds a blocker.
    Blockers,
    Crash,
    MalformedLine,
    OverlongLine,
    MessageAfterResult,
    SilentMetering,
    Hang,
    UnknownMethod,
    AnyVersion,
    GateSkipped,
    RejectionIgnored,
    HaltIgnored,
    Linger,
}

/// Commits one new file in a clone, and prints the commit.
const BUILD: &str = r#"set -e; [ -d clone ] || git clone -q "$1" clone; cd clone; git checkout -q -B "$2"
echo "Built by the fake harness." >>FAKE_HARNESS.md; git add -A; git commit -qm "Add a line from the fake harness"
git bundle create -q ../work.bundle "$2"; git rev-parse HEAD"#;

struct Fake {
    mode: Mode,
    frames: Receiver<Frame>,
}

/// Speaks the protocol on standard input and output until it is done.
pub fn fake(mode: Mode) {
    eprintln!("the fake harness is starting");
    let (sender, frames) = channel();
    std::thread::spawn(move || {
        let lines = std::io::stdin().lines().map_while(Result::ok);
        lines.filter_map(|line| serde_json::from_str(&line).ok()).try_for_each(|frame| sender.send(frame).ok())
    });
    Fake { mode, frames }.serve();
}

fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn send(frame: Frame) {
    say(&frame.to_line());
}

fn event(event: Value) {
    send(Frame::notification(method::EVENT, event));
}

fn sleep_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}

impl Fake {
    fn serve(&self) -> Option<()> {
        loop {
            let frame = self.frames.recv().ok()?;
            let (id, params) = (frame.id.unwrap_or_default(), frame.params.clone().unwrap_or_default());
            match frame.method.as_deref() {
                Some(method::INITIALIZE)
                    if self.mode == Mode::AnyVersion || params["protocol_version"].as_str().is_some_and(compatible) =>
                {
                    let can = json!({"isolation": "host", "metering": "usd", "gates": ["oracle"], "delivery": "bundle", "resume": true, "halt": true});
                    let harness = json!({"name": "fake", "version": env!("CARGO_PKG_VERSION")});
                    send(Frame::reply(
                        id,
                        json!({"protocol_version": VERSION, "harness": harness, "capabilities": can}),
                    ));
                }
                Some(method::INITIALIZE) => {
                    send(Frame::refusal(id, RpcError::UNSUPPORTED_VERSION, "unsupported version"))
                }
                Some(method::START) => match serde_json::from_value(params) {
                    Ok(order) => {
                        send(Frame::reply(id, Empty {}));
                        return self.work(&order);
                    }
                    Err(error) => send(Frame::refusal(id, RpcError::BAD_PARAMS, error.to_string())),
                },
                _ => drop(self.obey(frame)?),
            }
        }
    }

    /// Gives a reply's result. `None` means that it is time to stop.
    fn obey(&self, frame: Frame) -> Option<Option<Value>> {
        let id = frame.id.unwrap_or_default();
        match (frame.method.as_deref(), self.mode) {
            (None, _) => return Some(frame.result),
            (Some(method::HALT), Mode::HaltIgnored) => {}
            (Some(name @ (method::HALT | method::ABANDON)), mode) => {
                send(Frame::reply(id, Empty {}));
                return if mode == Mode::Linger && name == method::HALT { sleep_for_ever() } else { None };
            }
            (Some(_), _) => send(Frame::refusal(id, RpcError::UNKNOWN_METHOD, "unknown method")),
        }
        Some(None)
    }

    fn observe(&self, observation: Value) -> Option<()> {
        self.frames.try_iter().try_for_each(|frame| self.obey(frame).map(drop))?;
        event(json!({"type": "observed", "observation": observation}));
        Some(())
    }

    fn work(&self, order: &WorkOrder) -> Option<()> {
        self.observe(json!({"kind": "provisioned"}))?;
        match self.mode {
            Mode::Crash => std::process::exit(70),
            Mode::Hang => sleep_for_ever(),
            Mode::MalformedLine => say("this is not JSON"),
            Mode::OverlongLine => event(json!({"type": "log", "stream": "agent", "line": "x".repeat(LINE_BYTES_MAX)})),
            Mode::UnknownMethod => send(Frame::notification("unit/surprise", Empty {})),
            _ => {}
        }
        if !order.resume.is_some_and(|resume| resume.oracle_frozen) && !self.freeze(order)? {
            return self.finish(
                json!({"outcome": "failed", "failure": {"scope": "agent", "detail": "the tests were rejected"}}),
            );
        }
        let (mut head, mut round) = (String::new(), 0);
        while round < order.caps.min_review_rounds.max(if self.mode == Mode::Blockers { 2 } else { 1 }) {
            round += 1;
            let built = Command::new("sh")
                .args(["-c", BUILD, "build", &order.repo.url, &order.branch])
                .stderr(Stdio::inherit())
                .output();
            head = String::from_utf8_lossy(&built.ok()?.stdout).trim().into();
            if self.mode != Mode::SilentMetering {
                event(json!({"type": "metric", "tokens_in": 0, "tokens_out": 0, "cost_usd": 0.0, "elapsed_ms": 1}));
            }
            self.observe(json!({"kind": "build_finished"}))?;
            self.observe(json!({"kind": "checks_passed"}))?;
            let blockers = u32::from(self.mode == Mode::Blockers && round == 1);
            if blockers > 0 {
                event(
                    json!({"type": "finding", "round": round, "severity": "blocker", "title": "A scripted blocker", "resolved": false}),
                );
            }
            self.observe(json!({"kind": "review_finished", "round": round, "unresolved_blockers": blockers, "checks_green": true}))?;
        }
        let (delivery, test) = (
            json!({"kind": "bundle", "bundle_path": "work.bundle"}),
            json!({"command": order.test_cmd, "exit_code": 0}),
        );
        self.finish(json!({"outcome": "pr_open", "evidence": {"branch": order.branch, "head_sha": head, "delivery": delivery, "test": test}}))
    }

    /// Whether to build.
    fn freeze(&self, order: &WorkOrder) -> Option<bool> {
        self.observe(json!({"kind": "oracle_frozen"}))?;
        if order.tier == WireTier::T1 || self.mode == Mode::GateSkipped {
            return Some(true);
        }
        send(Frame::request(
            1,
            method::GATE,
            json!({"gate": "oracle", "test_files": [], "hash": "none", "summary": "The base's tests"}),
        ));
        loop {
            if let Some(reply) = self.obey(self.frames.recv().ok()?)? {
                return Some(reply["approved"] == true || self.mode == Mode::RejectionIgnored);
            }
        }
    }

    fn finish(&self, result: Value) -> Option<()> {
        send(Frame::notification(method::RESULT, result));
        (self.mode == Mode::MessageAfterResult)
            .then(|| event(json!({"type": "log", "stream": "agent", "line": "one more thing"})))
    }
}
