//! The commands that put several agents on one job: governed runs, bake-offs and swarms.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use ostler_core::governed::Stage;
use ostler_core::group::Pick;
use ostler_core::money::MicroUsd;

use super::{Agent, Answer, Manner, Target, Task};

#[derive(Subcommand)]
pub enum Many {
    /// Give one task to several agents, and keep the best verified result
    #[command(mut_arg("max_usd", |cap| cap.help("Dollars, for all candidates together [default: 5]")))]
    Bakeoff(Box<Bakeoff>),
    /// Make a verified candidate the winner of its bake-off
    Pick {
        /// The candidate's run
        run: String,
        /// Replace a winner that has not landed
        #[arg(long)]
        instead: bool,
    },
    /// Do a list of tasks with dependencies, or have an agent split a document into one
    #[command(mut_arg("max_usd", |cap| cap.help("Dollars, for all lanes together [default: 25]")))]
    Swarm(Box<Swarm>),
    /// Print a governed run's plan with its review, or a swarm's lanes, as a file that can be given again
    Plan(Target),
    /// Run one stage of a paused governed run
    Step {
        #[command(flatten)]
        answer: Answer,
        /// Refuse unless this is the next: plan, plan-review, author, seal, validate or review
        #[arg(value_parser = stage)]
        stage: Option<Stage>,
    },
    /// Let a governed run's reviewers share a provider with the work that they judge
    Waive {
        #[command(flatten)]
        answer: Answer,
        /// Why. It goes on the record
        #[arg(short = 'm', long, value_name = "TEXT")]
        reason: String,
    },
    /// Write a governed run's accepted files and their signed receipt to a new folder, once
    Export {
        run: String,
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// List what a run has on record, or print a page of it
    Inspect {
        #[command(flatten)]
        target: Target,
        /// An artifact's id, from the list
        artifact: Option<String>,
        /// Where the page starts
        #[arg(long, default_value_t = 0, value_name = "N", requires = "artifact")]
        offset: usize,
    },
    /// Put a signed label on a run
    Label { run: String, name: String, value: Option<String> },
    /// Put a signed number on a run: your own, or the last line of a command that runs on its work
    Eval {
        run: String,
        name: String,
        #[arg(required_unless_present = "command", allow_negative_numbers = true)]
        value: Option<f64>,
        /// Run this in a sandbox
        #[arg(long, value_name = "CMD", conflicts_with = "value")]
        command: Option<String>,
    },
}

#[derive(Args)]
pub struct Bakeoff {
    #[command(flatten)]
    pub task: Task,
    /// A candidate, as NAME or NAME:MODEL. May be repeated
    #[arg(long, value_name = "NAME")]
    pub agent: Vec<String>,
    /// Any program as a candidate. May be repeated
    #[arg(long, value_name = "SCRIPT")]
    pub agent_cmd: Vec<String>,
    /// The model of candidates that name none
    #[arg(long)]
    pub model: Option<String>,
    /// How many candidates each agent gives
    #[arg(short = 'n', long, default_value_t = 1, value_name = "N")]
    pub copies: usize,
    /// first-green, best-score, cheapest or manual [default: best-score with --score, else cheapest]
    #[arg(long, value_name = "RULE", value_parser = pick)]
    pub pick: Option<Pick>,
    /// Run on each verified candidate. Its last line is a number, and higher is better
    #[arg(long, value_name = "CMD")]
    pub score: Option<String>,
    #[command(flatten)]
    pub manner: Manner,
}

#[derive(Args)]
pub struct Swarm {
    /// A .toml file of lanes. Any other file is a document to split
    pub file: PathBuf,
    /// The cap of a lane that names none [default: 5]
    #[arg(long, value_name = "N")]
    pub lane_usd: Option<MicroUsd>,
    #[command(flatten)]
    pub manner: Manner,
    #[command(flatten)]
    pub agent: Agent,
}

#[derive(Args)]
#[command(next_help_heading = "Governed runs")]
pub struct Governing {
    /// Your own plan, in place of an agent's. It implies --tier governed
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Who reviews the plan and the work, as NAME or NAME:MODEL [default: an agent of another provider]
    #[arg(long, value_name = "NAME")]
    pub reviewer: Option<String>,
    /// Who tries the criteria [default: as the reviewer]
    #[arg(long, value_name = "NAME")]
    pub validator: Option<String>,
    /// Let reviewers share a provider with the work. The reason goes on the record
    #[arg(long, value_name = "REASON")]
    pub same_provider: Option<String>,
    /// Pause before each stage, for `ostler step`
    #[arg(long)]
    pub step: bool,
}

fn pick(name: &str) -> Result<Pick, &'static str> {
    serde_json::from_value(name.into()).map_err(|_| "the rules are first-green, best-score, cheapest and manual")
}

fn stage(name: &str) -> Result<Stage, &'static str> {
    serde_json::from_value(name.into())
        .map_err(|_| "the stages are plan, plan-review, author, seal, validate and review")
}
