//! Reads the lines of an agent that Ostler did not start, having worked out whose they are.

use ostler_agents::{AGENTS, Agent, Amount, Form, Meter, Transcript, read_neutral};
use ostler_sandbox::Line;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use crate::{Problem, Result};

/// How far a source was read. It tells the same source, or a longer one, from another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    /// Only whole JSON lines count, so that one that is still being written does not.
    pub lines: u64,
    fingerprint: u64,
}

/// What a recorder notes with each batch, for the next one that reads the same conversation.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub position: Position,
    pub used_earlier: Amount,
    pub used: Amount,
}

#[derive(Clone, Copy)]
pub(super) enum Format {
    Unknown,
    Agent(&'static dyn Agent, Form),
    Neutral,
}

pub(super) struct Reading {
    pub transcript: Transcript,
    pub format: Format,
    /// All lines so far, of whatever kind.
    pub line_number: u64,
    pub whole_lines: u64,
    fingerprint: Xxh3Default,
    first_line: Option<u64>,
    has_nul: bool,
}

impl Reading {
    pub fn new(format: Format, meter: Meter) -> Self {
        let mut transcript = Transcript::default();
        transcript.meter = Some(meter);
        Self {
            transcript,
            format,
            line_number: 0,
            whole_lines: 0,
            fingerprint: Xxh3Default::new(),
            first_line: None,
            has_nul: false,
        }
    }

    /// Moves the position past a line, without reading it.
    pub fn pass<'l>(&mut self, line: &'l Line) -> &'l str {
        let text = line.text.trim_start_matches('\u{feff}').trim_end();
        self.line_number += 1;
        if text.starts_with('{') && text.ends_with('}') {
            self.whole_lines += 1;
            self.fingerprint.update(text.as_bytes());
            self.first_line.get_or_insert_with(|| self.fingerprint.digest());
        }
        text
    }

    /// `now` is the time at which a live line arrived.
    pub fn read(&mut self, line: &Line, now: Option<u64>) {
        let text = self.pass(line);
        self.transcript.now = now.unwrap_or(self.transcript.now);
        if line.cut > 0 {
            return self.transcript.cut(line.cut + line.text.len() as u64);
        }
        let format = &mut self.format;
        self.has_nul |= matches!(format, Format::Unknown) && text.contains('\0');
        self.transcript.read(text, |value, transcript| {
            if let Format::Unknown = format {
                let recognised =
                    AGENTS.into_iter().find_map(|agent| Some(Format::Agent(agent, agent.recognises(value)?)));
                *format = recognised.unwrap_or(Format::Unknown);
            }
            match format {
                Format::Agent(agent, Form::Stream) => agent.read(value, transcript),
                Format::Agent(agent, Form::Stored) => agent.read_stored(value, transcript),
                Format::Neutral => read_neutral(value, transcript),
                Format::Unknown => false,
            }
        });
    }

    pub fn position(&self) -> Position {
        Position { lines: self.whole_lines, fingerprint: self.fingerprint.digest() }
    }

    pub fn progress(&self) -> Progress {
        let meter = self.transcript.meter.as_ref();
        let (used_earlier, used) = meter.map(|meter| (meter.earlier, meter.in_conversation())).unwrap_or_default();
        Progress { position: self.position(), used_earlier, used }
    }

    pub fn agent(&self) -> Option<&'static str> {
        if let Format::Agent(agent, _) = self.format { Some(agent.name()) } else { None }
    }

    /// A stream and a stored transcript tell one conversation twice, and are kept apart.
    pub fn conversation(&self, named: Option<&str>) -> Option<String> {
        let form = if matches!(self.format, Format::Agent(_, Form::Stored)) { " transcript" } else { "" };
        let id = self.transcript.session_id.clone().filter(|id| id.len() <= 200);
        // A reader need not name one, and its first line then stands in.
        let id =
            id.or(self.first_line.filter(|_| matches!(self.format, Format::Neutral)).map(|line| format!("{line:x}")))?;
        Some(format!("{}{form} {id}", self.agent().or(named).unwrap_or("reader")))
    }

    /// Refuses what is not in the format of the agent that was named, or of any.
    pub fn check_format(&self, named: Option<&str>) -> Result<()> {
        match (self.format, named) {
            (Format::Agent(found, _), Some(named)) if found.name() != named => {
                let found = found.name();
                Err(Problem::usage(format!("this is {found}'s format, not {named}'s"))
                    .hint(format!("Use `--agent {found}`.")))
            }
            (Format::Unknown, _) if self.line_number == 0 => {
                Err(Problem::usage("there is nothing to record: it is empty"))
            }
            (Format::Unknown, _) if self.has_nul => {
                Err(Problem::usage("this is not UTF-8 text").hint("Save it as UTF-8."))
            }
            (Format::Unknown, _) => {
                let problem =
                    format!("this is not in the format of {}", named.unwrap_or("any agent that Ostler knows"));
                Err(Problem::usage(problem)
                    .hint("It must be the agent's JSON lines. For another agent, give `--reader`."))
            }
            _ => Ok(()),
        }
    }
}
