//! Puts a harness through each case, in a fresh process, against the real monitor and the real supervisor.

use std::process::Stdio;
use std::time::Duration;

use ostler_core::lifecycle::Phase;
use ostler_core::run::{Caps, Order, Reason, Run, Tier};
use ostler_core::supervisor::{Command, Effect, Input};
use ostler_protocol::{
    Empty, Frame, Gate, Hello, Inbound, Initialize, Monitor, Request, RpcError, UnitOutcome, Violation, method,
};
use ostler_sandbox::Lines;
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStdin, ChildStdout};

type Finding<T = ()> = Result<T, String>;
/// Why a case does not apply, if it does not.
type Skip = Option<&'static str>;

const UNDECLARED: Skip = Some("the harness does not declare this capability");

#[derive(Debug, Clone, Serialize)]
pub struct CaseResult {
    pub name: &'static str,
    /// `passed`, `failed`, or `skipped` for a case that does not apply.
    pub status: &'static str,
    pub detail: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Case {
    VersionRefused,
    HappyPath,
    GateApproved,
    GateRejected,
    Halt,
    Abandon,
    Resume,
}

const CASES: [(Case, &str); 7] = [
    (Case::VersionRefused, "version 99.0 is refused"),
    (Case::HappyPath, "t1 reaches a result, with its observations in order"),
    (Case::GateApproved, "t2 waits at the gate, and goes on when approved"),
    (Case::GateRejected, "t2 does not build on rejected tests"),
    (Case::Halt, "halt is acknowledged, and ends it"),
    (Case::Abandon, "abandon is acknowledged, and ends it"),
    (Case::Resume, "a resume skips the frozen oracle"),
];

/// `patience` is how long the harness may stay silent, or take to exit.
pub async fn check(command: &[String], patience: Duration) -> Vec<CaseResult> {
    let run = async |(case, name)| {
        let (status, detail) = match try_case(case, command, patience).await {
            Ok(None) => ("passed", None),
            Ok(Some(why)) => ("skipped", Some(why.into())),
            Err(detail) => ("failed", Some(detail)),
        };
        CaseResult { name, status, detail }
    };
    futures_util::future::join_all(CASES.map(run)).await
}

async fn try_case(case: Case, command: &[String], patience: Duration) -> Finding<Skip> {
    let mut peer = Peer::start(command, patience).await?;
    peer.play(case).await.map_err(|why| {
        let stderr = ostler_sandbox::read_untrusted(&peer.folder.path().join("stderr"), 1 << 20).unwrap_or_default();
        format!("{why}\n{}", ostler_core::text::tail(&stderr, 500)).trim_end().into()
    })
}

struct Peer {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Lines<ChildStdout>,
    monitor: Monitor,
    patience: Duration,
    folder: tempfile::TempDir,
}

impl Peer {
    async fn start(command: &[String], patience: Duration) -> Finding<Self> {
        let failed = |error: &dyn std::error::Error| format!("it could not be started: {error}");
        let folder = tempfile::tempdir().map_err(|error| failed(&error))?;
        let (repo, desk) = (folder.path().join("repo"), folder.path().join("desk"));
        let lay_out = || {
            [&repo, &desk]
                .into_iter()
                .try_for_each(std::fs::create_dir)
                .and_then(|()| std::fs::write(repo.join("README.md"), "A project.\n"))
        };
        lay_out().map_err(|error| failed(&error))?;
        ostler_git::create_repository(&repo, "Start").await.map_err(|error| failed(&error))?;
        // It starts in an empty folder, so files that the command names are found from here first.
        let locate =
            |word: &String| std::path::absolute(word).ok().filter(|file| file.is_file()).unwrap_or_else(|| word.into());
        let (program, arguments) = command.split_first().ok_or("no command was given")?;
        let mut process =
            tokio::process::Command::new(if program.contains('/') { locate(program) } else { program.into() });
        process.args(arguments.iter().map(locate)).current_dir(desk).envs(ostler_git::Identity::default().variables());
        let stderr = std::fs::File::create(folder.path().join("stderr")).map_err(|error| failed(&error))?;
        let spawned = process.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr).kill_on_drop(true).spawn();
        let mut child = spawned.map_err(|error| failed(&error))?;
        let stdout = Lines::new(child.stdout.take().ok_or("it has no output")?);
        Ok(Self { stdin: child.stdin.take(), child, stdout, monitor: Monitor::default(), patience, folder })
    }

    async fn send(&mut self, frame: Frame) {
        if let Some(stdin) = &mut self.stdin {
            // A harness that has gone shows in what it does not say.
            let _ = stdin.write_all(format!("{}\n", frame.to_line()).as_bytes()).await;
        }
    }

    /// `None` once its output has ended.
    async fn line(&mut self) -> Finding<Option<String>> {
        let line = tokio::time::timeout(self.patience, self.stdout.next()).await;
        Ok(line.map_err(|_| format!("it neither spoke nor exited for {:?}", self.patience))?.map(|line| line.text))
    }

    async fn hear(&mut self) -> Finding<Option<Inbound>> {
        while let Some(line) = self.line().await? {
            if let Some(message) = self.monitor.on_line(&line).map_err(|violation: Violation| violation.to_string())? {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }

    async fn play(&mut self, case: Case) -> Finding<Skip> {
        if case == Case::VersionRefused {
            self.send(Frame::request(
                1,
                method::INITIALIZE,
                Initialize { protocol_version: "99.0".into(), extensions: Vec::new() },
            ))
            .await;
            let reply = self.line().await?.and_then(|line| serde_json::from_str::<Frame>(&line).ok());
            let is_refusal =
                reply.and_then(|reply| reply.error).is_some_and(|error| error.code == RpcError::UNSUPPORTED_VERSION);
            return is_refusal.then_some(None).ok_or("it did not answer with error -32001".into());
        }
        let initialize = self.monitor.initialize(false);
        self.send(initialize).await;
        let Some(Inbound::Hello(hello)) = self.hear().await? else { return Err("it did not answer initialize".into()) };
        let (can, has_gate) = (&hello.capabilities, hello.capabilities.gates.contains(&Gate::Oracle));
        let tier = match case {
            Case::GateApproved | Case::GateRejected if !has_gate => return Ok(UNDECLARED),
            Case::Halt if !can.halt => return Ok(UNDECLARED),
            Case::Resume if !can.resume => return Ok(UNDECLARED),
            // At the gate a harness is sure to be listening.
            _ if has_gate && case != Case::HappyPath => Tier::Tests,
            _ => Tier::Auto,
        };
        self.supervise(case, tier, hello).await
    }

    async fn supervise(&mut self, case: Case, tier: Tier, hello: Hello) -> Finding<Skip> {
        let order =
            Order { id: "check".into(), base_branch: "main".into(), tier, review_rounds: 1, ..Order::default() };
        let mut run = Run::new(order, Caps { attempts: 100, ..Caps::default() });
        run.oracle_frozen = case == Case::Resume;
        let interrupt = [(Case::Halt, method::HALT), (Case::Abandon, method::ABANDON)]
            .into_iter()
            .find(|(named, _)| *named == case);
        let (mut inputs, mut may_reject) =
            (vec![Input::Admitted, Input::Launched, Input::Message(Inbound::Hello(hello))], case == Case::GateRejected);
        let mut outcome = None;
        while outcome.is_none() {
            if inputs.is_empty() {
                let message = self.hear().await?.ok_or("it exited without a result")?;
                let is_gate = matches!(message, Inbound::Request { request: Request::Gate(_), .. });
                if let Some((_, request)) = interrupt.filter(|_| is_gate || tier == Tier::Auto) {
                    return self.interrupt(request, is_gate).await;
                }
                if let Inbound::Result(result) = &message {
                    outcome = Some(result.outcome);
                }
                inputs.push(Input::Message(message));
                inputs.extend(is_gate.then(|| {
                    if std::mem::take(&mut may_reject) { Command::Reject { note: None } } else { Command::Approve }
                        .into()
                }));
            }
            for input in std::mem::take(&mut inputs) {
                for effect in run.handle(0, input).map(|step| step.effects).unwrap_or_default() {
                    match effect {
                        Effect::SendOrder => self.send_order(&run).await,
                        Effect::Reply(frame) => self.send(*frame).await,
                        _ => {}
                    }
                }
            }
            if run.is_stopping() {
                let _ = run.handle(0, Input::Exited);
                let gave_up = run.phase == Phase::Failed
                    && outcome == Some(UnitOutcome::Failed)
                    && run.reason != Some(Reason::ProtocolViolation);
                if !(gave_up && case == Case::GateRejected && !may_reject) {
                    return Err(run.detail.unwrap_or_default());
                }
            }
        }
        self.stdin = None;
        self.hear().await?.map_or(Ok(()), |_| Err("it spoke after its result".to_owned()))?;
        self.exit().await.map(|()| None)
    }

    async fn send_order(&mut self, run: &Run) {
        let url = self.folder.path().join("repo").display().to_string();
        let order = run.work_order("Add a line to README.md".into(), url, "true".into());
        let frame = self.monitor.request(method::START, order);
        self.send(frame).await;
    }

    /// Its input stays open, so that only the request can be what ends it.
    async fn interrupt(&mut self, request: &'static str, is_listening: bool) -> Finding<Skip> {
        let asked = std::time::Instant::now();
        let (frame, mut acknowledged) = (self.monitor.request(request, Empty {}), false);
        self.send(frame).await;
        while let Some(message) = self.hear().await? {
            match message {
                Inbound::InterruptAck => acknowledged = true,
                Inbound::InterruptRefused => return Err(format!("it refused {request}")),
                Inbound::Result(_) if !is_listening && !acknowledged && asked.elapsed() < self.patience => {
                    return Ok(Some("it finished before it could have been interrupted"));
                }
                Inbound::Result(_) => return Err(format!("it sent a result after {request}")),
                _ => {}
            }
        }
        acknowledged.then_some(()).ok_or(format!("it did not acknowledge {request}"))?;
        self.exit().await.map(|()| None)
    }

    async fn exit(&mut self) -> Finding {
        tokio::time::timeout(self.patience, self.child.wait()).await.map(drop).map_err(|_| "it did not exit".into())
    }
}
