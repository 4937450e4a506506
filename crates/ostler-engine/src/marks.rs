//! Signed labels and evals.

use std::sync::Arc;

use ostler_core::mark::{Claim, MARKS_MAX, Mark, SignedMark};
use ostler_core::supervisor::Input;
use ostler_core::text;
use ostler_record::{Envelope, Keyring, Predicate, Subject};
use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::{Caller, Engine, Problem, Result, RunView, now};

const TEXT_BYTES_MAX: usize = 1000;

pub enum Marking {
    Label(String),
    /// A number that the caller vouches for.
    Value(f64),
    /// A command whose last line is the number.
    Command(String),
}

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct Marked(Mark);

impl Predicate for Marked {
    const TYPE: &'static str = "urn:ostler:mark:1";

    fn subject(&self) -> Subject {
        Subject { name: self.0.commit.clone(), digest: [("gitCommit".into(), self.0.commit.clone())].into() }
    }
}

pub(crate) fn is_genuine(signed: &SignedMark, run: &str, keys: &Keyring) -> bool {
    let opened = Envelope::parse(&signed.envelope).and_then(|envelope| envelope.open::<Marked>(keys));
    opened.is_ok_and(|Marked(mark)| mark == signed.mark && mark.run == run)
}

impl Engine {
    pub async fn mark(self: &Arc<Self>, id: &str, name: &str, marking: Marking, caller: &Caller) -> Result<RunView> {
        let driver = self.driver(id)?;
        if !text::is_name(name) {
            return Err(Problem::usage("the name must be one word of at most 64 letters, digits, dots, - and _"));
        }
        let by = match self.agent_behind(caller)? {
            Some(agent) => format!("agent {agent}"),
            None => self.launch(id)?.person(caller).await?,
        };
        let signer = (by, self.actor(caller)?);
        let claim = match marking {
            Marking::Label(text) | Marking::Command(text) if text.len() > TEXT_BYTES_MAX => {
                return Err(Problem::usage(format!("the text is longer than {TEXT_BYTES_MAX} bytes")));
            }
            Marking::Value(value) if !value.is_finite() => {
                return Err(Problem::usage("the value must be a finite number"));
            }
            Marking::Label(value) => Claim::Label { value: text::plain(&caller.redact(&value)) },
            Marking::Value(value) => Claim::Eval { value, command: None },
            Marking::Command(command) => {
                driver
                    .measure(name, &command, signer)
                    .await?
                    .map_err(|why| Problem::refused(format!("the command gave no value: {why}")))?;
                return driver.view();
            }
        };
        driver.sign_mark(driver.run().work.head, name, claim, signer)?;
        driver.view()
    }
}

impl Driver {
    /// Runs `command` on the run's work, and records its number as an eval. Or gives the reason that there is none.
    pub(crate) async fn measure(
        self: &Arc<Self>,
        name: &str,
        command: &str,
        signer: (String, &str),
    ) -> Result<std::result::Result<f64, String>> {
        let (run, context) = (self.run(), self.context().await?);
        let verifier = &context.verifier;
        let script = crate::agent::program_file(command, &verifier.repo.worktree)
            .or(crate::agent::program_of(command).filter(|program| program.is_relative()));
        let project = verifier.project(&run.order.base).await?;
        let measured = verifier.measure(&project, &run.work.head, command, script.as_deref()).await?;
        if let Ok(value) = measured {
            let claim = Claim::Eval { value, command: Some(context.redact(command)) };
            self.sign_mark(run.work.head, name, claim, signer)?;
        }
        Ok(measured)
    }

    fn sign_mark(
        self: &Arc<Self>,
        commit: String,
        name: &str,
        claim: Claim,
        (by, actor): (String, &str),
    ) -> Result<()> {
        let run = self.run();
        // What Ostler measures has room of its own, so that labels cannot keep a candidate from being scored.
        if run.marks.len() >= MARKS_MAX * if actor == "ostler" { 2 } else { 1 } {
            return Err(Problem::refused(format!("a run can carry {MARKS_MAX} labels and evals")));
        }
        let marked = Marked(Mark { run: run.order.id, commit, name: name.into(), claim, by, at: now() });
        let envelope = self.engine.store.sign(&marked)?.to_json();
        self.feed_as(actor, Input::Marked(SignedMark { mark: marked.0, envelope }.into()))
    }
}
