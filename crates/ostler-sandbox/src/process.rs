//! A running job. Its whole process tree ends with it.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};

use crate::Result;

/// Above the longest line that a real agent was seen to print, which is 5.5 MB.
const LINE_BYTES_MAX: usize = 8 << 20;

const END_WAIT: Duration = Duration::from_secs(5);

/// How a job ended, as a shell reports it: 128 plus the number, for a signal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Exit(pub i32);

impl Exit {
    pub fn success(self) -> bool {
        self.0 == 0
    }

    /// Something else ended it, such as the kernel when memory ran out.
    pub fn was_killed(self) -> bool {
        [Signal::KILL, Signal::TERM].iter().any(|signal| self.0 == 128 + signal.as_raw())
    }
}

pub struct Process {
    child: Child,
    switch: Switch,
}

/// How the init process is ended.
pub(crate) enum Switch {
    /// It is the process that was started.
    Itself,
    /// It is that one's child.
    Child,
    /// It ends when this is closed.
    Lifeline(Option<std::fs::File>),
}

impl Process {
    pub(crate) fn spawn(command: &mut Command, switch: Switch) -> Result<Self> {
        Ok(Self { child: command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?, switch })
    }

    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is taken once")
    }

    /// Writes `input` in the background, and then closes standard input.
    pub fn feed(&mut self, input: String) {
        let mut stdin = self.stdin();
        // A program need not read its input.
        tokio::spawn(async move { stdin.write_all(input.as_bytes()).await.ok() });
    }

    pub fn output(&mut self) -> (Lines<ChildStdout>, Lines<ChildStderr>) {
        let streams = self.child.stdout.take().zip(self.child.stderr.take()).expect("output is taken once");
        (Lines::new(streams.0), Lines::new(streams.1))
    }

    /// Returns once nothing of the job is left.
    pub async fn wait(&mut self) -> Result<Exit> {
        // An engine's client does not end while it has output that no one reads.
        if let Switch::Lifeline(None) = self.switch
            && tokio::time::timeout(END_WAIT, self.child.wait()).await.is_err()
        {
            self.child.start_kill()?;
        }
        let status = self.child.wait().await?;
        Ok(Exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)))
    }

    /// Ends the init process, so that [`Self::wait`] returns only when the rest has gone.
    pub fn kill(&mut self) {
        let Some(outer) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) else { return };
        match &mut self.switch {
            Switch::Itself => drop(kill_process(outer, Signal::TERM)),
            Switch::Child => drop(kill_process(crate::init::children_of(outer).pop().unwrap_or(outer), Signal::KILL)),
            Switch::Lifeline(writer) => *writer = None,
        }
    }
}

impl Drop for Process {
    /// Blocks for the few milliseconds that the end takes, because the checkout may be handed on right after.
    fn drop(&mut self) {
        self.kill();
        let deadline = Instant::now() + END_WAIT;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        if let Switch::Lifeline(_) = self.switch {
            let _ = self.child.start_kill();
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Line {
    pub text: String,
    /// How many bytes past the limit were dropped.
    pub cut: u64,
}

/// Lines of any length and any bytes, in bounded memory.
pub struct Lines<R> {
    reader: BufReader<R>,
    partial: Vec<u8>,
    cut: u64,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader: BufReader::with_capacity(32 << 10, reader), partial: Vec::new(), cut: 0 }
    }

    /// Safe to cancel. `None` at the end of the stream.
    pub async fn next(&mut self) -> Option<Line> {
        loop {
            let available = self.reader.fill_buf().await.unwrap_or_default();
            if available.is_empty() {
                return (!self.partial.is_empty()).then(|| self.finish());
            }
            let end = memchr::memchr(b'\n', available);
            let piece = &available[..end.unwrap_or(available.len())];
            let kept = piece.len().min(LINE_BYTES_MAX - self.partial.len());
            self.partial.extend_from_slice(&piece[..kept]);
            self.cut += (piece.len() - kept) as u64;
            let used = piece.len() + usize::from(end.is_some());
            self.reader.consume(used);
            if end.is_some() {
                return Some(self.finish());
            }
        }
    }

    fn finish(&mut self) -> Line {
        let mut bytes = std::mem::take(&mut self.partial);
        bytes.pop_if(|last| *last == b'\r');
        let text =
            String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
        Line { text, cut: std::mem::take(&mut self.cut) }
    }
}
