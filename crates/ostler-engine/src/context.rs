//! Who asked, from where, and all that follows from it.

use std::path::PathBuf;

use ostler_core::run::Order;
use ostler_gateway::Upstream;
use ostler_git::{Identity, Merge, UserRepo};
use ostler_record::OnSecret;
use ostler_sandbox::{Environment, allowed_environment};
use ostler_verify::{Project, Venue, Verifier};
use serde::{Deserialize, Serialize};

use crate::agent::AgentChoice;
use crate::config::Config;
use crate::keys::Accounts;
use crate::secrets::Secrets;
use crate::{Engine, Problem, Result};

/// The process that gave a command. Its environment holds keys, so it has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Caller {
    pub directory: PathBuf,
    pub environment: Environment,
    pub config_file: PathBuf,
    pub pid: Option<u32>,
    /// Set where the call comes through an agent's credential.
    pub agent: Option<String>,
}

impl Caller {
    /// For its own words, on their way to the record.
    pub(crate) fn redact(&self, text: &str) -> String {
        let mut secrets = Secrets::default();
        secrets.gather(&self.environment, &[&self.directory]);
        secrets.redactor().redact(text)
    }

    pub(crate) fn upstreams(&self) -> Result<Vec<Upstream>> {
        Upstream::all_in(&self.environment).map_err(Problem::usage)
    }
}

/// Where and how checks run. It is stored, and holds no credential.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Site {
    pub repo: UserRepo,
    pub environment: Environment,
    pub config_file: PathBuf,
    pub identity: Identity,
    pub excludes: String,
    pub sandboxed: bool,
    pub venue: Venue,
    pub check: Option<String>,
    pub holdout: Option<PathBuf>,
    pub scope: Vec<String>,
}

/// The stored part of a run's request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub site: Site,
    pub agent: AgentChoice,
    /// Takes over when `agent` is out of quota or fails.
    pub fallback: Option<AgentChoice>,
    /// Of a governed run.
    pub cast: crate::governed::Cast,
    /// The folder that the user was in, relative to the top.
    pub subfolder: PathBuf,
    pub on_secret: OnSecret,
    pub accounts: Option<Accounts>,
    /// For a pull request: the remote whose branch is the base.
    pub remote: Option<String>,
}

/// All that driving one run takes.
pub(crate) struct Context {
    pub launch: Launch,
    pub config: Config,
    pub verifier: Verifier,
    pub upstreams: Vec<Upstream>,
    /// Set on a worker.
    pub uplink: Option<std::sync::Arc<crate::workers::Uplink>>,
}

impl Launch {
    /// The email by which git knows the caller in this run's repository.
    pub async fn person(&self, caller: &Caller) -> Result<String> {
        let mut repo = self.site.repo.clone();
        repo.meet(&caller.environment);
        Ok(repo.preferences().await?.0.email)
    }
}

impl Site {
    pub async fn of(caller: &Caller, sandboxed: bool) -> Result<Self> {
        let repo = UserRepo::discover(&caller.directory, &caller.environment).await?;
        let (identity, excludes) = repo.preferences().await?;
        let (environment, config_file) = (allowed_environment(&caller.environment, &[]), caller.config_file.clone());
        Ok(Self {
            repo,
            environment,
            config_file,
            identity,
            excludes,
            sandboxed,
            venue: Venue::default(),
            check: None,
            holdout: None,
            scope: Vec::new(),
        })
    }
}

impl Engine {
    /// `caller` brings the keys, where it is known.
    pub(crate) async fn context_for(&self, launch: Launch, caller: Option<&Caller>) -> Result<Context> {
        let config = Config::load(&launch.site.config_file)?;
        let verifier = self.verifier(&launch.site, &config, caller.unwrap_or(&Caller::default())).await?;
        let upstreams =
            caller.filter(|_| launch.accounts.is_some()).map(Caller::upstreams).transpose()?.unwrap_or_default();
        Ok(Context { launch, config, verifier, upstreams, uplink: None })
    }
}

impl Context {
    /// The base branch as it is now.
    pub async fn base_project(&self, branch: &str) -> Result<Project> {
        Ok(self.verifier.project(&self.base_tip(branch).await?).await?)
    }

    pub async fn base_tip(&self, branch: &str) -> Result<String> {
        if let Some(uplink) = &self.uplink {
            return Box::pin(uplink.base_tip()).await;
        }
        let Verifier { repo, mirror, .. } = &self.verifier;
        let gone = || {
            Problem::refused(format!("the base branch `{branch}` no longer exists"))
                .hint("Create it again to carry on.")
        };
        let folder = self.launch.remote.as_ref().map_or("heads".into(), |remote| format!("remotes/{remote}"));
        let tip = repo.tip(&format!("refs/{folder}/{branch}")).await?.ok_or_else(gone)?;
        mirror.import_base(repo, &tip).await?;
        Ok(tip)
    }

    /// `onto`, with the user's uncommitted work that the run began with. `None` if the two conflict.
    pub async fn with_users_work(&self, order: &Order, onto: &str) -> Result<Option<String>> {
        if order.start == order.base {
            return Ok(Some(onto.into()));
        }
        let merge = self.verifier.bring_onto(onto, &order.base, &order.start, "The user's work").await?;
        Ok(if let Merge::Clean { commit } = merge { Some(commit) } else { None })
    }

    pub fn admit_task(&self, task: &str) -> Result<()> {
        let is_refused = self.launch.on_secret == OnSecret::Refuse && self.verifier.redactor.redact(task) != task;
        (!is_refused)
            .then_some(())
            .ok_or_else(|| Problem::refused("the task holds a secret, and `on_secret` is \"refuse\""))
    }

    pub fn redact(&self, text: &str) -> String {
        ostler_core::text::plain(&self.verifier.redactor.redact(text))
    }
}
