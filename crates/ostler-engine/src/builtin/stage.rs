//! One stage: a fresh workspace, as many agent sessions as it takes, and a save after each.

use std::time::Duration;

use ostler_core::governed::Role;
use ostler_core::run::{Reason, Run, WaitCause, Waiting};
use ostler_core::supervisor::Input;
use ostler_core::text;
use ostler_protocol::Brief;
use ostler_sandbox::read_untrusted;
use ostler_verify::{Placement, Workspace};
use tokio::sync::OwnedMutexGuard;

use super::launch::Sitting;
use super::watch::Ending;
use super::{Flow, Harness, Stop};
use crate::login::{Login, SoftMeter};
use crate::save::Saver;
use crate::session::{Session, rate_limited};

pub(super) const FINDINGS_FILE: &str = "findings.json";
pub(super) const SUMMARY_FILE: &str = "summary.txt";

/// The checkout itself survives a crash. Autosaves are what lets `diff` show work in progress.
const AUTOSAVE_EVERY: Duration = Duration::from_secs(15);

/// Covers a daily quota. After this a person should decide.
const RATE_LIMIT_WAIT_MAX: Duration = Duration::from_secs(25 * 60 * 60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Stage {
    Spec,
    Build,
    Review,
    Plan,
    PlanReview,
    Validate,
    Split,
}

impl Stage {
    /// Its work is kept. Any other has a copy that is thrown away.
    pub fn is_author(self) -> bool {
        matches!(self, Self::Spec | Self::Build | Self::Plan)
    }

    /// The variable that names the file for its answer, and that file's name.
    pub fn product(self) -> (&'static str, &'static str) {
        if matches!(self, Self::Plan | Self::Split) {
            ("OSTLER_PLAN", "plan.toml")
        } else {
            ("OSTLER_FINDINGS", FINDINGS_FILE)
        }
    }

    fn role(self) -> Role {
        match self {
            Self::Spec | Self::Plan | Self::Split => Role::Planner,
            Self::PlanReview => Role::PlanReviewer,
            Self::Build => Role::Author,
            Self::Validate => Role::Validator,
            Self::Review => Role::Reviewer,
        }
    }
}

impl Harness<'_> {
    /// Runs a stage to its end, and gives its workspace and its summary. Its work is saved whichever way it ends.
    pub(super) async fn run_stage(&self, stage: Stage, brief: &Brief) -> Flow<(Workspace, String)> {
        loop {
            let (run, launch) = (self.driver.run(), self.driver.engine.launch(&self.order.unit_id)?);
            let agent = launch.cast.get(&stage.role()).unwrap_or(&launch.agent);
            let login = agent.login(&self.driver.engine.home);
            let _turn = self.take_turn_at(login.as_ref()).await?;
            let workspace = self.while_alive(self.workspace(&run, stage)).await??;
            let mut sitting = Sitting {
                stage,
                brief,
                workspace: &workspace,
                agent,
                has_fallback: launch.fallback.is_some(),
                meter: login.map(SoftMeter::new),
                agents_session: None,
                steering_given: 0,
                last_words: None,
            };
            let (reason, detail) = match (self.sit(&mut sitting).await?, &launch.fallback) {
                (Ending::Finished, _) => {
                    // A request that the agent left behind is part of what the run cost.
                    self.while_alive(self.driver.budget.idle()).await?;
                    if stage == Stage::Build && self.driver.run().work == run.work && run.work.draft.is_none() {
                        let words = sitting
                            .last_words
                            .map(|words| format!(" It said: {}", text::tail(&self.context.redact(&words), 600)));
                        self.driver.tell(Input::Note(format!(
                            "In attempt {} the agent changed nothing.{}",
                            run.attempts,
                            words.unwrap_or_default()
                        )));
                    }
                    let summary = self.summary(&workspace, &run, stage);
                    return Ok((workspace, summary));
                }
                (Ending::Stopped | Ending::Steered, _) => return Err(Stop::Told),
                (
                    Ending::Failed(words)
                    | Ending::Killed(words)
                    | Ending::ProviderFailed(words)
                    | Ending::RateLimited { detail: words, .. },
                    Some(other),
                ) => {
                    let why =
                        text::first_line(&self.context.redact(&words).replace('\n', ": "), 300).unwrap_or_default();
                    self.driver
                        .tell(Input::Note(format!("{} takes over from {}: {why}", other.name, launch.agent.name)));
                    self.driver.hand_to(other.clone())?;
                    continue;
                }
                (Ending::Failed(words), None) => return Err(Stop::AgentFailed(words)),
                (Ending::Killed(words), None) => (Reason::AgentKilled, words),
                (Ending::ProviderFailed(words) | Ending::RateLimited { detail: words, .. }, None) => {
                    (Reason::ProviderFailed, words)
                }
            };
            self.driver.interrupt(reason, detail);
            return Err(Stop::Told);
        }
    }

    /// One agent's sessions in one workspace. It carries on there after a person's message or a rate limit.
    async fn sit(&self, sitting: &mut Sitting<'_>) -> Flow<Ending> {
        let mut waited = Duration::ZERO;
        let (workspace, is_author) = (sitting.workspace, sitting.stage.is_author());
        loop {
            let run = self.driver.run();
            let saver = Saver { context: self.context, run: &run, checkout: &workspace.checkout };
            if is_author {
                workspace.checkout.claim(&run.order.id)?;
            }
            let session =
                Session::open(self.driver, self.context, &sitting.agent.name, &ostler_core::name_of(sitting.stage))?;
            if run.governance.is_some() {
                session.seat(sitting.stage.role())?;
            }
            let ending = tokio::select! {
                ending = self.session(&run, sitting, &session) => ending,
                () = self.autosave(&saver, &run), if is_author => unreachable!("autosaving never ends"),
            };
            let has_finished = matches!(ending, Ok(Ending::Finished));
            let saved = async {
                let summary = has_finished.then(|| self.summary(workspace, &run, sitting.stage));
                let (save, note) = saver.save(summary.as_deref()).await?;
                self.driver.take_save(self.context, &session, save, has_finished).await?;
                note.into_iter().for_each(|note| self.driver.tell(Input::Note(note.into())));
                crate::Result::Ok(workspace.checkout.release()?)
            };
            let saved = if is_author { saved.await } else { Ok(()) };
            session.close(has_finished).and(saved)?;
            match ending? {
                Ending::Steered => {}
                Ending::RateLimited { wait, detail }
                    if !sitting.has_fallback && waited + wait <= RATE_LIMIT_WAIT_MAX =>
                {
                    waited += wait;
                    self.wait_for(rate_limited(wait, &self.context.redact(&detail)), tokio::time::sleep(wait)).await?;
                }
                ending => return Ok(ending),
            }
        }
    }

    async fn take_turn_at(&self, login: Option<&Login>) -> Flow<Option<OwnedMutexGuard<()>>> {
        let Some(login) = login else { return Ok(None) };
        let mut turn = std::pin::pin!(self.driver.engine.shared.turn_at(login.folder.clone()));
        let turn = match futures_util::FutureExt::now_or_never(&mut turn) {
            Some(turn) => turn,
            None => {
                let detail = format!("another run is using the {} login", login.agent);
                self.wait_for(Waiting { cause: WaitCause::LoginInUse, detail, until: None }, turn).await?
            }
        };
        if !login.exists() {
            return Err(crate::Problem::refused(format!(
                "{0} is signed out; run `ostler login --agent {0}`",
                login.agent
            ))
            .into());
        }
        login.clear()?;
        self.driver.feed(Input::Unmetered)?;
        let note = "On a subscription the caps are soft, and the cost is an estimate at API prices, read from the agent's transcript.";
        self.driver.tell(Input::Note(note.into()));
        Ok(Some(turn))
    }

    /// A visible wait, with the run's clocks stopped.
    async fn wait_for<T>(&self, waiting: Waiting, until: impl Future<Output = T>) -> Flow<T> {
        self.driver.feed(Input::Waiting(Some(waiting)))?;
        let value = self.while_alive(until).await?;
        self.driver.feed(Input::Waiting(None))?;
        Ok(value)
    }

    async fn workspace(&self, run: &Run, stage: Stage) -> crate::Result<Workspace> {
        self.driver.set_step(None);
        let project = self.context.base_project(&run.order.base_branch).await?;
        let draft = run.work.draft.as_deref().filter(|_| stage.is_author());
        let placement = Placement {
            head: &run.work.head,
            draft,
            aside: &run.work.aside,
            branch: &self.order.branch,
            base: (&project.commit, &run.order.base_branch),
        };
        Ok(self.context.verifier.workspace(&project, &placement).await?)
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
        let fallback = format!("{}{}", if stage != Stage::Build { "Add tests: " } else { "" }, run.order.title);
        text::subject(&self.context.verifier.redactor.redact(&written)).or(text::subject(&fallback)).unwrap_or_default()
    }
}
