//! Several runs under one budget: a bake-off or a swarm.
//!
//! A group has no phases. Where it stands, and what is due next, both follow from its runs.

mod bakeoff;
mod swarm;

pub use bakeoff::{Bakeoff, CANDIDATES_MAX, Pick, Score};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use swarm::{GATHERING, LANES_MAX, Lane, Lanes, SPLITTING, Swarm};

use crate::Millis;
use crate::lifecycle::Phase;
use crate::money::{MicroUsd, Spend};
use crate::run::{Reason, Run};

/// The start of a bake-off's id, and of a swarm's. No run's id has a dash.
pub const PREFIXES: [&str; 2] = ["bake-", "swarm-"];

pub fn is_group_id(id: &str) -> bool {
    PREFIXES.iter().any(|prefix| id.starts_with(prefix))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Membership {
    pub group: String,
    pub member: String,
    /// Of a swarm's offer to its base: the lanes' runs whose work is in it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub id: String,
    pub created_at: Millis,
    pub title: String,
    pub repo: String,
    pub base_branch: String,
    pub budget: MicroUsd,
    pub land: bool,
    pub pr: bool,
    pub kind: Kind,
    pub members: Vec<Member>,
    pub stop: Option<Stop>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Bakeoff(Bakeoff),
    Swarm(Swarm),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Halted,
    Abandoned,
    /// Something that was due could not be done.
    Stuck(String),
}

/// A candidate or a lane.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub title: String,
    /// Until its first run has it.
    pub task: Option<String>,
    /// Which of the group's stored launches it uses.
    pub template: usize,
    pub cap: MicroUsd,
    pub after: Vec<String>,
    pub scope: Vec<String>,
    /// How often a person has had it start afresh.
    pub retries: usize,
    /// A person has let its dependants go on without it.
    pub is_skipped: bool,
    /// With the run that it is of.
    pub score: Option<(String, Score)>,
}

/// What is due. Each leaves a mark in the group or its runs, and so is not due twice.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// `oracle` is the run whose frozen tests it takes.
    Start {
        member: usize,
        cap: MicroUsd,
        oracle: Option<String>,
    },
    Raise {
        run: String,
        cap: MicroUsd,
    },
    Score {
        member: usize,
        run: String,
    },
    Crown {
        run: String,
    },
    Retire {
        run: String,
        reason: Reason,
    },
    Deliver {
        run: String,
    },
    /// Offer what the lanes have landed to the base branch.
    Gather,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Working,
    /// The list of lanes waits for a person.
    AwaitingApproval,
    /// A person is to choose the winner.
    AwaitingPick,
    /// The group, or one of its runs, waits for a person.
    Paused,
    Done,
    Failed,
    Abandoned,
}

/// A group with its runs, oldest first.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub group: &'a Group,
    pub runs: &'a [Run],
}

impl<'a> Field<'a> {
    pub fn runs_of(self, member: &str) -> impl DoubleEndedIterator<Item = &'a Run> {
        self.runs.iter().filter(move |run| run.order.group.as_ref().is_some_and(|place| place.member == member))
    }

    pub fn latest(self, member: &str) -> Option<&'a Run> {
        self.runs_of(member).next_back()
    }

    pub fn spend(self) -> Spend {
        self.runs.iter().fold(Spend::default(), |sum, run| sum.plus(run.spend))
    }

    pub fn next(self) -> Option<Action> {
        match &self.group.kind {
            _ if self.group.stop.is_some() => self.straggler(),
            Kind::Bakeoff(bakeoff) => bakeoff.next(self),
            Kind::Swarm(swarm) => swarm.next(self),
        }
    }

    /// A run that is still going in a group that was stopped, as after a crash or when a lane is sent back.
    fn straggler(self) -> Option<Action> {
        let reason = match self.group.stop.as_ref()? {
            Stop::Halted => Reason::Halted,
            Stop::Abandoned => Reason::Abandoned,
            Stop::Stuck(_) => return None,
        };
        let is_going = |run: &&Run| {
            let can_stop = !run.phase.is_terminal() && run.phase != Phase::PrOpen && !run.is_stopping();
            can_stop && !run.is_member(GATHERING) && (reason == Reason::Abandoned || !run.is_settled())
        };
        self.runs.iter().find(is_going).map(|run| Action::Retire { run: run.order.id.clone(), reason })
    }

    /// Where it stands, and why.
    pub fn progress(self) -> (Progress, String) {
        if self.runs.iter().any(|run| !run.is_settled()) || self.next().is_some() {
            return (Progress::Working, String::new());
        }
        match (&self.group.stop, &self.group.kind) {
            (Some(Stop::Abandoned), _) => (Progress::Abandoned, "abandoned by a person".into()),
            (Some(Stop::Halted), _) => (Progress::Paused, "halted by a person".into()),
            (Some(Stop::Stuck(why)), _) => (Progress::Paused, why.clone()),
            (None, Kind::Bakeoff(bakeoff)) => bakeoff.outcome(self),
            (None, Kind::Swarm(swarm)) => swarm.outcome(self),
        }
    }

    /// What is spent, and what runs that have not ended may still spend.
    pub fn reserved(self) -> MicroUsd {
        let claim = |run: &Run| {
            let used = run.spend.plus(run.reserved).cost;
            if run.phase.is_terminal() { used } else { run.caps.usd.max(used) }
        };
        self.runs.iter().fold(MicroUsd(0), |sum, run| sum.plus(claim(run)))
    }

    pub fn unreserved(self) -> MicroUsd {
        self.group.budget.minus(self.reserved())
    }
}

/// How the delivery of a group's result stands, once that run has settled.
fn delivery(run: &Run, verified: String) -> (Progress, String) {
    let id = &run.order.id;
    match (&run.landing, run.phase) {
        (crate::run::Landing::Refused(unmet), _) => {
            let problems: Vec<_> = unmet.iter().map(|unmet| &*unmet.problem).collect();
            (Progress::Failed, format!("run {id} has not landed: {}", problems.join("; ")))
        }
        (_, Phase::Done) if run.landed().is_some() => (Progress::Done, format!("{verified}, and has landed")),
        (_, Phase::Done) => (Progress::Done, verified),
        (_, phase) if phase.is_terminal() => (Progress::Failed, format!("run {id} ended with nothing to land")),
        _ => waits_for(run),
    }
}

fn waits_for(run: &Run) -> (Progress, String) {
    let why = run.reason.map_or("tests to approve".into(), |reason: Reason| crate::name_of(reason).replace('_', " "));
    (Progress::Paused, format!("run {} waits for you ({why})", run.order.id))
}

#[cfg(test)]
mod tests;
