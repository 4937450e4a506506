//! Whether this machine and this repository are ready for a run.

use std::sync::Arc;

use ostler_agents::AGENTS;
use ostler_sandbox::{Backend, Unconfined};
use serde::{Deserialize, Serialize};

use crate::agent::{AgentKind, Available};
use crate::config::Config;
use crate::context::Site;
use crate::{Caller, Engine, Problem, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    /// Some runs cannot start, or lack something.
    Warning,
    /// No run can start.
    Failed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub name: String,
    pub status: Health,
    pub detail: String,
    pub fix: Option<String>,
}

pub(crate) fn diagnose(name: &str, when_wrong: Health, finding: Result<String>) -> Diagnosis {
    match finding {
        Ok(detail) => Diagnosis { name: name.into(), status: Health::Ok, detail, fix: None },
        Err(problem) => Diagnosis { name: name.into(), status: when_wrong, detail: problem.message, fix: problem.hint },
    }
}

impl Engine {
    pub async fn doctor(&self, caller: &Caller) -> Vec<Diagnosis> {
        let config = Config::load(&caller.config_file);
        let file = caller.config_file.display();
        let read =
            if caller.config_file.exists() { file.to_string() } else { format!("defaults, since there is no {file}") };
        let mut site = self.site_at_head(caller).await;
        let venue = site.as_ref().map(|(site, _)| site.venue.clone()).unwrap_or_default();
        let backend = self.backend(&caller.environment, &venue, config.as_ref().unwrap_or(&Config::default())).await;
        site.iter_mut().for_each(|(site, _)| site.sandboxed = backend.is_ok());
        let mut found = vec![
            diagnose("git", Health::Failed, git_version().await),
            diagnose(
                "sandbox",
                Health::Failed,
                backend.as_ref().map(|backend| backend.describe()).map_err(Clone::clone),
            ),
            diagnose("state", Health::Failed, self.ensure_space().map(|()| self.home.display().to_string())),
            diagnose("config", Health::Failed, config.as_ref().map(|_| read).map_err(Clone::clone)),
        ];
        let config = config.unwrap_or_default();
        let limits = config.sandbox.limits();
        let in_force = format!(
            "each sandbox: {} MiB of memory, {} processes and {} MiB of disk, watched by its init process; 128 MiB of output is kept",
            limits.memory_mib, limits.processes, limits.disk_mib
        );
        found.push(diagnose("limits", Health::Warning, Ok(in_force)));
        found.extend(self.diagnose_agents(caller, &config, backend.unwrap_or(Arc::new(Unconfined))));
        found.push(diagnose(
            "checks",
            Health::Warning,
            async { self.describe_checks(site?, caller, &config).await }.await,
        ));
        found
    }

    fn diagnose_agents(&self, caller: &Caller, config: &Config, backend: Arc<dyn Backend>) -> Vec<Diagnosis> {
        let sandbox = self.sandbox_for(caller, config, backend);
        let diagnose_one = |agent: &&dyn ostler_agents::Agent| {
            let ready = caller.upstreams().and_then(|upstreams| {
                Available { home: &self.home, config, sandbox: &sandbox, upstreams: &upstreams }.can_start(*agent)
            });
            let describe = |kind| {
                let account = if kind == AgentKind::Subscribed { "its subscription" } else { "an API key" };
                format!("{}, with {account}", sandbox.which(agent.name()).unwrap_or_default().display())
            };
            diagnose(agent.name(), Health::Warning, ready.map(describe))
        };
        AGENTS.iter().map(diagnose_one).collect()
    }

    pub(crate) async fn site_at_head(&self, caller: &Caller) -> Result<(Site, String)> {
        let mut site = Site::of(caller, false).await?;
        let head =
            site.repo.resolve("HEAD").await?.ok_or_else(|| Problem::usage("this repository has no commit yet"))?;
        self.place(&mut site, &head).await.map(|()| (site, head))
    }

    async fn describe_checks(&self, (site, head): (Site, String), caller: &Caller, config: &Config) -> Result<String> {
        let verifier = self.verifier(&site, config, caller).await?;
        let project = verifier.project(&head).await?;
        let programs = project
            .checks
            .iter()
            .map(|check| &check.run)
            .chain(&project.setup)
            .filter_map(|command| command.split(' ').next());
        let is_tool = |program: &&str| ["cargo", "npm", "pnpm", "yarn", "python3", "go", "make"].contains(program);
        if let Some(program) = programs.filter(is_tool).find(|program| verifier.sandbox.which(program).is_none()) {
            return Err(Problem::usage(format!("they need `{program}`, which is not on PATH"))
                .hint("Install it, or add its folder to PATH."));
        }
        let commands: Vec<String> = project.checks.iter().map(|check| format!("`{}`", check.run)).collect();
        let setup = project.setup.map(|setup| format!(", after `{setup}`")).unwrap_or_default();
        Ok(format!(
            "{}{setup} ({})",
            commands.join(", "),
            if project.checks_detected { "detected" } else { "from ostler.toml" }
        ))
    }
}

pub(crate) async fn git_version() -> Result<String> {
    let (version, (least_major, least_minor)) = (ostler_git::version().await?, ostler_git::VERSION_MIN);
    let found = format!("{}.{}", version.0, version.1);
    match version >= ostler_git::VERSION_MIN {
        true => Ok(found),
        false => Err(Problem::refused(format!("git {found} is too old"))
            .hint(format!("Install git {least_major}.{least_minor} or later."))),
    }
}
