//! What goes to standard output and standard error, and the exit status.

use std::io::Write;

use console::style;
use ostler_core::lifecycle::Phase;
use ostler_core::text;
use ostler_core::verdict::Outcome;
use ostler_engine::{Problem, ProblemKind, RunView};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Paused = 3,
    NoChange = 4,
}

impl From<&RunView> for Exit {
    fn from(run: &RunView) -> Self {
        match run.phase {
            Phase::Failed => Self::Failed,
            Phase::NoChange => Self::NoChange,
            Phase::Done if run.unmet.is_empty() => Self::Done,
            Phase::Done => Self::Failed,
            _ if run.settled => Self::Paused,
            _ => Self::Done,
        }
    }
}

impl From<Outcome> for Exit {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Verified => Self::Done,
            Outcome::NoChange => Self::NoChange,
            _ => Self::Failed,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as JSON, or as `text` renders it.
    pub fn print<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) {
        let rendered = if self.json { serde_json::to_string_pretty(value).unwrap_or_default() } else { text(value) };
        if !rendered.is_empty() {
            write_out(format!("{}\n", rendered.trim_end()).as_bytes());
        }
    }

    pub fn problem(self, problem: &Problem) -> Exit {
        let hint =
            problem.hint.as_ref().map(|hint| format!("\n{} {}", style("hint:").for_stderr().cyan(), text::plain(hint)));
        progress(&format!(
            "{} {}{}",
            style("error:").for_stderr().red().bold(),
            text::plain(&problem.message),
            hint.unwrap_or_default()
        ));
        self.print(&serde_json::json!({"error": problem}), |_| String::new());
        if problem.kind == ProblemKind::Usage { Exit::Usage } else { Exit::Failed }
    }
}

/// A reader that has gone, as `head` does, ends the program quietly.
pub fn write_out(bytes: &[u8]) {
    match std::io::stdout().write_all(bytes).and_then(|()| std::io::stdout().flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(141),
        Err(error) => {
            progress(&format!("error: the output could not be written: {error}"));
            std::process::exit(Exit::Failed as i32);
        }
    }
}

/// Standard output, for many small pieces.
#[derive(Default)]
pub struct Buffered(String);

impl Buffered {
    pub fn write(&mut self, text: &str) {
        self.0 += text;
        if self.0.len() > 64 << 10 {
            write_out(std::mem::take(&mut self.0).as_bytes());
        }
    }
}

impl Drop for Buffered {
    fn drop(&mut self) {
        write_out(self.0.as_bytes());
    }
}

pub fn progress(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
