//! A bake-off or a swarm as every door shows it.

use std::sync::Arc;
use std::time::Duration;

use ostler_core::Millis;
use ostler_core::group::{Kind, Lane, Lanes, Member, Pick, Progress, Score, Stop, Swarm, is_group_id};
use ostler_core::lifecycle::Phase;
use ostler_core::money::MicroUsd;
use ostler_core::name_of;
use ostler_core::run::Run;
use ostler_core::text::{count, duration};
use ostler_core::verdict::{Check, CheckStatus, Outcome};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Held;
use crate::{Caller, Engine, Problem, Result, RunView};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupView {
    pub id: String,
    pub title: String,
    pub state: Progress,
    pub detail: String,
    /// Nothing more happens until a person acts.
    pub settled: bool,
    pub base_branch: String,
    pub created_at: Millis,
    pub budget_micro_usd: u64,
    pub cost_micro_usd: Option<u64>,
    /// Set for a bake-off.
    pub pick: Option<Pick>,
    /// The id of the run that won.
    pub winner: Option<String>,
    /// Set for a swarm: where its lanes land.
    pub branch: Option<String>,
    /// The run that takes the result to the base branch.
    pub proposal: Option<String>,
    pub landed: Option<String>,
    /// The latest run of each candidate or lane that has started.
    pub runs: Vec<Entrant>,
    pub lanes: Vec<LaneView>,
    /// The lanes that the budget had no room for.
    pub left_out: Vec<String>,
    pub notes: Vec<String>,
    pub next: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Entrant {
    pub name: String,
    #[serde(flatten)]
    pub run: RunView,
    pub holdout: Option<Check>,
    pub score: Option<f64>,
    /// Why the scoring command gave no number.
    pub score_problem: Option<String>,
    pub diff: Option<DiffSize>,
    /// Without the writing of the tests, which all candidates share.
    pub own_cost_micro_usd: Option<u64>,
    pub own_elapsed_ms: Millis,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DiffSize {
    pub files: u64,
    pub added: u64,
    pub removed: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LaneView {
    pub id: String,
    pub title: String,
    pub after: Vec<String>,
    /// `waiting`, `working`, `done`, `paused`, `failed`, `not_landed`, `held`, `left_out` or `skipped`.
    pub state: String,
    /// The lanes that it still waits for.
    pub needs: Vec<String>,
    pub run: Option<String>,
    pub cap_micro_usd: u64,
    pub cost_micro_usd: Option<u64>,
    /// In full, while the list awaits approval.
    pub task: Option<String>,
    pub scope: Vec<String>,
}

impl Entrant {
    /// Its verdict, holdout results, score, diff size, cost and time, for a table.
    pub fn cells(&self) -> [String; 6] {
        let (run, none) = (&self.run, || "-".to_owned());
        let verdict = match (&run.verdict, &run.reason) {
            _ if !run.settled => "working".into(),
            (_, None) if run.phase == Phase::Done => "verified".into(),
            (Some(verdict), _) if verdict.outcome != Outcome::Verified => name_of(verdict.outcome),
            (_, reason) => reason.clone().unwrap_or("tests to approve".into()),
        };
        let holdout = self.holdout.as_ref().filter(|check| check.status != CheckStatus::Skipped);
        [
            verdict.replace('_', " "),
            holdout.map_or_else(none, |check| format!("{} ({})", name_of(check.status), check.detail)),
            self.score.map_or_else(none, |score| score.to_string()),
            self.diff.map_or_else(none, |diff| {
                format!("+{} -{} in {}", diff.added, diff.removed, count(diff.files as usize, "file"))
            }),
            self.own_cost_micro_usd.map_or("unknown".into(), |cost| MicroUsd(cost).to_string()),
            duration(self.own_elapsed_ms),
        ]
    }
}

impl Held {
    pub(super) fn view(&self, engine: &Engine) -> Result<GroupView> {
        let (field, group) = (self.field(), &self.group);
        let (state, detail) = field.progress();
        let entrant = |(member, run): (&Member, &Run)| {
            let ((cost, own_elapsed_ms), checks) =
                (field.effort_behind(run), run.verdict.iter().flat_map(|verdict| &verdict.checks));
            Ok(Entrant {
                name: member.name.clone(),
                holdout: checks.into_iter().find(|check| check.name == "holdout").cloned(),
                score: if let Some(Score::Measured(score)) = field.score_of(member) { Some(*score) } else { None },
                score_problem: if let Some(Score::Failed(why)) = field.score_of(member) {
                    Some(why.clone())
                } else {
                    None
                },
                diff: None,
                own_cost_micro_usd: cost.map(|cost| cost.0),
                own_elapsed_ms,
                run: engine.view(run.clone(), None)?,
            })
        };
        let lane = |lane: &Member| LaneView {
            id: lane.name.clone(),
            title: lane.title.clone(),
            after: lane.after.clone(),
            state: field.fate(lane).into(),
            needs: field.needs(lane).map(|needed| needed.name.clone()).collect(),
            run: field.latest(&lane.name).map(|run| run.order.id.clone()),
            cap_micro_usd: lane.cap.0,
            cost_micro_usd: field.runs_of(&lane.name).map(|run| Some(run.spend.known_cost()?.0)).sum(),
            task: lane.task.clone().filter(|_| state == Progress::AwaitingApproval),
            scope: lane.scope.clone(),
        };
        let (bakeoff, result, lanes) = match &group.kind {
            Kind::Bakeoff(bakeoff) => (Some(bakeoff), bakeoff.winning_run(field), Vec::new()),
            Kind::Swarm(_) => (None, field.gathering(), field.lanes().map(lane).collect()),
        };
        let started = group.members.iter().filter_map(|member| Some((member, field.latest(&member.name)?)));
        let mut view = GroupView {
            id: group.id.clone(),
            title: group.title.clone(),
            settled: state != Progress::Working,
            base_branch: group.base_branch.clone(),
            created_at: group.created_at,
            budget_micro_usd: group.budget.0,
            cost_micro_usd: field.spend().known_cost().map(|cost| cost.0),
            pick: bakeoff.map(|bakeoff| bakeoff.pick),
            winner: bakeoff.and(result).map(|run| run.order.id.clone()),
            branch: self.runs.iter().any(Run::is_lane).then(|| Swarm::branch(&group.id)),
            proposal: result.map(|run| run.order.id.clone()),
            landed: result.and_then(Run::landed).map(Into::into),
            runs: started.map(entrant).collect::<Result<_>>()?,
            left_out: lanes.iter().filter(|lane| lane.state == "left_out").map(|lane| lane.id.clone()).collect(),
            notes: Vec::new(),
            next: Vec::new(),
            state,
            detail,
            lanes,
        };
        view.next = self.next_commands(&view).iter().map(|command| format!("ostler {command}")).collect();
        Ok(view)
    }

    fn next_commands(&self, view: &GroupView) -> Vec<String> {
        let (id, runs) = (&view.id, || view.runs.iter().map(|entrant| &entrant.run));
        let unfinished =
            self.runs.iter().filter(|run| !run.phase.is_terminal()).map(|run| format!("show {}", run.order.id));
        let has = |state: &str| view.lanes.iter().any(|lane| lane.state == state);
        match (view.state, &view.proposal) {
            (Progress::Working, _) => vec![format!("wait {id}")],
            (Progress::AwaitingApproval, _) => vec![format!("approve {id}"), format!("reject {id}")],
            (Progress::AwaitingPick, _) => {
                runs().filter(|run| run.phase == Phase::Done).map(|run| format!("pick {}", run.id)).collect()
            }
            (Progress::Abandoned, _) => Vec::new(),
            (Progress::Done, Some(run)) if view.landed.is_some() => vec![format!("diff {run}"), format!("undo {run}")],
            (Progress::Done, result) => {
                [format!("land {id}")].into_iter().chain(result.iter().map(|run| format!("diff {run}"))).collect()
            }
            _ if matches!(self.group.stop, Some(Stop::Halted | Stop::Stuck(_))) => {
                vec![format!("resume {id}"), format!("abandon {id}")]
            }
            (_, Some(run)) => vec![format!("show {run}")],
            _ => {
                let needed = view
                    .lanes
                    .iter()
                    .filter(|lane| !["done", "skipped"].contains(&&*lane.state))
                    .map(|lane| lane.cap_micro_usd);
                let enough = MicroUsd(needed.sum()).plus(self.field().spend().cost).usd();
                let resume = match has("left_out") {
                    true => Some(format!("resume {id} --max-usd {}", (enough * 100.0).ceil() / 100.0)),
                    false => (has("failed") || has("not_landed") || view.pick.is_none() && view.lanes.is_empty())
                        .then(|| format!("resume {id}")),
                };
                unfinished.take(5).chain(resume).chain(has("done").then(|| format!("land {id}"))).collect()
            }
        }
    }
}

impl Engine {
    pub async fn show_group(&self, id: &str) -> Result<GroupView> {
        let held = self.read_group(id)?;
        let mut view = held.view(self)?;
        if view.pick.is_some() && !view.runs.is_empty() {
            let mirror = self.mirror(&self.launch(&view.runs[0].run.id)?.site.repo)?;
            let size = async |run: &Run| {
                let from = run.oracle.as_ref().map_or(&run.order.start, |oracle| &oracle.commit);
                let [files, added, removed] =
                    mirror.diff_size(from, run.work.draft.as_ref().unwrap_or(&run.work.head)).await?;
                Result::Ok(DiffSize { files, added, removed })
            };
            let latest = view.runs.iter().filter_map(|entrant| held.field().latest(&entrant.name));
            let sizes = futures_util::future::try_join_all(Vec::from_iter(latest.map(size))).await?;
            view.runs.iter_mut().zip(sizes).for_each(|(entrant, size)| entrant.diff = Some(size));
        }
        Ok(view)
    }

    /// Returns once it has settled, or after `wait_max`.
    pub async fn await_group(self: &Arc<Self>, id: &str, wait_max: Duration) -> Result<GroupView> {
        let settled = async {
            let mut changes = self.changes();
            loop {
                // The board is written when a group is looked at, and is much cheaper to read than its runs.
                let seems_settled =
                    self.watch(id)?.is_some_and(|watch| watch.state != ostler_core::attention::State::Working);
                if seems_settled && self.read_group(id)?.field().progress().0 != Progress::Working
                    || changes.changed().await.is_err()
                {
                    return Result::Ok(());
                }
            }
        };
        tokio::time::timeout(wait_max, settled).await.unwrap_or(Ok(()))?;
        self.show_group(id).await
    }

    /// The bake-off or swarm that `prefix` stands for. With none, it is that of the repository's latest run, if it has one.
    pub async fn resolve_group(&self, prefix: Option<&str>, caller: &Caller) -> Result<Option<String>> {
        let Some(prefix) = prefix.map(|prefix| prefix.strip_prefix("ostler/").unwrap_or(prefix)) else {
            let latest = self.store.runs(Some(&crate::runs::repo_of(caller).await?), 1)?.pop();
            return Ok(latest.and_then(|run| run.order.group).map(|place| place.group));
        };
        match &self.store.group_ids_starting_with(prefix)?[..] {
            _ if !is_group_id(prefix) => Ok(None),
            [id] => Ok(Some(id.clone())),
            [] => Err(Problem::usage(format!("no bake-off or swarm has an id that starts with `{prefix}`"))),
            several => Err(Problem::usage(format!("`{prefix}` could mean any of {}", several.join(", ")))),
        }
    }

    /// A swarm's lanes as a swarm file, less their agents and caps.
    pub fn lanes_text(&self, id: &str) -> Result<String> {
        let held = self.read_group(id)?;
        let lane = |lane: &Member| {
            let started = held.field().latest(&lane.name).map(|run| self.store.task(&run.order.id)).transpose()?;
            let (id, after, scope) = (lane.name.clone(), lane.after.clone(), lane.scope.clone());
            Ok(Lane {
                id,
                task: started.or(lane.task.clone()).unwrap_or(lane.title.clone()),
                after,
                scope,
                ..Lane::default()
            })
        };
        let lanes: Vec<Lane> = held
            .field()
            .lanes()
            .filter(|_| matches!(held.group.kind, Kind::Swarm(_)))
            .map(lane)
            .collect::<Result<_>>()?;
        let lanes = Some(lanes)
            .filter(|lanes| !lanes.is_empty())
            .ok_or_else(|| Problem::refused(format!("{id} has no lanes")))?;
        toml::to_string_pretty(&Lanes { title: Some(held.group.title), lanes }).map_err(Problem::internal)
    }

    /// All that a swarm's lanes have landed, or the work of a bake-off's winner.
    pub(crate) async fn group_diff(self: &Arc<Self>, id: &str, stat: bool) -> Result<Vec<u8>> {
        let held = self.read_group(id)?;
        let Some(lane) = held.runs.iter().find(|run| run.is_lane()) else {
            let none =
                Problem::refused(format!("{id} has no result yet")).hint(format!("`ostler show {id}` lists its runs."));
            return Box::pin(self.diff(&self.result_of(id)?.ok_or(none)?, stat)).await;
        };
        let context = self.driver(&lane.order.id)?.context().await?;
        let tip = context.base_tip(&lane.order.base_branch).await?;
        Ok(context.verifier.mirror.diff(&lane.order.base, &tip, stat).await?)
    }

    /// The run that takes a group's result to its base, where it has one.
    pub(crate) fn result_of(&self, id: &str) -> Result<Option<String>> {
        Ok(self.read_group(id)?.view(self)?.proposal)
    }
}
