//! The thin layer around the supervisor: it commits each step, and then performs the step's effects.

mod effects;
mod link;
mod post;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ostler_core::attention::Standing;
use ostler_core::lifecycle::Phase;
use ostler_core::proposal::PullState;
use ostler_core::run::{Reason, Run};
use ostler_core::supervisor::{Command, Event, Input, Step};
use ostler_gateway::{Budget, Limits};
use ostler_protocol::{Inbound, Metric, UnitEvent};
use ostler_sandbox::allowed_environment;
use tokio::sync::watch;
use tokio::task::AbortHandle;

pub(crate) use self::link::{Ears, Parting, Wire};
pub(crate) use self::post::{Notice, Post, Query};
use crate::admission::Permit;
use crate::agent::AgentChoice;
use crate::config::Config;
use crate::context::Context;
use crate::keys::Accounts;
use crate::{Caller, Engine, Problem, Result, RunView, lock, now};

pub(crate) struct Driver {
    pub engine: Arc<Engine>,
    pub budget: Arc<Budget>,
    /// The job of a harness whose worker was lost, for the next harness to take over.
    pub posting: Mutex<Option<crate::workers::Posting>>,
    pub salvaging: tokio::sync::Mutex<()>,
    /// Each harness and each effect in flight holds a copy.
    at_work: Arc<()>,
    state: Mutex<State>,
    context: Mutex<Option<Arc<Context>>>,
    /// Those of the people who have given it commands.
    secrets: Mutex<crate::secrets::Secrets>,
    /// What the run is doing now. Sending on it also announces any other change.
    step: watch::Sender<Option<String>>,
}

struct State {
    run: Run,
    link: Option<link::Link>,
    permit: Option<Permit>,
    /// Admission, preparation and verification in flight.
    jobs: Vec<AbortHandle>,
    timer: Option<AbortHandle>,
    /// The store refused a write. As after a crash, nothing counts until the run is taken up again.
    lost_touch: Option<Problem>,
}

impl Engine {
    pub(crate) fn driver(self: &Arc<Self>, id: &str) -> Result<Arc<Driver>> {
        let mut drivers = lock(&self.drivers);
        if let Some(driver) = drivers.get(id).and_then(std::sync::Weak::upgrade) {
            return Ok(driver);
        }
        let run = self.stored_run(id)?;
        let driver = Arc::new(Driver {
            engine: self.clone(),
            // Requests that a dead daemon left in flight are about to be charged.
            budget: Arc::new(Budget::new(limits(&run), run.spend.plus(run.reserved))),
            state: Mutex::new(State { run, link: None, permit: None, jobs: Vec::new(), timer: None, lost_touch: None }),
            posting: Mutex::default(),
            salvaging: tokio::sync::Mutex::default(),
            at_work: Arc::default(),
            context: Mutex::default(),
            secrets: Mutex::default(),
            step: watch::Sender::new(None),
        });
        drivers.retain(|_, driver| driver.strong_count() > 0);
        drivers.insert(id.into(), Arc::downgrade(&driver));
        Ok(driver)
    }
}

fn limits(run: &Run) -> Limits {
    Limits { usd: run.caps.usd, tokens: run.caps.tokens }
}

impl Driver {
    pub fn run(&self) -> Run {
        lock(&self.state).run.clone()
    }

    pub fn view(&self) -> Result<RunView> {
        // One lock at a time: `feed` takes these two in the other order.
        let step = self.step.borrow().clone();
        let lost_touch = lock(&self.state).lost_touch.clone();
        let waits = lost_touch.map(|problem| format!("stopped until the store can be written again: {problem}"));
        self.engine.view(self.run(), waits.or(step))
    }

    /// Nothing is performed unless it was committed first.
    pub fn feed(self: &Arc<Self>, input: Input) -> Result<()> {
        self.feed_as(if matches!(input, Input::Command { .. }) { "person" } else { "ostler" }, input)
    }

    pub fn feed_as(self: &Arc<Self>, actor: &str, input: Input) -> Result<()> {
        // On a full disk anything can fail, and that must not be put down to the agent or its work.
        let is_bad_news = matches!(
            &input,
            Input::Verdict(_) | Input::Prepared(_) | Input::Message(Inbound::Result(_)) | Input::ExitStatus(_)
        );
        if is_bad_news || matches!(&input, Input::Interrupt(reason, _) if *reason != Reason::DiskFull) {
            self.pause_if_disk_is_full();
        }
        let mut state = lock(&self.state);
        if let Some(problem) = state.lost_touch.clone().filter(|_| !matches!(input, Input::Restarted { .. })) {
            return Err(problem);
        }
        if state.lost_touch.is_some() {
            // The write that seemed to fail may have been made.
            state.run = self.engine.stored_run(&state.run.order.id)?;
        }
        let (mut run, now, is_command) = (state.run.clone(), now(), matches!(input, Input::Command { .. }));
        let mut step = run.handle(now, input)?;
        let has_ended = run.phase.is_terminal() && !state.run.phase.is_terminal();
        let had_secrets = (is_command || has_ended) && self.redact_words(&mut run, &mut step)?;
        let moves_board = Standing::of(&run) != Standing::of(&state.run) || run.order.agent != state.run.order.agent;
        run.revision += u64::from(run != state.run || !step.events.is_empty());
        let commit = || self.engine.store.commit(&run, &step, actor, now, moves_board);
        // Looking at the free space gives up the ballast, which may be room enough.
        if run.revision != state.run.revision
            && let Err(error) = commit().inspect_err(|_| drop(self.engine.ensure_space())).or_else(|_| commit())
        {
            let (is_stale, problem) = (matches!(error, ostler_store::Error::Stale), Problem::from(error));
            if !is_command || is_stale {
                state.lost_touch = Some(problem.clone());
                state.link.take().into_iter().for_each(|link| link.stop(None));
                state.jobs.drain(..).for_each(|job| job.abort());
            }
            return Err(problem);
        }
        if had_secrets {
            let _ = self.engine.store.forget_old_pages();
        }
        state.lost_touch = None;
        let moves_group =
            moves_board || run.is_at_rest() != state.run.is_at_rest() || run.oracle_frozen != state.run.oracle_frozen;
        run.order.group.iter().filter(|_| moves_group).for_each(|place| self.engine.nudge(&place.group));
        run.order.hosted.iter().filter(|_| moves_group).for_each(|place| self.engine.nudge_pull(place));
        state.run = run;
        step.effects.into_iter().for_each(|effect| self.perform(&mut state, effect));
        self.set_timer(&mut state, now);
        if state.run.phase.is_terminal() || state.run.phase.is_paused() {
            state.jobs.drain(..).for_each(|job| job.abort());
            state.permit = None;
        }
        // Landing can send work back, and an open pull request is followed.
        let is_followed =
            state.run.pull.as_ref().is_some_and(|pull| matches!(pull.state, PullState::Unopened | PullState::Open));
        if state.run.phase.is_terminal() && state.run.is_at_rest() && !(is_followed && state.run.phase == Phase::Done) {
            lock(&self.engine.callers).remove(&state.run.order.id);
        }
        self.announce();
        Ok(())
    }

    /// A person's words reach the agent as they were written. They are redacted in the log, and everywhere once the
    /// run has ended. True if the store held any.
    fn redact_words(&self, run: &mut Run, step: &mut Step) -> Result<bool> {
        let (of_commanders, context) = (lock(&self.secrets).redactor(), lock(&self.context).clone());
        let redact = |words: &mut String| {
            *words = of_commanders
                .redact(&context.as_ref().map_or_else(|| words.clone(), |it| it.verifier.redactor.redact(words)));
        };
        for event in &mut step.events {
            if let Event::Command { command: Command::Steer { message } | Command::Reject { note: Some(message) } } =
                event
            {
                redact(message);
            }
        }
        if !run.phase.is_terminal() {
            return Ok(false);
        }
        let (written, before) = (self.engine.store.task(&run.order.id)?, run.clone());
        let mut task = written.clone();
        run.steering.iter_mut().chain(&mut run.corrections).chain([&mut task]).for_each(redact);
        (task != written).then(|| self.engine.store.set_task(&run.order.id, &task)).transpose()?;
        // An earlier correction may have held one too.
        Ok(task != written || *run != before || run.attempts > 1)
    }

    pub fn learn_secrets(&self, caller: &Caller, worktree: &std::path::Path) {
        lock(&self.secrets).gather(&caller.environment, &[worktree, &caller.directory]);
    }

    /// For inputs whose sender can do nothing about a failure.
    pub fn tell(self: &Arc<Self>, input: Input) {
        if let Err(problem) = self.feed(input) {
            eprintln!("run {}: {problem}", self.run().order.id);
        }
    }

    /// The store says that the run is under way, and nothing is working on it.
    pub fn is_adrift(&self) -> bool {
        let state = lock(&self.state);
        let waits_at_gate = state.run.decision().is_some()
            && !state.run.has_started_harness()
            && state.run.reserved == Default::default();
        !state.run.is_at_rest() && !waits_at_gate && Arc::strong_count(&self.at_work) == 1 && !self.budget.is_busy()
    }

    /// Keeps the run from looking adrift while the result is held.
    pub fn hold(&self) -> Arc<()> {
        self.at_work.clone()
    }

    pub fn restart(self: &Arc<Self>, needs_key: bool) -> Result<()> {
        if self.is_adrift() { self.feed(Input::Restarted { needs_key }) } else { Ok(()) }
    }

    pub fn pause_if_disk_is_full(self: &Arc<Self>) {
        if let Err(problem) = self.engine.ensure_space() {
            let _ = self.feed(Input::Interrupt(Reason::DiskFull, problem.in_full()));
        }
    }

    /// Tells the supervisor that the harness is not silent.
    pub fn keep_alive(self: &Arc<Self>) {
        if self.run().has_started_harness() {
            self.tell(Input::Message(Inbound::Event(UnitEvent::Metric(Metric::default()))));
        }
    }

    fn set_timer(self: &Arc<Self>, state: &mut State, now: u64) {
        let timer = state.run.deadline().map(|deadline| {
            let driver = self.clone();
            let tick = async move {
                tokio::time::sleep(Duration::from_millis(deadline.saturating_sub(now) + 1)).await;
                driver.tell(Input::Tick);
            };
            tokio::spawn(tick).abort_handle()
        });
        std::mem::replace(&mut state.timer, timer).into_iter().for_each(|earlier| earlier.abort());
    }

    pub fn set_step(&self, step: Option<String>) {
        self.step.send_replace(step);
        self.engine.announce();
    }

    pub fn announce(&self) {
        self.step.send_modify(|_| {});
        self.engine.announce();
    }

    pub fn changes(&self) -> watch::Receiver<Option<String>> {
        self.step.subscribe()
    }

    pub async fn settled(&self) {
        let mut changes = self.changes();
        while !self.run().is_settled() && changes.changed().await.is_ok() {}
    }

    /// Makes `agent` the run's agent from its next session on.
    pub fn hand_to(self: &Arc<Self>, agent: AgentChoice) -> Result<()> {
        let id = self.run().order.id;
        let mut launch = self.engine.launch(&id)?;
        launch.fallback.take_if(|fallback| *fallback == agent);
        launch.agent = agent;
        self.engine.store.set_launch(&id, &serde_json::to_string(&launch)?)?;
        *lock(&self.context) = None;
        self.feed(Input::HandedTo(launch.agent.name))
    }

    pub fn is_under_daily_limit(&self) -> bool {
        lock(&self.state).permit.as_ref().is_some_and(|permit| permit.is_clipped)
    }

    pub fn set_context(&self, context: Context) -> Arc<Context> {
        lock(&self.context).insert(Arc::new(context)).clone()
    }

    pub async fn context(&self) -> Result<Arc<Context>> {
        if let Some(context) = lock(&self.context).clone() {
            return Ok(context);
        }
        let (is_known, context) = (self.caller().is_some(), self.fresh_context().await?);
        // After a restart the keys may arrive at any moment, and a context without them must not outlast that.
        Ok(if is_known { self.set_context(context) } else { Arc::new(context) })
    }

    pub async fn fresh_context(&self) -> Result<Context> {
        self.engine.context_for(self.engine.launch(&self.run().order.id)?, self.caller().as_ref()).await
    }

    pub fn caller(&self) -> Option<Caller> {
        let id = self.run().order.id;
        lock(&self.engine.callers).get(&id).cloned()
    }

    /// Signing, pushing and sending work back all need what the person has now.
    pub fn meet_to_land(&self, caller: Caller) -> Result<()> {
        crate::hosting::require_own(&self.run())?;
        let id = self.run().order.id;
        let mut launch = self.engine.launch(&id)?;
        launch.site.repo.meet(&caller.environment);
        self.engine.store.set_launch(&id, &serde_json::to_string(&launch)?)?;
        self.remember(caller);
        Ok(())
    }

    pub fn remember(&self, caller: Caller) {
        let (order, mut callers) = (self.run().order, lock(&self.engine.callers));
        if let Some(place) = order.group {
            callers.entry(place.group).or_insert_with(|| caller.clone());
        }
        callers.insert(order.id, caller);
        drop(callers);
        *lock(&self.context) = None;
    }

    /// Takes from the giver of a command what the run needs. `resume` also brings a new PATH and new keys, because
    /// fixing one of those is a usual reason for a pause.
    pub async fn meet(&self, caller: Caller, command: &Command) -> Result<()> {
        let run = self.run();
        if matches!(command, Command::Land) && run.phase == Phase::Done
            || matches!(command, Command::Ship | Command::Accept { .. }) && run.pull.is_some()
        {
            return self.meet_to_land(caller);
        }
        let (id, mut launch) = (&run.order.id, self.engine.launch(&run.order.id)?);
        let is_resume = matches!(command, Command::Resume { .. }) && run.phase.is_paused();
        let is_known = lock(&self.engine.callers).contains_key(id);
        if is_known && !is_resume || matches!(command, Command::Halt | Command::Abandon) {
            return Ok(());
        }
        let accounts = Accounts::of(&caller)?;
        let lacks_keys = launch.accounts.is_some() && accounts.is_none();
        if is_resume {
            if lacks_keys && !is_known {
                let variables =
                    launch.accounts.map(|accounts| accounts.key_variables.join(" and ")).unwrap_or_default();
                return Err(Problem::usage(format!("run {id} needs its API key"))
                    .hint(format!("Export {variables}, and resume again.")));
            }
            Config::load(&launch.site.config_file)?;
            self.engine.ensure_space()?;
            launch.site.environment = allowed_environment(&caller.environment, &[]);
            launch.accounts = accounts.or(launch.accounts);
            self.engine.store.set_launch(id, &serde_json::to_string(&launch)?)?;
            *lock(&self.context) = None;
        }
        if !lacks_keys {
            self.remember(caller);
        }
        Ok(())
    }
}
