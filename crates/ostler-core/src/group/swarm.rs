//! Tasks with dependencies. Each lands on the swarm's own branch, which is then offered as one change.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Action, Field, Member, Progress, delivery, waits_for};
use crate::governed::repeated;
use crate::lifecycle::Phase;
use crate::money::MicroUsd;
use crate::run::{Landing, Run};
use crate::text::{count, is_name, some_of};

/// More than a person can approve, or a graph can show.
pub const LANES_MAX: usize = 200;
/// The member that splits a document. No lane can have such a name.
pub const SPLITTING: &str = "(split)";
/// The run that offers the swarm's branch to the base.
pub const GATHERING: &str = "(gather)";

/// A swarm file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lanes {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    #[serde(default, rename = "lane")]
    pub lanes: Vec<Lane>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Lane {
    pub id: String,
    pub task: String,
    /// The ids of the lanes whose results it needs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scope: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_usd: Option<f64>,
}

impl Lanes {
    /// The lanes, each after those that it needs and otherwise as written; or what is wrong with them.
    pub fn in_order(&self) -> Result<Vec<Lane>, String> {
        if !(1..=LANES_MAX).contains(&self.lanes.len()) {
            return Err(format!("it has {}, and may have from 1 to {LANES_MAX}", count(self.lanes.len(), "[[lane]]")));
        }
        repeated(self.lanes.iter().map(|lane| &lane.id))
            .map_or(Ok(()), |id| Err(format!("two lanes are called `{id}`")))?;
        for Lane { id, task, after, max_usd, .. } in &self.lanes {
            let unknown = after.iter().find(|needed| self.lanes.iter().all(|lane| lane.id != **needed));
            let fault = match unknown {
                _ if !is_name(id) => "has an id that is not one word of letters, digits, - and _".into(),
                _ if task.trim().is_empty() => "has an empty task".into(),
                _ if max_usd.is_some_and(|usd| MicroUsd::from_usd(usd).is_none_or(|cap| cap.0 == 0)) => {
                    "has a `max_usd` that is not an amount above zero".into()
                }
                Some(unknown) => format!("comes after `{unknown}`, and there is no such lane"),
                None => continue,
            };
            return Err(format!("lane `{id}` {fault}"));
        }
        let (mut ordered, mut waiting) = (Vec::<Lane>::new(), self.lanes.clone());
        let mut placed = std::collections::BTreeSet::new();
        while let Some(next) = waiting.iter().position(|lane| lane.after.iter().all(|needed| placed.contains(needed))) {
            placed.insert(waiting[next].id.clone());
            ordered.push(waiting.remove(next));
        }
        match &Vec::from_iter(waiting.iter().map(|lane| &lane.id))[..] {
            [] => Ok(ordered),
            stuck => Err(format!(
                "these lanes wait for each other in a circle, or for one that does: {}",
                some_of(stuck, 10)
            )),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Swarm {
    /// False for lanes that an agent wrote, until a person says yes.
    pub is_approved: bool,
}

impl Swarm {
    pub fn branch(id: &str) -> String {
        format!("ostler/{id}")
    }

    pub(super) fn next(&self, field: Field<'_>) -> Option<Action> {
        // A lane that waits to land may be sent back under what is left of its cap.
        let may_go_back = field.group.members.iter().filter_map(|member| field.latest(&member.name));
        let may_go_back = may_go_back.filter(|run| run.phase == Phase::Done && run.landed().is_none());
        let spare = may_go_back.fold(field.unreserved(), |left, run| left.minus(run.caps_left().usd));
        let can_start = |member: &Member| {
            (self.is_approved || member.name == SPLITTING)
                && field.is_due(member)
                && member.cap <= spare
                && field.needs(member).next().is_none()
        };
        let start = field.group.members.iter().position(can_start);
        let start = start.map(|member| Action::Start { member, cap: field.group.members[member].cap, oracle: None });
        let is_complete = || {
            field.lanes().all(|lane| field.is_in(lane))
                && field.lanes().any(|lane| !lane.is_skipped)
                && self.is_approved
        };
        let is_wanted = (field.group.land || field.group.pr) && field.gathering().is_none();
        start.or_else(|| (is_wanted && is_complete()).then_some(Action::Gather))
    }

    pub(super) fn outcome(&self, field: Field<'_>) -> (Progress, String) {
        let (lanes, branch) = (field.lanes().count(), Self::branch(&field.group.id));
        let is_out = |lane: &&Member| !field.is_in(lane);
        let waiting = field.group.members.iter().filter(is_out).filter_map(|member| field.latest(&member.name));
        let (mut waiting, mut by_fate) =
            (waiting.filter(|run| !run.phase.is_terminal()), Vec::<(&str, Vec<&str>)>::new());
        for lane in field.lanes().filter(is_out) {
            let fate = field.fate(lane);
            match by_fate.iter_mut().find(|(known, _)| *known == fate) {
                Some((_, names)) => names.push(&lane.name),
                None => by_fate.push((fate, vec![&lane.name])),
            }
        }
        let missing = by_fate.iter().map(|(fate, names)| format!("{}: {}", fate.replace('_', " "), some_of(names, 20)));
        let (missing, gathered) = (Vec::from_iter(missing).join("; "), field.gathering());
        let verified = format!(
            "the work of {} is on {branch}",
            count(field.lanes().filter(|lane| !lane.is_skipped).count(), "lane")
        );
        match (waiting.next(), gathered) {
            _ if lanes > 0 && !self.is_approved => {
                (Progress::AwaitingApproval, format!("Start these {}?", count(lanes, "lane")))
            }
            (Some(run), _) if lanes == 0 => waits_for(run),
            (Some(run), _) => (Progress::Paused, format!("{}; {missing}", waits_for(run).1)),
            _ if lanes == 0 => (Progress::Failed, "the document was not split".into()),
            _ if !missing.is_empty() => (Progress::Failed, missing),
            (None, Some(run)) => delivery(run, verified),
            (None, None) => (Progress::Done, verified),
        }
    }
}

impl<'a> Field<'a> {
    pub fn lanes(self) -> impl Iterator<Item = &'a Member> {
        self.group.members.iter().filter(|member| member.name != SPLITTING)
    }

    /// It has had fewer fresh starts than it is owed.
    fn is_due(self, member: &Member) -> bool {
        !member.is_skipped
            && self.runs_of(&member.name).filter(|run| run.order.follows.is_none()).count() <= member.retries
    }

    pub fn is_in(self, lane: &Member) -> bool {
        lane.is_skipped || self.latest(&lane.name).is_some_and(|run| run.landed().is_some())
    }

    /// The lanes that it still waits for.
    pub fn needs(self, lane: &Member) -> impl Iterator<Item = &'a Member> {
        self.group.members.iter().filter(move |other| lane.after.contains(&other.name) && !self.is_in(other))
    }

    /// The latest offer to the base, unless a lane has landed, or been undone, since it was made.
    pub fn gathering(self) -> Option<&'a Run> {
        let holds_all = |place: &super::Membership| {
            let is_right = |lane: &Run| place.holds.contains(&lane.order.id) == lane.landed().is_some();
            self.runs.iter().filter(|run| run.is_lane() && run.is_settled()).all(is_right)
        };
        self.latest(GATHERING).filter(|run| run.order.group.as_ref().is_some_and(holds_all))
    }

    /// `skipped`, `done`, `working`, `paused`, `not_landed`, `failed`, `waiting`, `held` or `left_out`.
    pub fn fate(self, lane: &Member) -> &'static str {
        let is_going = || self.runs.iter().any(|run| !run.is_settled()) || self.next().is_some();
        match self.latest(&lane.name).filter(|_| !self.is_due(lane)) {
            _ if lane.is_skipped => "skipped",
            Some(run) if run.landed().is_some() => "done",
            Some(run) if !run.is_settled() => "working",
            Some(run) if !run.phase.is_terminal() => "paused",
            Some(run) if matches!(run.landing, Landing::Refused(_)) => "not_landed",
            Some(_) => "failed",
            None if is_going()
                || self.group.stop.is_some()
                || self.group.kind == super::Kind::Swarm(Swarm::default()) =>
            {
                "waiting"
            }
            None if self.needs(lane).next().is_some() => "held",
            None => "left_out",
        }
    }
}
