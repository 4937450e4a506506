//! One stage: a fresh workspace, one agent process, and a save of whatever it left.

use std::path::Path;
use std::time::Duration;

use ostler_agents::{Launch, Setting};
use ostler_core::run::{Reason, Run};
use ostler_core::supervisor::Input;
use ostler_core::text;
use ostler_protocol::Brief;
use ostler_record::{Event, Kind, Status};
use ostler_sandbox::{read_untrusted, shell, write_within};
use ostler_verify::{Placement, Workspace};

use super::prompts::{Situation, prompt};
use super::session::{Session, rate_limited};
use super::watch::Ending;
use super::{Flow, Harness, Stop};
use crate::agent::{AgentChoice, AgentKind};
use crate::save::Saver;

pub(super) const FINDINGS_FILE: &str = "findings.json";
const SUMMARY_FILE: &str = "summary.txt";

/// The checkout itself survives a crash. Autosaves are what lets `diff` show work in progress.
const AUTOSAVE_EVERY: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    Spec,
    Build,
    Review,
}

impl Harness<'_> {
    /// Runs a stage that changes the work, and gives its summary.
    pub(super) async fn author(&self, stage: Stage, brief: &Brief) -> Flow<String> {
        Ok(self.run_stage(stage, brief).await?.1)
    }

    /// Runs a stage to its end, through any rate limit. Its work is saved whichever way it ends.
    pub(super) async fn run_stage(&self, stage: Stage, brief: &Brief) -> Flow<(Workspace, String)> {
        loop {
            let run = self.driver.run();
            let workspace = self.while_alive(self.workspace(&run, stage)).await??;
            let saver = Saver {
                verifier: &self.context.verifier,
                order: &run.order,
                checkout: &workspace.checkout,
                head: &run.work.head,
            };
            if stage != Stage::Review {
                workspace.checkout.claim(&run.order.id)?;
            }
            let ending = tokio::select! {
                ending = self.session(&run, stage, brief, &workspace) => ending,
                () = self.autosave(&saver, &run), if stage != Stage::Review => unreachable!("autosaving never ends"),
            };
            let summary = self.summary(&workspace, &run, stage);
            if stage != Stage::Review {
                let (save, note) = saver.save(matches!(ending, Ok(Ending::Finished)).then_some(&summary)).await?;
                self.driver.feed(Input::Saved(save))?;
                workspace.checkout.release()?;
                note.into_iter().for_each(|note| self.driver.tell(Input::Note(note.into())));
            }
            let (reason, detail) = match ending? {
                Ending::Finished => {
                    // A request that the agent left behind is part of what the run cost.
                    self.while_alive(self.driver.budget.idle()).await?;
                    return Ok((workspace, summary));
                }
                Ending::RateLimited { wait, detail } => {
                    drop(workspace);
                    self.wait_out(wait, &detail).await?;
                    continue;
                }
                Ending::Stopped => return Err(Stop::Told),
                Ending::Failed(words) => return Err(Stop::AgentFailed(words)),
                Ending::Killed(words) => (Reason::AgentKilled, words),
                Ending::ProviderFailed(words) => (Reason::ProviderFailed, words),
            };
            self.driver.interrupt(reason, detail);
            return Err(Stop::Told);
        }
    }

    async fn wait_out(&self, wait: Duration, detail: &str) -> Flow<()> {
        self.driver.feed(Input::Waiting(Some(rate_limited(wait, &self.context.redact(detail)))))?;
        self.while_alive(tokio::time::sleep(wait)).await?;
        Ok(self.driver.feed(Input::Waiting(None))?)
    }

    async fn workspace(&self, run: &Run, stage: Stage) -> crate::Result<Workspace> {
        self.driver.set_step(None);
        let project = self.context.base_project(&run.order.base_branch).await?;
        let draft = run.work.draft.as_deref().filter(|_| stage != Stage::Review);
        let placement = Placement {
            head: &run.work.head,
            draft,
            branch: &self.order.branch,
            base: (&project.commit, &run.order.base_branch),
        };
        Ok(self.context.verifier.workspace(&project, &placement).await?)
    }

    async fn session(&self, run: &Run, stage: Stage, brief: &Brief, workspace: &Workspace) -> Flow<Ending> {
        let (verifier, agent, stage_name) =
            (&self.context.verifier, &self.context.launch.agent, ostler_core::name_of(stage));
        let exchange = verifier.sandbox.exchange(&workspace.scratch);
        let (summary_file, findings_file) = (exchange.join(SUMMARY_FILE), exchange.join(FINDINGS_FILE));
        let prompt = prompt(&Situation {
            task: &self.order.task,
            stage,
            brief,
            checks: &self.order.test_cmd,
            base_branch: &run.order.base_branch,
            subfolder: &self.context.launch.subfolder,
            scope: &self.context.launch.site.scope,
            is_continued: run.work.draft.is_some(),
            summary_file: &summary_file,
            findings_file: &findings_file,
        });
        let session = Session::open(self.driver, self.context, &agent.name, &stage_name)?;
        session.record(vec![Event::new(Kind::Message, Status::Success, "prompt", &prompt)]);

        let mut job = workspace.job(Vec::new());
        let entrance = verifier.connect(workspace, &mut job, session.policy()).await?;
        let inside = verifier.sandbox.workspace(workspace.checkout.path());
        let launch =
            recipe(agent, &Setting { model: agent.model.as_deref(), workspace: &inside, gateway: &job.environment });
        for (path, text) in &launch.home_files {
            write_within(&workspace.scratch.home(), Path::new(path), &mut text.as_bytes(), 0o600)?;
        }
        let own = [
            ("OSTLER_STAGE", stage_name),
            ("OSTLER_SUMMARY", summary_file.display().to_string()),
            ("OSTLER_FINDINGS", findings_file.display().to_string()),
        ];
        job.environment.extend(launch.environment.into_iter().chain(own).map(|(name, value)| (name.into(), value)));
        job.argv = launch.argv;

        let ending = self.watch(verifier.sandbox.spawn(job).await?, prompt, agent, &session).await;
        drop(entrance);
        session.close()?;
        ending
    }

    async fn autosave(&self, saver: &Saver<'_>, run: &Run) {
        let mut last = run.work.draft.clone().unwrap_or_else(|| run.work.head.clone());
        loop {
            tokio::time::sleep(AUTOSAVE_EVERY).await;
            // Files change under it, so it can fail. The save at the end does not depend on it.
            if let Ok(Some(save)) = saver.autosave(&last).await {
                last = save.draft.clone().unwrap_or(last);
                self.driver.tell(Input::Saved(save));
            }
        }
    }

    /// The agent's own line, made fit for a commit subject, or else the task's.
    fn summary(&self, workspace: &Workspace, run: &Run, stage: Stage) -> String {
        let written = read_untrusted(&workspace.scratch.exchange().join(SUMMARY_FILE), 16 << 10).unwrap_or_default();
        let fallback = format!("{}{}", if stage == Stage::Spec { "Add tests: " } else { "" }, run.order.title);
        text::subject(&self.context.verifier.redactor.redact(&written)).or(text::subject(&fallback)).unwrap_or_default()
    }
}

fn recipe(agent: &AgentChoice, setting: &Setting<'_>) -> Launch {
    match (&agent.kind, agent.built_in()) {
        (AgentKind::Command(script), _) => {
            let environment = agent.model.iter().map(|model| ("OSTLER_MODEL", model.clone())).collect();
            Launch { argv: shell(script), environment, ..Launch::default() }
        }
        (AgentKind::BuiltIn, known) => known.map(|agent| agent.launch(setting)).unwrap_or_default(),
    }
}
