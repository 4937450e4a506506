//! The governed tier outside its stages: casting the roles, a person's two decisions, and what an audit reads.

mod artifacts;
mod export;
mod receipt;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use artifacts::{Artifact, ArtifactPage};
pub use export::Exported;
use ostler_core::governed::{ATTEMPTS_MAX, Casting, Governance, Plan, Role, Waiver};
use ostler_core::run::Run;
use ostler_core::supervisor::Command;
use ostler_core::{name_of, text};
use ostler_verify::{compile_globs, parse_toml};
pub(crate) use receipt::is_export;
use serde::{Deserialize, Serialize};

use crate::agent::{AgentChoice, AgentKind, AgentRequest, Available};
use crate::context::Launch;
use crate::record::Extent;
use crate::{Caller, Engine, Problem, Result, RunRequest};

pub(crate) type Cast = BTreeMap<Role, AgentChoice>;

/// What only a governed run takes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GovernedRequest {
    /// A file's name, and its text.
    pub plan: Option<(String, String)>,
    pub validator: Option<AgentRequest>,
    /// Of the plan, and of the work.
    pub reviewer: Option<AgentRequest>,
    /// Why reviewers may share a provider with the work that they judge.
    pub same_provider: Option<String>,
    pub step: bool,
}

/// An error names the line or the key.
pub(crate) fn parse_plan(name: &str, text: &str) -> Result<Plan> {
    let fault = |fault: String| Problem::usage(format!("{name}: {fault}"));
    (text.len() <= Plan::BYTES_MAX).then_some(()).ok_or_else(|| fault("it is longer than 128 KiB".into()))?;
    let plan: Plan = parse_toml(name, text.replace("\r\n", "\n").as_bytes())?;
    compile_globs(&[&plan.files[..], &plan.tests].concat()).map_err(|error| fault(error.to_string()))?;
    plan.fault().map_or(Ok(plan), |why| Err(fault(why)))
}

pub fn plan_text(plan: &Plan) -> String {
    toml::to_string_pretty(plan).unwrap_or_default()
}

impl AgentChoice {
    pub(crate) fn casting(&self) -> Casting {
        let script = match &self.kind {
            AgentKind::Command(script) | AgentKind::Acp(script) => Some(ostler_core::sha256(script)),
            _ => None,
        };
        Casting { agent: Some(self.name.clone()), model: self.model.clone(), effort: self.effort.clone(), script }
    }

    /// Known beforehand only for an agent that has just one.
    pub(crate) fn provider(&self) -> Option<&'static str> {
        if let [only] = self.built_in()?.providers() { Some(only.name()) } else { None }
    }
}

impl RunRequest {
    /// Refuses, before anything is spent, what could never be accepted.
    pub(crate) fn govern(&self, available: &Available<'_>, person: Option<&str>) -> Result<(Governance, Cast)> {
        let GovernedRequest { plan, validator, reviewer, same_provider, step } = &self.governed;
        let excluded = [
            ("--quick", self.quick),
            ("--harness", self.harness.is_some()),
            ("--fallback", self.fallback.is_some()),
            ("--no-sandbox", self.no_sandbox),
            ("--include-dirty", self.include_dirty),
            ("--rounds", self.rounds.is_some_and(|rounds| rounds != 1)),
            ("more than three attempts", self.caps.attempts > Some(ATTEMPTS_MAX)),
        ];
        if let Some((flag, _)) = excluded.into_iter().find(|(_, is_given)| *is_given) {
            return Err(Problem::usage(format!("a governed run cannot have {flag}")));
        }
        let plan = plan.as_ref().map(|(name, text)| parse_plan(name, text)).transpose()?;
        let choose = |role: Role, flag: Option<&AgentRequest>| {
            let Casting { agent, model, effort, .. } =
                plan.as_ref().and_then(|plan| plan.roles.get(&role)).cloned().unwrap_or_default();
            let planned = match agent.as_deref() {
                Some("command") => AgentRequest { model, effort, command: self.agent.command.clone(), name: agent },
                _ => AgentRequest { name: agent, model, effort, command: None },
            };
            let asked = flag.cloned().unwrap_or_default().or(planned);
            Some(asked).filter(|asked| *asked != AgentRequest::default())
        };
        let author = available.choose(&choose(Role::Author, Some(&self.agent)).unwrap_or_default())?;
        let of_another_provider = || {
            let names = ostler_agents::AGENTS.iter().map(|agent| AgentRequest::named(agent.name()));
            let mut able = names.filter_map(|request| available.choose(&request).ok());
            able.find(|other| other.provider().zip(author.provider()).is_some_and(|(one, other)| one != other))
        };
        let cast = |role, flag, otherwise: &AgentChoice| match choose(role, flag) {
            Some(asked) if asked.name.is_some() || asked.command.is_some() => available.choose(&asked),
            Some(asked) => otherwise.clone().tuned(&asked),
            None => Ok(otherwise.clone()),
        };
        let judge = cast(Role::Reviewer, reviewer.as_ref(), &of_another_provider().unwrap_or(author.clone()))?;
        let roles = Cast::from([
            (Role::Planner, cast(Role::Planner, None, &author)?),
            (Role::PlanReviewer, cast(Role::PlanReviewer, reviewer.as_ref(), &judge)?),
            (Role::Validator, cast(Role::Validator, validator.as_ref(), &judge)?),
            (Role::Reviewer, judge),
            (Role::Author, author),
        ]);
        let waiver = same_provider.as_deref().map(|reason| waiver(person, reason)).transpose()?;
        for (maker, judge) in [(Role::Author, Role::Reviewer), (Role::Planner, Role::PlanReviewer)] {
            let shared = roles[&maker].provider().filter(|provider| roles[&judge].provider() == Some(provider));
            if let Some(shared) = shared.filter(|_| waiver.is_none()) {
                let [maker, judge] = [maker, judge].map(|role| name_of(role).replace('_', " "));
                return Err(Problem::refused(format!("the {maker} and the {judge} would both use {shared}")).hint(
                    "Name an agent of another provider with `--reviewer`, or waive this with `--same-provider REASON`.",
                ));
            }
        }
        Ok((Governance { is_given: plan.is_some(), plan, waiver, is_stepped: *step, ..Governance::default() }, roles))
    }
}

fn waiver(person: Option<&str>, reason: &str) -> Result<Waiver> {
    let by = person.ok_or_else(|| Problem::refused("only a person can waive a condition"))?.into();
    let reason = text::first_line(&reason.replace('\n', " "), 1000);
    Ok(Waiver { by, reason: reason.ok_or_else(|| Problem::usage("a waiver needs a reason"))? })
}

impl Engine {
    /// Fills in what no client may say for itself: who decides, and whether the record verifies.
    pub(crate) async fn vouch(
        self: &Arc<Self>,
        run: &Run,
        launch: &Launch,
        command: Command,
        caller: &Caller,
    ) -> Result<Command> {
        let person = launch.person(caller);
        Ok(match command {
            Command::Authorise { digest, .. } => Command::Authorise { digest, by: person.await? },
            Command::Waive(asked) => Command::Waive(waiver(Some(&person.await?), &caller.redact(&asked.reason))?),
            Command::Ship | Command::Accept { .. } if run.governance.is_some() => {
                Command::Accept { by: person.await?, record_faults: self.record_faults(run, caller).await? }
            }
            command => command,
        })
    }

    /// Over all the runs of its proposal.
    async fn record_faults(&self, run: &Run, caller: &Caller) -> Result<Vec<String>> {
        let (runs, archive, caller) = (self.proposal_runs(run)?, self.archive()?, caller.clone());
        let check = async move {
            let mut faults = Vec::new();
            for run in runs {
                let found = archive.verify(Some(&run.order.id), None, Extent::Whole, &caller).await?.faults;
                faults.extend(found.iter().take(5).map(|fault| format!("{}: {}", fault.chain, fault.detail)));
            }
            Ok(faults)
        };
        crate::off_the_runtime(check).await
    }
}
