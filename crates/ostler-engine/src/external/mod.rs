//! A third-party harness: a child process on standard input and output, wholly inside one sandbox.
//!
//! Its checks and reviews are claims. What it delivers is verified like any other work.

mod desk;
mod registry;

use std::sync::Arc;
use std::time::Duration;

use ostler_core::run::{Reason, Save};
use ostler_core::supervisor::Input;
use ostler_core::text;
use ostler_protocol::{Delivery, Inbound, Observation, Request, UnitEvent, UnitOutcome, UnitResult};
use ostler_record::{Event, Kind, Status};
use ostler_sandbox::Process;
use ostler_verify::{Placement, Verifier};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

pub(crate) use self::desk::Desk;
pub use self::registry::HarnessState;
use crate::context::Context;
use crate::driver::{Driver, Ears};
use crate::session::Session;
use crate::{Problem, Result};

/// How long a harness may take to exit, once it is told to stop or has sent its result.
const GRACE: Duration = Duration::from_secs(5);
const TEXT_BYTES_MAX: usize = 4000;

struct Conversation<'a> {
    driver: &'a Arc<Driver>,
    context: &'a Arc<Context>,
    ears: &'a Ears,
    desk: &'a Desk<'a>,
    session: Arc<Session>,
    result: Option<UnitResult>,
    last_words: String,
    /// It has logged something since the last pulse. Standard error does not count.
    has_spoken: bool,
}

pub(crate) async fn run(
    driver: &Arc<Driver>,
    context: &Arc<Context>,
    command: &str,
    ears: &Ears,
    orders: mpsc::UnboundedReceiver<String>,
) -> Result<()> {
    commit_draft(driver, context).await?;
    let (run, verifier) = (driver.run(), &context.verifier);
    let set_out = async {
        if let Some(unrunnable) = driver.prepare().await? {
            return driver.feed(Input::Prepared(Some(Box::new(unrunnable)))).map(|()| None);
        }
        let (project, branch) = (context.base_project(&run.order.base_branch).await?, run.branch());
        let (work, base) = (&run.work, (&*project.commit, &*run.order.base_branch));
        let placement =
            Placement { head: &work.head, draft: work.draft.as_deref(), aside: &work.aside, branch: &branch, base };
        Ok(Some(verifier.workspace(&project, &placement).await?))
    };
    let Some(workspace) = ears.stopped.run_until_cancelled(set_out).await.transpose()?.flatten() else { return Ok(()) };
    let desk = Desk::open(context, &run.order.id, &workspace.checkout)?;
    desk.note_as_given(&run)?;
    workspace.checkout.claim(&run.order.id)?;
    ears.set_url(verifier.sandbox.workspace(workspace.checkout.path()).display().to_string());

    let session = Session::open(driver, context, &run.order.agent, "harness")?;
    let mut job = desk.job(&workspace, command);
    let entrance = verifier.connect(&workspace, &mut job, session.policy()).await?;
    let process = verifier.sandbox.spawn(job).await?;
    driver.feed(Input::Launched)?;
    let mut conversation = Conversation {
        driver,
        context,
        ears,
        desk: &desk,
        session,
        result: None,
        last_words: String::new(),
        has_spoken: false,
    };
    let followed = conversation.follow(process, orders).await;
    drop(entrance);
    let collected = conversation.collect().await;
    conversation.session.close(conversation.result.is_some()).and(collected)?;
    workspace.checkout.release()?;
    desk.clear()?;
    followed
}

/// A harness that clones the checkout gets only what is committed.
async fn commit_draft(driver: &Arc<Driver>, context: &Context) -> Result<()> {
    let (run, Verifier { mirror, identity, .. }) = (driver.run(), &context.verifier);
    let Some(draft) = &run.work.draft else { return Ok(()) };
    let subject = text::subject(&run.order.title).unwrap_or_default();
    let head = mirror.commit(&mirror.tree_of(draft).await?, &[&run.work.head], &subject, identity).await?;
    mirror.keep(&run.order.id, &[&head]).await?;
    driver.feed(Input::Saved(Save { head, draft: None, ..run.work }))
}

impl Conversation<'_> {
    async fn follow(&mut self, mut process: Process, mut orders: mpsc::UnboundedReceiver<String>) -> Result<()> {
        let ((mut stdout, mut stderr), mut stdin) = (process.output(), process.stdin());
        let (ears, desk, driver) = (self.ears, self.desk, self.driver);
        let speak = async move {
            while let Some(line) = orders.recv().await {
                if line.contains("\"edited_test_files\"") {
                    desk.bring_in_edits(&driver.run()).await?;
                }
                // A harness that has stopped listening shows in what it does next.
                let _ = stdin.write_all(format!("{line}\n").as_bytes()).await;
            }
            drop(stdin);
            std::future::pending::<Result<()>>().await
        };
        let overstay = async {
            ears.stopped.cancelled().await;
            tokio::time::sleep(GRACE).await;
        };
        let (mut open, mut pulse, mut alarms) =
            ([true; 2], tokio::time::interval(Duration::from_millis(500)), self.session.alarm.subscribe());
        let listen = async {
            while open != [false; 2] {
                tokio::select! {
                    line = stdout.next(), if open[0] => match line {
                        Some(line) => self.hear(&line.text).await?,
                        None => open[0] = false,
                    },
                    line = stderr.next(), if open[1] => match line {
                        Some(line) => self.record("stderr", &line.text),
                        None => open[1] = false,
                    },
                    _ = pulse.tick() => {
                        if std::mem::take(&mut self.has_spoken) || driver.budget.is_busy() || self.session.take_activity() {
                            driver.keep_alive();
                        } else {
                            // Stores the time used, which a crash would otherwise refund.
                            driver.tell(Input::Tick);
                        }
                    }
                    Ok(()) = alarms.changed() => {
                        let alarm = alarms.borrow().clone();
                        alarm.into_iter().for_each(|alarm| driver.interrupt(Reason::ProviderFailed, self.context.redact(alarm.words())));
                    }
                }
            }
            Ok(())
        };
        let heard = tokio::select! {
            heard = listen => heard,
            spoken = speak => spoken,
            () = overstay => Ok(()),
        };
        let exit = if open == [false; 2] { Some(process.wait().await?) } else { None };
        process.kill();
        process.wait().await?;
        if let Some(exit) = exit.filter(|_| self.result.is_none() && !ears.stopped.is_cancelled()) {
            let detail = format!("the harness exited without a result (exit status {})\n{}", exit.0, self.last_words);
            let has_started = self.driver.run().has_started_harness();
            self.driver.tell(Input::ExitStatus(exit.0));
            self.driver
                .interrupt(if has_started { Reason::HarnessLost } else { Reason::HarnessFailed }, detail.trim_end());
        }
        heard
    }

    fn record(&mut self, name: &str, line: &str) {
        let words = self.bounded(line);
        self.session.record(vec![Event::new(Kind::Custom, Status::Success, name, line)]);
        self.last_words = text::tail(&format!("{}\n{words}", self.last_words), TEXT_BYTES_MAX / 2);
        self.driver.set_step(text::first_line(&words, 100));
    }

    fn bounded(&self, text: &str) -> String {
        let redacted = self.context.redact(text);
        redacted[..redacted.floor_char_boundary(TEXT_BYTES_MAX)].into()
    }

    /// The harness's words are redacted and bounded before the supervisor keeps any of them.
    async fn hear(&mut self, line: &str) -> Result<()> {
        let Some(mut message) = self.ears.classify(self.driver, self.context, line) else { return Ok(()) };
        match &mut message {
            Inbound::Event(UnitEvent::Log { line, .. } | UnitEvent::Artifact { reference: line, .. }) => {
                self.record("log", line);
                self.has_spoken = true;
                return Ok(());
            }
            Inbound::Event(UnitEvent::Error { detail, .. }) => {
                self.record("error", detail);
                self.has_spoken = true;
                return Ok(());
            }
            Inbound::Event(UnitEvent::Finding(finding)) => {
                (finding.title, finding.file) =
                    (self.bounded(&finding.title), finding.file.as_deref().map(|file| self.bounded(file)));
            }
            // Files are frozen only while the harness is blocked at the gate.
            Inbound::Event(UnitEvent::Observed { observation: Observation::OracleFrozen { test_files, .. } }) => {
                test_files.clear()
            }
            Inbound::Request { request: Request::Gate(gate), .. } => {
                gate.summary = self.bounded(&gate.summary);
                self.driver.feed(Input::Saved(self.desk.snapshot(&self.driver.run()).await?))?;
            }
            Inbound::Result(result) => {
                result.failure.iter_mut().for_each(|failure| failure.detail = self.bounded(&failure.detail));
                self.result = Some(result.clone());
            }
            _ => {}
        }
        self.driver.tell(Input::Message(message));
        Ok(())
    }

    /// Takes the bundle that the harness delivered, or else saves whatever it left.
    async fn collect(&self) -> Result<()> {
        let run = self.driver.run();
        let result = self.result.as_ref().filter(|_| !run.is_stopping());
        let evidence =
            result.filter(|result| result.outcome == UnitOutcome::PrOpen).and_then(|result| result.evidence.as_ref());
        if let Some(evidence) = evidence {
            let taken = match &evidence.delivery {
                Delivery::Bundle { bundle_path } => self.desk.take_bundle(&run, bundle_path, &evidence.head_sha).await,
                _ => Err(Problem::refused("it delivered no bundle")),
            };
            match taken {
                Ok(save) => return self.driver.take_save(self.context, &self.session, save, true).await,
                Err(problem) => self
                    .driver
                    .interrupt(Reason::HarnessFailed, self.bounded(&format!("its evidence was rejected: {problem}"))),
            }
        }
        let claims_no_change = result.is_some_and(|result| result.outcome == UnitOutcome::NoChange);
        self.driver.feed(Input::Saved(self.desk.save(&run, claims_no_change.then_some(&run.order.title)).await?))
    }
}
