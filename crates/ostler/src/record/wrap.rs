//! Runs an agent as if Ostler were not there, and records a copy of its output.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use futures_util::FutureExt;
use ostler_engine::record::Pace;
use ostler_engine::{Problem, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, getpgrp, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::timeout;

use super::capture::{Signals, failure_of, through};
use super::{Desk, flush};
use crate::cli::Source;
use crate::output::progress;

/// How long `wrap` outlasts its agent: for a child that holds the output open, and then for the daemon.
const LINGER: Duration = Duration::from_secs(2);
/// How long an outside reader may take over its last lines.
const READER_WAIT: Duration = Duration::from_secs(30);
/// How far a recorder may fall behind its agent.
const BACKLOG_BYTES_MAX: usize = 64 << 20;

impl Desk<'_> {
    /// Gives the agent's exit status. Whatever goes wrong with the recording, the agent runs.
    pub(super) async fn wrap(&mut self, mut source: Source, command: &[OsString]) -> Result<i32> {
        let program = Path::new(&command[0]);
        source.agent = source.agent.or(program.file_name().map(|name| name.to_string_lossy().into()));
        let recorder = self.recorder(&source, Pace::Wrap).await;
        // `tee` carries the output, so that the agent goes on undisturbed if this process dies.
        let mut tee = Command::new("tee")
            .args(["-i", "-p", "/dev/stderr"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (stdout, copy) =
            tee.stdin.take().zip(tee.stderr.take()).ok_or_else(|| Problem::internal("tee has no pipes"))?;
        let signals = Signals::listen()?;
        let agent = Command::new(program).args(&command[1..]).stdout(TryInto::<Stdio>::try_into(stdout)?).spawn();
        let agent =
            agent.map_err(|error| Problem::usage(format!("{} cannot be started: {error}", program.display())))?;

        // Once the output's reader has gone, the agent must find that out as it would have.
        tokio::spawn(async move {
            while !output_state().contains(PollFlags::ERR) {
                tokio::time::sleep(LINGER / 40).await;
            }
            tee.kill().await
        });
        let (backlog, into) = tokio::io::duplex(BACKLOG_BYTES_MAX);
        let ended =
            tokio::spawn(relay(copy, into, wait_for(agent, signals))).map(|ended| ended.unwrap_or((1, 0))).shared();
        let recorded = async {
            let (mut recorder, (lines, reader)) = (recorder?, through(&source, Box::new(backlog))?);
            let read = async {
                recorder.record(lines).await?;
                Result::Ok(failure_of(reader).await)
            };
            let failure = tokio::select! {
                read = read => read?,
                () = ended.clone().then(|_| tokio::time::sleep(READER_WAIT)) => Some("the reader did not finish".into()),
            };
            let (status, lost) = ended.clone().await;
            if let Some(why) = failure.or((lost > 0).then(|| "the recorder fell behind".into())) {
                progress(&format!("ostler: {why}"));
                recorder.lose(lost.max(1), &why);
            }
            recorder.finish(Some(status)).await
        };
        let recorded = recorded.await;
        let (status, _) = ended.await;
        progress(&match recorded {
            Ok(id) if matches!(timeout(LINGER, flush(self.client)).await, Ok(Ok(_))) => {
                crate::team::forward(self.places, &id).await;
                format!("ostler: recorded as {id}")
            }
            Ok(id) => format!("ostler: recorded as {id}, which waits in the spool"),
            Err(problem) => {
                format!("ostler: the session was not recorded: {}", ostler_core::text::plain(&problem.in_full()))
            }
        });
        Ok(status)
    }
}

/// Takes the copy as fast as it comes. Gives the agent's exit status, and how many lines found no room.
async fn relay(mut copy: ChildStderr, mut backlog: DuplexStream, exit: impl Future<Output = i32>) -> (i32, u64) {
    let (exit, mut lost) = (exit.shared(), 0);
    let copying = async {
        let mut piece = vec![0; 64 << 10];
        while let Ok(read @ 1..) = copy.read(&mut piece).await {
            if !matches!(tokio::task::unconstrained(backlog.write_all(&piece[..read])).now_or_never(), Some(Ok(()))) {
                lost += piece[..read].iter().filter(|byte| **byte == b'\n').count().max(1) as u64;
            }
        }
    };
    let lingering = async {
        exit.clone().await;
        // While the output's own reader is slow, the agent's last lines are still on their way.
        let mut calm = 0;
        while calm < 10 {
            tokio::time::sleep(LINGER / 10).await;
            calm = if output_state().is_empty() { 0 } else { calm + 1 };
        }
    };
    tokio::select! {
        () = copying => {}
        () = lingering => {}
    }
    drop(backlog);
    (exit.await, lost)
}

/// Empty while a write would block.
fn output_state() -> PollFlags {
    let stdout = std::io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::OUT)];
    poll(&mut watched, Some(&Timespec::default())).map_or(PollFlags::OUT, |_| watched[0].revents())
}

/// Passes signals on to the agent, and gives its status as a shell would.
async fn wait_for(mut agent: Child, mut signals: Signals) -> i32 {
    let pid = agent.id().and_then(|id| Pid::from_raw(id as i32));
    let is_in_foreground =
        || std::fs::File::open("/dev/tty").is_ok_and(|tty| rustix::termios::tcgetpgrp(tty) == Ok(getpgrp()));
    loop {
        let signal = tokio::select! {
            status = agent.wait() => {
                return status.ok().and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal))).unwrap_or(1);
            }
            signal = signals.next() => signal,
        };
        // The terminal has sent its own keys' signals to the agent already.
        if ![Signal::INT, Signal::QUIT].contains(&signal) || !is_in_foreground() {
            pid.map(|pid| kill_process(pid, signal));
        }
    }
}
