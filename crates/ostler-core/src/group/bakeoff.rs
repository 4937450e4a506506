//! Candidates for one task, judged by one set of tests.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Member;
use super::{Action, Field, Progress, delivery, waits_for};
use crate::Millis;
use crate::lifecycle::Phase;
use crate::money::{MicroUsd, Spend};
use crate::run::{Decision, Reason, Run};

/// As many as may work at once by default.
pub const CANDIDATES_MAX: usize = 16;
/// Less than this buys no request worth restarting an agent for.
const RAISE_MIN: MicroUsd = MicroUsd(10_000);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Pick {
    FirstGreen,
    BestScore,
    Cheapest,
    Manual,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bakeoff {
    pub pick: Pick,
    pub score_command: Option<String>,
    /// No tests are written, so all start together.
    pub quick: bool,
    pub winner: Option<String>,
    /// The winner has been published, and asked to land, as far as those were wanted.
    pub is_delivered: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Score {
    Measured(f64),
    Failed(String),
}

impl<'a> Field<'a> {
    /// A candidate's cost and time over all its revisions, less those of writing the tests that all share.
    pub fn effort_behind(self, run: &Run) -> (Option<MicroUsd>, Millis) {
        let add = |(spent, taken): (Spend, Millis), run: &Run| {
            let (spend, millis) = run.oracle.as_ref().map(|oracle| oracle.effort).unwrap_or_default();
            (spent.plus(run.spend.minus(spend)), taken + run.elapsed_ms.saturating_sub(millis))
        };
        let own = self.runs.iter().filter(|other| other.proposal() == run.proposal());
        let (spend, millis) = own.fold(Default::default(), add);
        (spend.known_cost(), millis)
    }

    /// A revision leaves the earlier score behind.
    pub fn score_of(self, member: &'a Member) -> Option<&'a Score> {
        let (run, score) = member.score.as_ref()?;
        (*run == self.latest(&member.name)?.order.id).then_some(score)
    }
}

impl Run {
    /// It is neither in nor out of the contest until a person has seen to something that is not its work.
    fn is_undecided(&self) -> bool {
        use Reason::*;
        !self.is_settled()
            || self.phase.is_paused() && !self.oracle_frozen && !self.order.quick
            || matches!(self.decision(), Some(Decision::Tests | Decision::Start | Decision::Ship))
            || matches!(self.reason, Some(Halted | NeedsKey | DiskFull | DailyCap | ChecksUnrunnable))
    }
}

impl Bakeoff {
    /// The run that now stands for the winner.
    pub fn winning_run<'a>(&self, field: Field<'a>) -> Option<&'a Run> {
        field.runs.iter().rfind(|run| Some(run.proposal()) == self.winner.as_deref())
    }

    pub(super) fn next(&self, field: Field<'_>) -> Option<Action> {
        let id = |run: &Run| run.order.id.clone();
        if let Some(winner) = self.winning_run(field) {
            let can_retire = |run: &&Run| {
                run.proposal() != winner.proposal() && !run.phase.is_terminal() && run.phase != Phase::PrOpen
            };
            let retire = field.runs.iter().filter(can_retire).find(|run| !run.is_stopping());
            let deliver = (!self.is_delivered).then(|| Action::Deliver { run: id(winner) });
            return retire.map(|run| Action::Retire { run: id(run), reason: Reason::Outrun }).or(deliver);
        }
        let unscored = || {
            let (member, run) =
                verified(field).find(|(member, _)| field.score_of(&field.group.members[*member]).is_none())?;
            self.score_command.as_ref().map(|_| Action::Score { member, run: id(run) })
        };
        let crown = || self.best(field).map(|run| Action::Crown { run: run.proposal().into() });
        self.start(field).or_else(|| raise(field)).or_else(unscored).or_else(crown)
    }

    /// One candidate writes the tests, and the others start from them. If it cannot, the next one tries.
    fn start(&self, field: Field<'_>) -> Option<Action> {
        let members = &field.group.members;
        let member = members.iter().position(|member| field.latest(&member.name).is_none())?;
        let writer = field.runs.iter().find(|run| run.oracle_frozen).filter(|_| !self.quick);
        if writer.is_none() && !self.quick && field.runs.iter().any(|run| !run.phase.is_terminal()) {
            return None;
        }
        let tests = writer.and_then(|run| run.oracle.as_ref()).map_or(MicroUsd(0), |oracle| oracle.effort.0.cost);
        let share = MicroUsd(field.group.budget.minus(tests).0 / members.len() as u64);
        let cap = share.min(members[member].cap).min(spare(field));
        Some(Action::Start { member, cap, oracle: writer.map(|run| run.order.id.clone()) })
    }

    fn best<'a>(&self, field: Field<'a>) -> Option<&'a Run> {
        let price = |run: &Run| {
            let (cost, millis) = field.effort_behind(run);
            // An unknown cost is not a low one.
            (cost.is_none(), cost, millis)
        };
        let score = |(member, run): (usize, &'a Run)| match field.score_of(&field.group.members[member]) {
            Some(Score::Measured(score)) => Some((*score, run)),
            _ => None,
        };
        match self.pick {
            Pick::FirstGreen => verified(field).map(|(_, run)| run).min_by_key(|run| field.effort_behind(run).1),
            Pick::Manual => None,
            _ if field.runs.iter().any(Run::is_undecided) => None,
            Pick::Cheapest => verified(field).map(|(_, run)| run).min_by_key(|run| price(run)),
            Pick::BestScore => verified(field)
                .filter_map(score)
                .min_by(|one, other| other.0.total_cmp(&one.0).then(price(one.1).cmp(&price(other.1))))
                .map(|(_, run)| run),
        }
    }

    pub(super) fn outcome(&self, field: Field<'_>) -> (Progress, String) {
        let undecided = field.runs.iter().find(|run| run.is_undecided());
        match (self.winning_run(field), undecided, verified(field).next()) {
            (Some(winner), ..) => delivery(winner, format!("run {} won", winner.proposal())),
            (None, Some(run), _) => waits_for(run),
            (None, None, None) => (Progress::Failed, "no candidate is verified".into()),
            _ if self.pick == Pick::Manual => (Progress::AwaitingPick, "Which verified candidate wins?".into()),
            _ => (Progress::AwaitingPick, "No verified candidate has a score. Which one wins?".into()),
        }
    }
}

fn verified(field: Field<'_>) -> impl Iterator<Item = (usize, &Run)> {
    let latest = field.group.members.iter().map(move |member| field.latest(&member.name));
    latest.enumerate().filter_map(|(member, run)| Some((member, run.filter(|run| run.phase == Phase::Done)?)))
}

/// The winner may be sent back under what is left of its cap, so that much stays set aside.
fn spare(field: Field<'_>) -> MicroUsd {
    field.unreserved().minus(verified(field).map(|(_, run)| run.caps_left().usd).max().unwrap_or_default())
}

/// A candidate at the end of its share gets what the others have left.
fn raise(field: Field<'_>) -> Option<Action> {
    let members = &field.group.members;
    // Until the others have started, only the writer of the tests is raised, and by one share at a time.
    let have_all_started = members.iter().all(|member| field.latest(&member.name).is_some());
    let share = MicroUsd(field.group.budget.0 / members.len() as u64);
    let room = if have_all_started { spare(field) } else { spare(field).min(share) };
    members.iter().find_map(|member| {
        let run = field.latest(&member.name).filter(|run| run.reason == Some(Reason::UsdCap) && run.is_at_rest())?;
        let cap = run.caps.usd.max(run.spend.cost).plus(room).min(member.cap);
        let left = run.caps_left();
        let is_useful =
            cap >= run.caps.usd.max(run.spend.cost).plus(RAISE_MIN) && left.time_ms > 0 && left.tokens != Some(0);
        is_useful.then(|| Action::Raise { run: run.order.id.clone(), cap })
    })
}
