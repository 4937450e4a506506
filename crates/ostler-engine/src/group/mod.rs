//! Bake-offs and swarms. Whenever one of a group's runs moves, the group does whatever is then due.

mod commands;
mod start;
mod view;

use std::sync::Arc;

pub use commands::GroupCommand;
use ostler_core::group::{
    Action, Bakeoff, Field, GATHERING, Group, Kind, Membership, Progress, SPLITTING, Score, Stop, Swarm,
};
use ostler_core::money::MicroUsd;
use ostler_core::run::{CapChanges, Caps, Oracle, Order, Reason, Run};
use ostler_core::supervisor::{Command, Input};
use ostler_git::History;
use ostler_store::Intent;
use serde::{Deserialize, Serialize};
pub use start::{BakeoffRequest, SwarmRequest, SwarmSource};
use tokio::sync::OwnedMutexGuard;
pub use view::{DiffSize, Entrant, GroupView, LaneView};

use crate::agent::AgentChoice;
use crate::context::Launch;
use crate::keys::Accounts;
use crate::{Caller, Engine, Problem, Result, lock, now};

/// What a member's run is made from. It was checked when the group began.
#[derive(Clone, Serialize, Deserialize)]
struct Template {
    order: Order,
    caps: Caps,
    launch: Launch,
}

/// A group and its runs, which nothing else changes meanwhile but the runs' own drivers.
struct Held {
    group: Group,
    runs: Vec<Run>,
    turn: Option<OwnedMutexGuard<()>>,
}

impl Held {
    fn field(&self) -> Field<'_> {
        Field { group: &self.group, runs: &self.runs }
    }

    fn bakeoff(&mut self) -> Result<&mut Bakeoff> {
        match &mut self.group.kind {
            Kind::Bakeoff(bakeoff) => Ok(bakeoff),
            Kind::Swarm(_) => Err(Problem::usage(format!("{} is a swarm, not a bake-off", self.group.id))),
        }
    }
}

impl Engine {
    fn read_group(&self, id: &str) -> Result<Held> {
        let group =
            self.store.group(id)?.ok_or_else(|| Problem::usage(format!("there is no bake-off or swarm `{id}`")))?;
        Ok(Held { group, runs: self.store.runs_of_group(id)?, turn: None })
    }

    async fn hold_group(&self, id: &str) -> Result<Held> {
        let turn = Some(self.shared.turn_at(id.into()).await);
        Ok(Held { turn, ..self.read_group(id)? })
    }

    fn save_group(&self, held: &mut Held, actor: &str, what: Option<String>) -> Result<()> {
        held.runs = self.store.runs_of_group(&held.group.id)?;
        self.store.save_group(held.field(), actor, what, now())?;
        self.announce();
        Ok(())
    }

    fn templates(&self, id: &str) -> Result<Vec<Template>> {
        Ok(serde_json::from_str(&self.store.templates(id)?)?)
    }

    /// What the run's group has left for new work. `None` for a run on its own.
    pub(crate) fn room_in_group(&self, run: &Run) -> Result<Option<MicroUsd>> {
        run.order.group.as_ref().map(|place| Ok(self.read_group(&place.group)?.field().unreserved())).transpose()
    }

    /// A run of a stopped group would be stopped again at once.
    pub(crate) fn require_going_group(&self, run: &Run) -> Result<()> {
        let place = run.order.group.as_ref().filter(|place| place.member != GATHERING);
        match place.map(|place| self.store.group(&place.group)).transpose()?.flatten() {
            Some(Group { id, stop: Some(Stop::Halted), .. }) => {
                Err(Problem::refused(format!("{id} is halted")).hint(format!("Run `ostler resume {id}` first.")))
            }
            Some(Group { id, stop: Some(Stop::Abandoned), .. }) => {
                Err(Problem::refused(format!("{id} has been abandoned")))
            }
            _ => Ok(()),
        }
    }

    /// Has the group looked at soon. Calls that come meanwhile share one look.
    pub(crate) fn nudge(self: &Arc<Self>, id: &str) {
        if lock(&self.nudged).insert(id.into()) {
            let (engine, id) = (self.clone(), id.to_owned());
            tokio::spawn(async move {
                let _alone = engine.shared.turn_at(format!("advance {id}").into()).await;
                lock(&engine.nudged).remove(&id);
                engine.advance(&id).await.unwrap_or_else(|problem| eprintln!("{id}: {problem}"));
            });
        }
    }

    async fn advance(self: &Arc<Self>, id: &str) -> Result<()> {
        loop {
            let mut held = self.hold_group(id).await?;
            let Some(action) = held.field().next() else {
                self.store.save_group(held.field(), "ostler", None, now())?;
                if !matches!(held.field().progress().0, Progress::Working | Progress::Paused) {
                    // Whatever wakes it is a person's command, which brings keys of its own.
                    lock(&self.callers).remove(id);
                }
                self.announce();
                return Ok(());
            };
            let done = Box::pin(self.act(&mut held, action)).await;
            if held.turn.is_none() {
                held = self.hold_group(id).await?;
            }
            let what = done.unwrap_or_else(|problem| {
                held.group.stop.get_or_insert(Stop::Stuck(problem.in_full()));
                Some(format!("stuck: {problem}"))
            });
            self.save_group(&mut held, "ostler", what)?;
        }
    }

    /// Gives words for the log, where the runs' own entries would not say it.
    async fn act(self: &Arc<Self>, held: &mut Held, action: Action) -> Result<Option<String>> {
        match action {
            Action::Start { member, cap, oracle } => self.start_member(held, member, cap, oracle).await?,
            Action::Raise { run, cap } => {
                let driver = self.driver(&run)?;
                self.caller_of(&held.group.id).await.into_iter().for_each(|caller| driver.remember(caller));
                // A person may have resumed or ended it just now.
                let resumed = driver
                    .feed_as("ostler", Command::resume(CapChanges { usd: Some(cap), ..Default::default() }).into());
                resumed.or_else(
                    |problem| if driver.run().reason == Some(Reason::UsdCap) { Err(problem) } else { Ok(()) },
                )?;
            }
            Action::Score { member, run } => {
                let command = held.bakeoff()?.score_command.clone().unwrap_or_default();
                // It can take minutes, and a person's command must not wait for that.
                held.turn = None;
                let measured = self.driver(&run)?.measure("score", &command, ("ostler".into(), "ostler")).await?;
                *held = self.hold_group(&held.group.id).await?;
                held.group.members[member].score = Some((run, measured.map_or_else(Score::Failed, Score::Measured)));
            }
            Action::Crown { run } => {
                return Ok(held.bakeoff()?.winner.insert(run)).map(|run| Some(format!("run {run} wins")));
            }
            Action::Retire { run, reason } => {
                let why = if reason == Reason::Outrun { "another candidate won" } else { "its group was stopped" };
                self.driver(&run)?.feed(Input::Interrupt(reason, why.into()))?
            }
            Action::Deliver { run } => {
                let (driver, caller) = (self.driver(&run)?, self.caller_of(&held.group.id).await);
                if held.group.pr {
                    self.publish(&run, caller.clone().ok_or_else(needs_token)?).await?;
                }
                if held.group.land {
                    caller.into_iter().for_each(|caller| driver.remember(caller));
                    driver.feed_as("ostler", Command::Land.into())?;
                }
                held.bakeoff()?.is_delivered = true;
            }
            Action::Gather => self.gather(held).await?,
        }
        Ok(None)
    }

    /// Whoever last gave it, or one of its runs, a command. After a restart, a stand-in with keys from `key_command`.
    async fn caller_of(&self, id: &str) -> Option<Caller> {
        let known = lock(&self.callers).get(id).cloned();
        match known {
            Some(caller) => Some(caller),
            None => {
                self.templates(id)
                    .ok()?
                    .into_iter()
                    .find(|it| it.launch.accounts.is_some())?
                    .launch
                    .recall_caller()
                    .await
            }
        }
    }

    /// The groups at work that lost their keys in a restart, each with the accounts that it needs.
    pub(crate) fn keyless_groups(&self) -> Result<Vec<(String, Accounts)>> {
        let mut ids = self.store.groups_under_way()?;
        ids.retain(|id| !lock(&self.callers).contains_key(id));
        let accounts =
            |id: String| Some((id.clone(), self.templates(&id).ok()?.into_iter().find_map(|it| it.launch.accounts)?));
        Ok(ids.into_iter().filter_map(accounts).collect())
    }

    async fn start_member(
        self: &Arc<Self>,
        held: &mut Held,
        index: usize,
        cap: MicroUsd,
        oracle: Option<String>,
    ) -> Result<()> {
        let (group, member) = (&held.group, &held.group.members[index]);
        let Template { mut order, caps, mut launch } = self.templates(&group.id)?.swap_remove(member.template);
        let task = match (&member.task, held.field().latest(&member.name)) {
            (None, Some(earlier)) => self.store.task(&earlier.order.id)?,
            (task, _) => task.clone().unwrap_or_default(),
        };
        (order.created_at, order.title) = (now(), member.title.clone());
        order.group = Some(Membership { group: group.id.clone(), member: member.name.clone(), holds: Vec::new() });
        let caller = self.caller_of(&group.id).await;
        if member.name == SPLITTING {
            (order.quick, order.tier) = (true, Default::default());
        } else if matches!(group.kind, Kind::Swarm(_)) {
            launch.site.scope = if member.scope.is_empty() { launch.site.scope } else { member.scope.clone() };
            let (context, branch) =
                (self.context_for(launch.clone(), caller.as_ref()).await?, Swarm::branch(&group.id));
            if held.runs.iter().all(|run| !run.is_lane()) && context.verifier.repo.branch_tip(&branch).await?.is_none()
            {
                context
                    .verifier
                    .repo
                    .create_branch(&branch, &order.base, &context.verifier.mirror, &order.base)
                    .await?;
            }
            let tip = context.base_tip(&branch).await?;
            (order.base, order.start, order.base_branch, order.land) = (tip.clone(), tip, branch, true);
        }
        let mut run = Run::new(order, Caps { usd: cap, ..caps });
        if let Some(shared) =
            held.runs.iter().find(|run| Some(&run.order.id) == oracle.as_ref()).and_then(|run| run.oracle.clone())
        {
            (run.work.head, run.oracle_frozen) = (shared.commit.clone(), true);
            run.oracle = Some(Oracle { effort: Default::default(), ..shared });
        }
        self.start_run(run, &Intent { request: None, task, launch: serde_json::to_string(&launch)? }, caller, |_| {})?;
        held.group.members[index].task = None;
        Ok(())
    }

    /// Offers what the lanes have landed to the base, as one proposal.
    async fn gather(self: &Arc<Self>, held: &Held) -> Result<()> {
        let (group, caller) = (&held.group, self.caller_of(&held.group.id).await);
        let Template { order, mut launch, .. } = self.templates(&group.id)?.swap_remove(0);
        (launch.agent, launch.fallback, launch.accounts, launch.site.scope) =
            (AgentChoice::none(), None, None, Vec::new());
        caller
            .iter()
            .filter(|caller| caller.environment.contains_key("PATH"))
            .for_each(|caller| launch.site.repo.meet(&caller.environment));
        let mut context = self.context_for(launch, caller.as_ref()).await?;
        let head = context.base_tip(&Swarm::branch(&group.id)).await?;
        let on_branch = History::Copy(&context.verifier.mirror).commits(&[&head, &format!("^{}", order.base)]).await?;
        // Read after the tip, so that no lane is missed. One whose change the branch had already has no commit of its own.
        let is_held = |run: &Run| match &run.placed {
            Some(placed) => on_branch.iter().any(|commit| commit.id == placed.commit),
            None => run.landed().is_some(),
        };
        let lanes = self.store.runs_of_group(&group.id)?.into_iter().filter(|run| run.is_lane() && is_held(run));
        let holds = lanes.map(|run| run.order.id).collect();
        let place = Some(Membership { group: group.id.clone(), member: GATHERING.into(), holds });
        let mut run = context.proposal(
            Order { title: group.title.clone(), land: group.land, group: place, tier: Default::default(), ..order },
            head,
        );
        run.order.proposed_by = Some(group.id.clone());
        if group.pr {
            context.prepare_for_pull(&mut run, caller.as_ref().ok_or_else(needs_token)?).await?;
        }
        for earlier in held.field().runs_of(GATHERING).filter(|run| !run.phase.is_terminal()) {
            self.driver(&earlier.order.id)?.feed_as("ostler", Command::Abandon.into())?;
        }
        let intent =
            Intent { request: None, task: group.title.clone(), launch: serde_json::to_string(&context.launch)? };
        self.start_run(run, &intent, caller, |_| {}).map(drop)
    }
}

fn needs_token() -> Problem {
    Problem::refused("the forge's token was lost in a restart").hint("`ostler resume` brings it again.")
}
