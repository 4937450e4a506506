//! The commands of the record.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use ostler_core::Millis;

#[derive(Subcommand)]
pub enum Reading {
    /// Check that nothing in a record was edited, and that nothing is missing
    Verify(Verify),
    /// Show what a commit was for, what made it, and what checked it
    Evidence {
        /// A commit, or a run's id
        #[arg(value_name = "REV", default_value = "HEAD")]
        revision: String,
        /// Print only the signed DSSE envelope
        #[arg(long)]
        envelope: bool,
        /// Print only the CycloneDX SBOM that was recorded when it landed
        #[arg(long, conflicts_with = "envelope")]
        sbom: bool,
    },
    /// Go from a line of code to its task, run, verdict and tool calls
    Why {
        #[arg(value_name = "FILE:LINE", value_parser = place)]
        place: (String, u32),
    },
    /// Print the operation log, newest first
    Ops(Ops),
}

#[derive(Args)]
pub struct Verify {
    /// A run, a session, a commit or an export [default: this repository's latest run]
    #[arg(value_name = "ID|REV|DIR")]
    pub target: Option<String>,
    /// Check the whole store
    #[arg(long, conflicts_with_all = ["target", "from", "to"])]
    pub all: bool,
    /// Trust only the public keys in this file. May be repeated
    #[arg(long, value_name = "PEM")]
    pub key: Vec<PathBuf>,
    /// The first event to check, counted from 1
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub from: Option<u64>,
    /// The last event to check. The check runs on to the next signed head
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub to: Option<u64>,
    /// Check only what came after this checkpoint [default: the latest]
    #[arg(long, value_name = "N", require_equals = true, conflicts_with_all = ["from", "to"])]
    pub since_checkpoint: Option<Option<u64>>,
}

#[derive(Args)]
pub struct Ops {
    /// person, agent, ostler or recorder
    #[arg(long)]
    pub actor: Option<String>,
    /// Such as created, command, verdict, attested or landed
    #[arg(long)]
    pub verb: Option<String>,
    /// A run's id
    #[arg(long, value_name = "ID")]
    pub run: Option<String>,
    /// A file or a folder, from the top of its repository
    #[arg(long)]
    pub path: Option<String>,
    /// A date, a time, or how long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub since: Option<Millis>,
    /// The same, for the end
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub until: Option<Millis>,
    /// The next page: only operations with a lower number
    #[arg(long, value_name = "SEQ")]
    pub before: Option<u64>,
    /// Print at most this many
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub limit: u32,
}

#[derive(Subcommand)]
pub enum Record {
    /// Record an agent's saved output, or its transcript
    Import {
        /// `-` is standard input
        file: PathBuf,
        #[command(flatten)]
        source: Source,
    },
    /// Run an agent, pass its output on, and record it
    Wrap {
        #[command(flatten)]
        source: Source,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<std::ffi::OsString>,
    },
    /// Follow a transcript as it grows, until Ctrl-C
    Tail {
        file: PathBuf,
        #[command(flatten)]
        source: Source,
        /// Stop when this process has ended
        #[arg(long)]
        pid: Option<u32>,
    },
    /// Send a session to the team server. A recorder does so by itself when it ends
    Push {
        /// [default: this repository's latest session]
        session: Option<String>,
    },
    /// Take whatever waits in the spool into the store
    Flush,
    /// List this repository's sessions, newest first
    List {
        /// List the sessions of every repository
        #[arg(long)]
        all: bool,
        /// List the sessions of one intent
        #[arg(long, value_name = "ID")]
        intent: Option<String>,
        /// List at most this many
        #[arg(long, default_value_t = 200, value_name = "N")]
        limit: u32,
    },
    /// Show a session, with its lineage and its commits
    Show {
        /// [default: this repository's latest session]
        session: Option<String>,
        /// Print its events instead
        #[arg(long)]
        events: bool,
        /// Print its signed checkpoints instead, as a JSON array
        #[arg(long, conflicts_with = "events")]
        checkpoints: bool,
    },
    /// Print a session, or all of a run's, as an OTLP trace in JSON
    Export {
        /// [default: this repository's latest session]
        id: Option<String>,
    },
}

#[derive(Args)]
pub struct Source {
    /// claude, codex, opencode or gemini; any name with --reader [default: told from the lines]
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    /// The model, for pricing an agent that does not name it
    #[arg(long)]
    pub model: Option<String>,
    /// A program, run by `sh -c`, that turns another agent's output into Ostler's events
    #[arg(long, value_name = "CMD")]
    pub reader: Option<String>,
    /// What the work is for [default: HEAD's Ostler-Intent trailer]
    #[arg(long, value_name = "ID")]
    pub intent: Option<String>,
    /// Take over from a session of any agent [default: this repository's latest]
    #[arg(long = "continue", value_name = "SESSION", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    pub continues: Option<String>,
}

#[derive(Subcommand)]
pub enum Key {
    /// Print the public key as PEM
    Export {
        /// Print the earlier keys too
        #[arg(long)]
        all: bool,
    },
    /// Sign with a new key from now on. What the old ones signed still verifies
    Rotate,
}

fn place(text: &str) -> Result<(String, u32), &'static str> {
    let place =
        text.rsplit_once(':').and_then(|(file, line)| Some((file.into(), line.parse().ok().filter(|line| *line > 0)?)));
    place.ok_or("expected a file and a line, such as src/main.rs:42")
}

fn time(text: &str) -> Result<Millis, &'static str> {
    let local = || {
        text.parse::<jiff::civil::DateTime>()
            .ok()?
            .to_zoned_datetime(jiff::tz::TimeZone::system())
            .ok()
            .map(|time| time.timestamp())
    };
    let ago =
        || jiff::Timestamp::now().checked_sub(humantime::parse_duration(text.trim_end_matches(" ago")).ok()?).ok();
    let instant = text
        .parse()
        .ok()
        .or_else(local)
        .or_else(ago)
        .ok_or("expected a time such as 2027-01-02, 2027-01-02T14:30 or 2h")?;
    Ok(instant.as_millisecond().max(0) as Millis)
}
