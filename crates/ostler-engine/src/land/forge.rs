//! A proposal as a pull request: opening it, following it, taking in what is said there, and merging it.

use std::sync::Arc;
use std::time::Duration;

use ostler_core::lifecycle::Phase;
use ostler_core::policy::Method;
use ostler_core::proposal::{Placed, Pull, PullState, Reported};
use ostler_core::run::{Run, Unmet};
use ostler_core::supervisor::Input;
use ostler_core::verdict::Outcome;
use ostler_core::{name_of, text};
use ostler_forge::text::defuse;
use ostler_forge::{Decision, Draft, Forge, Link, Location};
use ostler_git::{History, Remote, UserRepo};
use ostler_sandbox::Environment;
use ostler_verify::Project;
use tokio::time::Instant;

use super::plan::{self, Plan, Rules};
use super::{Change, pull_text, queue};
use crate::config::Config;
use crate::context::Context;
use crate::driver::Driver;
use crate::record::Statement;
use crate::{Caller, Engine, Problem, Result, RunView, lock};

/// How long a forge is given to work out whether a pull request merges.
const MERGEABILITY_WAIT: Duration = Duration::from_secs(10);
const MERGEABILITY_EVERY: Duration = Duration::from_millis(300);
/// They become part of the run's state and of a prompt. What is left over goes with the next revision.
const REMARKS_MAX: usize = 50;
const REMARK_BYTES_MAX: usize = 4000;

/// The forge behind one remote. It holds a token, and so is never stored.
pub(crate) struct Connection {
    pub forge: Box<dyn Forge>,
    repo: UserRepo,
    remote: String,
    site: String,
    token: String,
    settings: Vec<String>,
    is_team_server: bool,
    environment: Environment,
}

#[derive(Default)]
pub(super) struct Feedback {
    pub words: Vec<String>,
    pub answered: Vec<String>,
}

async fn locate(repo: &UserRepo, remote: &str, config: &Config) -> Result<(Location, ostler_forge::Settings)> {
    let none = || {
        Problem::usage(format!("this repository has no remote called `{remote}`"))
            .hint("Add it, or set `remote` in config.toml.")
    };
    let location = Location::parse(&repo.setting(&format!("remote.{remote}.url")).await?.ok_or_else(none)?)?;
    let settings = config.forges.get(&location.host).cloned().unwrap_or_default();
    Ok((location, settings))
}

impl Connection {
    pub async fn open(repo: &UserRepo, remote: &str, config: &Config, environment: &Environment) -> Result<Self> {
        let (location, settings) = locate(repo, remote, config).await?;
        let Link { forge, token, route, is_team_server } = location.connect(&settings, environment).await?;
        Ok(Self {
            forge,
            repo: repo.clone(),
            remote: remote.into(),
            site: location.site,
            token,
            settings: route.git_settings(),
            is_team_server,
            environment: environment.clone(),
        })
    }

    pub fn remote(&self) -> Remote<'_> {
        Remote {
            repo: &self.repo,
            name: &self.remote,
            environment: &self.environment,
            token: (&self.site, &self.token),
            settings: self.settings.clone(),
        }
    }

    pub async fn push_note(&self, context: &Context, statement: &Statement) -> Result<()> {
        let _turn = context.verifier.shared.turn_at(context.verifier.mirror.root().join("notes")).await;
        Ok(self.remote().push_note(&statement.note).await?)
    }

    /// `known`, as the forge has it now.
    async fn look_at(&self, known: &Pull, wait: Duration) -> Result<Pull> {
        let (Some(number), Some((pushed, _))) = (known.number, known.pushed.last()) else { return Ok(known.clone()) };
        let deadline = Instant::now() + wait;
        let seen = loop {
            let seen = self.forge.pull(number).await?;
            let is_decided =
                seen.mergeable == Some(true) || seen.mergeable.is_some() && self.forge.is_sure_of_conflicts();
            if !seen.is_open || is_decided && seen.head == *pushed || Instant::now() >= deadline {
                break seen;
            }
            tokio::time::sleep(MERGEABILITY_EVERY).await;
        };
        let decisions = self.forge.decisions(number).await?;
        let results = if seen.head == *pushed { self.forge.results(pushed).await? } else { Vec::new() };
        let members = if decisions.is_empty() { Vec::new() } else { self.forge.members().await? };
        let whose_last = |holds: &dyn Fn(&Decision) -> bool| {
            let others = members.iter().filter(|member| **member != seen.author);
            others
                .filter(|member| decisions.iter().rfind(|decision| decision.author == **member).is_some_and(holds))
                .cloned()
                .collect()
        };
        let (approvers, objectors) =
            (whose_last(&|last| last.approves && last.commit == *pushed), whose_last(&|last| last.objects));
        let state = match (&seen.merged_as, seen.is_open) {
            (Some(_), _) => PullState::Merged,
            (None, true) => PullState::Open,
            (None, false) => PullState::Closed,
        };
        Ok(Pull {
            approvers,
            objectors,
            base: Some(seen.base),
            results: results.into_iter().map(|result| Reported { name: result.name, passed: result.passed }).collect(),
            state,
            url: Some(seen.url),
            mergeable: seen.mergeable.filter(|_| seen.is_open),
            head: Some(seen.head),
            merged_as: seen.merged_as,
            ..known.clone()
        })
    }
}

impl Context {
    pub(crate) async fn wants_pull(&self, asked: Option<bool>, project: &Project, caller: &Caller) -> Result<bool> {
        let by_user = self.config.policy(&self.launch.site.config_file)?.pr.unwrap_or(false);
        let is_wanted = asked.or(project.land.pr).unwrap_or(by_user);
        if is_wanted && asked.is_none() && !by_user {
            // A repository's own file must not send the user's token to a host of its choosing.
            let (location, settings) = locate(&self.verifier.repo, self.config.remote(), &self.config).await?;
            let problem = Problem::usage(format!(
                "ostler.toml asks for pull requests, and you have not named {} as a forge",
                location.host
            ));
            location
                .known_kind(&settings, &caller.environment)
                .ok_or(problem.hint("Give --pr or --no-pr, or add it under [forges] in config.toml."))?;
        }
        Ok(is_wanted)
    }

    /// Finds out, before anything is spent, whether a pull request can be opened. From then on the remote's branch is the base.
    pub(crate) async fn prepare_for_pull(&mut self, run: &mut Run, caller: &Caller) -> Result<()> {
        let (repo, remote, branch) = (&self.verifier.repo, self.config.remote(), &run.order.base_branch);
        let connection = Connection::open(repo, remote, &self.config, &caller.environment).await?;
        connection.forge.find_pull("ostler/none").await?;
        connection.remote().fetch(branch).await.map_err(Problem::refused)?;
        if !History::User(repo).is_ancestor(&run.order.base, &format!("refs/remotes/{remote}/{branch}")).await? {
            let problem = format!("{branch} has commits that {remote} lacks, and a pull request would publish them");
            return Err(Problem::refused(problem).hint(format!("Run `git push {remote} {branch}` first.")));
        }
        (self.launch.remote, run.pull) = (Some(remote.into()), run.pull.take().or(Some(Pull::default())));
        Ok(())
    }
}

impl Driver {
    pub(crate) async fn forge(&self, context: &Context) -> Result<Connection> {
        let environment =
            self.caller().map_or_else(|| context.launch.site.environment.clone(), |caller| caller.environment);
        let remote = context.launch.remote.as_deref().unwrap_or(context.config.remote());
        Connection::open(&context.verifier.repo, remote, &context.config, &environment).await
    }

    /// Pushes the verified change and its statement, and opens its pull request or brings that up to date. Safe to repeat.
    pub(crate) async fn open_pull(self: &Arc<Self>, context: &Context) -> Result<()> {
        let verifier = &context.verifier;
        let _turn = verifier.shared.turn_at(verifier.mirror.root().join("pull").join(self.run().proposal())).await;
        let (run, connection) = (self.run(), self.forge(context).await?);
        let mut pull = connection.look_at(&run.pull.clone().unwrap_or_default(), Duration::ZERO).await?;
        if matches!(pull.state, PullState::Merged | PullState::Closed) {
            let problem = Problem::refused(format!("the pull request is {}", name_of(pull.state)));
            self.feed(Input::Pull(pull.into()))?;
            return if run.phase == Phase::Done { Ok(()) } else { Err(problem) };
        }
        connection.remote().fetch(&run.order.base_branch).await?;
        let tip = context.base_tip(&run.order.base_branch).await?;
        let rules = Rules::at(context, &tip).await?;
        if pull.commit_for(&run.work.head).is_none() || rules.signs() && !pull.is_signed {
            pull.pushed.push((Change::of(self).await?.commit_to_push(&rules, &tip).await?, run.work.head.clone()));
            pull.is_signed = rules.signs();
            (pull.approvers, pull.results, pull.mergeable) = Default::default();
            self.feed(Input::Pull(pull.clone().into()))?;
        }
        let commit = pull.commit_for(&run.work.head).unwrap_or_default().to_owned();
        let verdict = run.verdict.as_ref().filter(|verdict| verdict.outcome == Outcome::Verified);
        if let Some(verdict) = verdict {
            let (branch, ours) =
                (format!("ostler/{}", run.proposal()), Vec::from_iter(pull.pushed.iter().map(|(commit, _)| &**commit)));
            verifier.repo.receive(&verifier.mirror, &commit, &run.order.base).await?;
            if !connection.remote().push_branch(run.proposal(), &commit, &ours).await? {
                let problem = Problem::refused(format!(
                    "{branch} on the forge has commits that are not Ostler's, and is left as it is"
                ));
                return Err(problem.hint(format!("The verified change is on your branch {}.", run.branch())));
            }
            let statement = self.statement(context, &run, verdict, &commit, None).await?;
            self.file(context, std::slice::from_ref(&statement)).await?;
            connection.push_note(context, &statement).await?;
            let spent = self
                .engine
                .proposal_runs(&run)?
                .iter()
                .fold(Default::default(), |sum: ostler_core::money::Spend, run| sum.plus(run.spend));
            let (title, body) = (defuse(&run.order.title), pull_text::body(&run, verdict, spent, &commit));
            pull.number = Some(
                connection
                    .forge
                    .offer(
                        pull.number,
                        &Draft { branch: &branch, base: &run.order.base_branch, title: &title, body: &body },
                    )
                    .await?,
            );
            self.feed(Input::Pull(pull.clone().into()))?;
            if !connection.is_team_server {
                connection
                    .forge
                    .post_status(&commit, ostler_forge::STATUS_NAME, "success", &pull_text::summary(verdict, spent))
                    .await?;
            }
        }
        self.feed(Input::Pull(connection.look_at(&pull, MERGEABILITY_WAIT).await?.into()))
    }

    /// What members have said on the pull request since the last revision, the checks that fail, and any conflict.
    pub(super) async fn feedback(self: &Arc<Self>) -> Result<Feedback> {
        let (run, context) = (self.run(), self.context().await?);
        let (connection, branch) = (self.forge(&context).await?, &run.order.base_branch);
        let pull = connection.look_at(&run.pull.clone().unwrap_or_default(), MERGEABILITY_WAIT).await?;
        self.feed(Input::Pull(pull.clone().into()))?;
        let (Some(number), Some((commit, _)), PullState::Open) = (pull.number, pull.pushed.last(), pull.state) else {
            return Err(Problem::refused(format!("the pull request is {}", name_of(pull.state))));
        };
        if pull.pushed.iter().all(|(ours, _)| Some(ours) != pull.head.as_ref()) {
            return Err(Problem::refused(
                "the pull request has commits that are not Ostler's, so a revision could not be pushed",
            ));
        }
        connection.remote().fetch(branch).await?;
        let bounded = |words: String| context.redact(&words).chars().take(REMARK_BYTES_MAX).collect::<String>();
        let (members, mut remarks) = (connection.forge.members().await?, connection.forge.remarks(number).await?);
        remarks.retain(|remark| members.contains(&remark.author) && !pull.answered.contains(&remark.id));
        remarks.truncate(REMARKS_MAX);
        let said = remarks.iter().map(|remark| {
            let place = remark.place.as_ref().map(|place| format!(" on {place}")).unwrap_or_default();
            format!("{} commented{place}: {}", remark.author, remark.text)
        });
        let failed = connection
            .forge
            .results(commit)
            .await?
            .into_iter()
            .filter(|result| result.passed == Some(false))
            .take(REMARKS_MAX);
        let failed = failed.map(|result| format!("The check `{}` fails on the forge: {}", result.name, result.detail));
        let conflict = (pull.mergeable == Some(false))
            .then(|| format!("The forge cannot merge it. Run `git merge {branch}`, and resolve any conflict."));
        let words = said.chain(failed).chain(conflict).map(bounded).collect();
        Ok(Feedback { words, answered: remarks.into_iter().map(|remark| remark.id).collect() })
    }
}

impl Change {
    /// The run's commits as the user would have made them: through the hooks, and signed.
    async fn commit_to_push(&self, rules: &Rules, tip: &str) -> Result<String> {
        let (run, mirror) = (&self.run, &self.context.verifier.mirror);
        let onto = mirror.merge_base(tip, &run.work.head).await?.unwrap_or(tip.into());
        let placed = self.shape(rules, Method::Merge, tip, (&onto, &run.work.head)).await?;
        let mut commits = rules.through_hooks(&self.context, tip, &placed).await?.map_err(Problem::refused)?;
        // A forge acts on a commit's message too.
        commits
            .iter_mut()
            .filter(|_| run.order.proposed_by.is_none())
            .for_each(|(_, message)| *message = defuse(message));
        let commit = rules
            .write(&self.context, commits)
            .await?
            .map_err(Problem::refused)?
            .remove(&placed.commit)
            .unwrap_or(placed.commit);
        mirror.keep(&run.order.id, &[&commit]).await?;
        Ok(commit)
    }

    /// The plan for merging it on the forge now, or what stands against that. There is no plan once it is merged.
    pub(super) async fn plan_on_forge(&mut self, connection: &Connection) -> Result<(Option<Plan>, Vec<Unmet>)> {
        let pull = connection.look_at(&self.run.pull.clone().unwrap_or_default(), MERGEABILITY_WAIT).await?;
        let (id, branch) = (self.run.order.id.clone(), self.run.order.base_branch.clone());
        connection.remote().fetch(&branch).await?;
        let pull = self.run.pull.insert(pull).clone();
        let refusal = |problem: &str, remedy: &str, command| {
            Ok((None, vec![Unmet::new("pull_request", problem, remedy, command)]))
        };
        match (pull.state, pull.commit_for(&self.run.work.head)) {
            (PullState::Merged, _) => return Ok((None, Vec::new())),
            (PullState::Closed, _) => return refusal("the pull request is closed", "Reopen it on the forge.", None),
            (PullState::Unopened, _) | (_, None) => {
                return refusal("it has no pull request yet", "Open one.", Some(format!("ostler publish {id}")));
            }
            (_, pushed) if pushed != pull.head.as_deref() => {
                return refusal(
                    "the pull request has commits that were not verified",
                    "Fetch its branch, and propose that.",
                    None,
                );
            }
            _ if pull.base.as_ref() != Some(&branch) => {
                return refusal(
                    &format!("the pull request is no longer for {branch}"),
                    "Change it back on the forge.",
                    None,
                );
            }
            _ => {}
        }
        let plan = plan::make(std::slice::from_ref(self), &self.context.base_tip(&branch).await?).await?;
        let unmet = plan.entries.iter().flat_map(|planned| planned.unmet.clone()).collect();
        Ok((Some(plan), unmet))
    }

    /// The policy is the same. The forge then makes the commit, and applies its own rules too.
    pub(super) async fn land_on_forge(&mut self) -> Result<()> {
        let connection = self.driver.forge(&self.context).await?;
        let (plan, unmet) = self.plan_on_forge(&connection).await?;
        let (mut pull, mut verdict, mut method) = (self.run.pull.clone().unwrap_or_default(), None, Default::default());
        self.driver.feed(Input::Pull(pull.clone().into()))?;
        if let Some(mut plan) = plan {
            plan.checked.map_or(Ok(()), |checked| queue::note_check(std::slice::from_ref(self), &checked))?;
            (verdict, method) = (plan.entries.pop().and_then(|planned| planned.verdict), plan.method);
        }
        if !unmet.is_empty() {
            self.refuse(verdict, unmet);
            return Ok(());
        }
        if let (Some(verdict), Some(number), Some(head)) = (verdict, pull.number, pull.head.clone()) {
            let placed = Placed { onto: verdict.base.clone(), commit: head.clone() };
            self.driver.feed(Input::Placing { verdict: verdict.into(), placed })?;
            let message = self.run.stamp(&defuse(&text::subject(&self.run.order.title).unwrap_or_default()));
            let merged = connection.forge.merge(number, &head, &name_of(method), &message).await;
            pull = connection.look_at(&pull, Duration::ZERO).await?;
            self.driver.feed(Input::Pull(pull.clone().into()))?;
            // The forge's state decides, since only its answer may have been lost.
            if pull.merged_as.is_none() {
                return Err(merged
                    .err()
                    .map_or_else(|| Problem::refused("the forge has not merged it"), Problem::from));
            }
            connection.remote().fetch(&self.run.order.base_branch).await?;
        }
        let commit = pull.merged_as.clone().ok_or_else(|| Problem::refused("the forge names no merge commit"))?;
        self.context.base_tip(&self.run.order.base_branch).await?;
        let tree = self.context.verifier.mirror.tree_of(&commit).await.ok();
        self.driver.feed(
            match self
                .driver
                .run()
                .verdict
                .filter(|verdict| verdict.outcome == Outcome::Verified && verdict.tree == tree)
            {
                Some(verdict) => {
                    Input::Placing { placed: Placed { onto: verdict.base.clone(), commit }, verdict: verdict.into() }
                }
                None => Input::Note("The tree that the forge merged is not one that was verified.".into()),
            },
        )?;
        queue::finish(std::slice::from_ref(self), pull.merged_as.as_slice()).await;
        Ok(())
    }
}

impl Engine {
    /// Opens a pull request for a verified run, or brings what is known of its pull request up to date.
    pub async fn publish(self: &Arc<Self>, id: &str, caller: Caller) -> Result<RunView> {
        let driver = self.driver(&self.current(id)?)?;
        let mut run = driver.run();
        let id = run.order.id.clone();
        if run.phase != Phase::Done || !run.is_settled() || run.pull.is_none() && run.landed().is_some() {
            let problem = Problem::refused(format!("run {id} is not a verified change that waits to land"));
            return Err(problem.hint(format!("`ostler show {id}` says what can be done with it.")));
        }
        self.require_winner(&run)?;
        if run.is_lane() {
            return Err(Problem::refused(format!("run {id} is a lane, and its swarm is published as a whole")));
        }
        driver.meet_to_land(caller.clone())?;
        if run.pull.is_none() {
            let mut context = driver.fresh_context().await?;
            context.prepare_for_pull(&mut run, &caller).await?;
            self.store.set_launch(&id, &serde_json::to_string(&context.launch)?)?;
            driver.set_context(context);
            driver.feed(Input::Pull(Box::default()))?;
        }
        driver.open_pull(&*driver.context().await?).await?;
        driver.view()
    }

    /// Looks at the open pull requests whose tokens are still in memory.
    pub(crate) async fn follow_pulls(self: &Arc<Self>) -> Result<()> {
        let ids: Vec<String> =
            lock(&self.callers).keys().filter(|id| !ostler_core::group::is_group_id(id)).cloned().collect();
        for id in ids {
            let driver = self.driver(&id)?;
            let run = driver.run();
            if self.successor(&run)?.is_some() {
                lock(&self.callers).remove(&id);
            } else if let Some(known) =
                run.pull.as_ref().filter(|pull| pull.state == PullState::Open && run.is_at_rest())
            {
                let seen =
                    async { driver.forge(&*driver.context().await?).await?.look_at(known, MERGEABILITY_WAIT).await }
                        .await;
                seen.into_iter().filter(|_| driver.run() == run).for_each(|seen| driver.tell(Input::Pull(seen.into())));
            }
        }
        Ok(())
    }
}
