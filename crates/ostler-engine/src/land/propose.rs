//! A person's own change as a proposal: verified, judged and landed like an agent's.

use std::sync::Arc;

use ostler_core::run::{Order, Run};
use ostler_core::text;
use ostler_git::History;
use ostler_store::Intent;
use serde::{Deserialize, Serialize};

use crate::agent::AgentChoice;
use crate::check::{resolve, usual_base};
use crate::config::Config;
use crate::context::{Context, Launch, Site};
use crate::submit::check_command;
use crate::{Caller, CheckRequest, Engine, Problem, Result, RunView, now};

#[derive(Clone, Serialize, Deserialize)]
pub struct ProposeRequest {
    pub id: Option<String>,
    pub change: CheckRequest,
    pub land: bool,
    pub pr: Option<bool>,
}

impl Engine {
    pub async fn propose(self: &Arc<Self>, request: ProposeRequest) -> Result<RunView> {
        if let Some(id) = request.id.as_deref().map(|id| self.store.run_created_by(id)).transpose()?.flatten() {
            return self.show(&id);
        }
        let CheckRequest { caller, revision, base, check, holdout, scope, no_sandbox } = request.change;
        ostler_verify::compile_globs(&scope)?;
        let site = Site { check: check_command(check.as_deref())?, scope, ..Site::of(&caller, !no_sandbox).await? };
        let head = resolve(&site.repo, revision.as_deref().unwrap_or("HEAD")).await?;
        let branch = match base {
            Some(branch) => branch,
            None => usual_base(&site.repo, &head).await?,
        };
        let mut context = self.persons_context(site, &branch, &caller).await?;
        let (tip, verifier) = (context.base_tip(&branch).await?, &context.verifier);
        verifier.mirror.import_candidate(&verifier.repo, &head).await?;
        let base = verifier.mirror.merge_base(&tip, &head).await?.filter(|base| *base != head);
        let base = base.ok_or_else(|| {
            Problem::usage(format!("that commit adds nothing to {branch}, or shares no history with it"))
        })?;
        if let Some(folder) = holdout {
            context.launch.site.holdout =
                Some(self.take_holdout(&caller.directory.join(folder), verifier, &head).await?);
        }
        let title = History::Copy(&verifier.mirror).commit(&head).await?.subject().into();
        let order = Order { title, base_branch: branch, base, land: request.land, ..Order::default() };
        let pr = context.wants_pull(request.pr, &verifier.project(&tip).await?, &caller).await?;
        let run = context.proposal(order, head);
        self.start_proposal(context, run, pr, request.id, caller).await
    }

    pub(crate) async fn persons_context(&self, mut site: Site, branch: &str, caller: &Caller) -> Result<Context> {
        if let Some(tip) = site.repo.tip(&format!("refs/heads/{branch}")).await? {
            self.place(&mut site, &tip).await?;
        }
        let config = Config::load(&caller.config_file)?;
        let (verifier, on_secret) = (self.verifier(&site, &config, caller).await?, config.record.on_secret);
        let launch = Launch {
            site,
            agent: AgentChoice::none(),
            fallback: None,
            cast: Default::default(),
            subfolder: Default::default(),
            on_secret,
            accounts: None,
            remote: None,
        };
        Ok(Context { launch, config, verifier, upstreams: Vec::new(), uplink: None })
    }

    pub(super) async fn start_proposal(
        self: &Arc<Self>,
        mut context: Context,
        mut run: Run,
        pr: bool,
        request: Option<String>,
        caller: Caller,
    ) -> Result<RunView> {
        if let Some(agent) = self.agent_behind(&caller)? {
            (run.order.proposed_by, run.order.started_by) = (Some(agent.clone()), Some(agent));
        }
        if pr {
            context.prepare_for_pull(&mut run, &caller).await?;
        }
        let intent = Intent { request, task: run.order.title.clone(), launch: serde_json::to_string(&context.launch)? };
        self.start_run(run, &intent, Some(caller), |driver| drop(driver.set_context(context)))?.view()
    }
}

impl Context {
    pub(crate) fn proposal(&self, order: Order, head: String) -> Run {
        let site = &self.launch.site;
        let order = Order {
            created_at: now(),
            title: text::first_line(&self.redact(&order.title), 200).unwrap_or_default(),
            repo: site.repo.git_dir.display().to_string(),
            start: order.base.clone(),
            agent: self.launch.agent.name.clone(),
            sandboxed: site.sandboxed,
            proposed_by: Some(site.identity.email.clone()),
            ..order
        };
        Run::proposed(order, self.config.caps(), head)
    }
}
