//! Turns the flags that start work into requests, and reads the files that they name.

use std::io::Read;
use std::path::Path;

use ostler_core::run::Tier;
use ostler_engine::{AgentRequest, Caller, GovernedRequest, Problem, Result, RunRequest, TASK_BYTES_MAX};

use crate::cli::{Governing, Manner, Run, Task};

impl Manner {
    pub fn request(self, caller: Caller) -> RunRequest {
        RunRequest {
            caller,
            id: crate::client::request_id(),
            tier: self.tier.unwrap_or_default(),
            quick: self.quick,
            rounds: self.rounds,
            caps: (&self.caps).into(),
            check: self.judging.check,
            holdout: self.judging.holdout,
            scope: self.judging.scope,
            base: self.base,
            land: self.publishing.land,
            pr: self.publishing.pr(),
            no_sandbox: self.judging.no_sandbox,
            ..RunRequest::default()
        }
    }
}

impl Task {
    pub fn add_to(self, request: RunRequest) -> Result<RunRequest> {
        let task = self
            .task_file
            .map(|file| read_text("task file", &file))
            .transpose()?
            .unwrap_or_else(|| self.task.join(" "));
        Ok(RunRequest { task, issue: self.issue, include_dirty: self.include_dirty, ..request })
    }
}

impl Run {
    pub fn request(self, caller: Caller) -> Result<RunRequest> {
        let Governing { plan, reviewer, validator, same_provider, step } = self.governing;
        let plan =
            plan.map(|file| read_text("plan", &file).map(|text| (file.display().to_string(), text))).transpose()?;
        let tier = self.manner.tier.unwrap_or(if plan.is_some() { Tier::Governed } else { Tier::Auto });
        let [reviewer, validator] = [reviewer, validator].map(|name| name.as_deref().map(AgentRequest::named));
        let governed = GovernedRequest { plan, validator, reviewer, same_provider, step };
        let (agent, harness, fallback) = (self.agent.into(), self.harness, self.fallback);
        self.task.add_to(RunRequest { tier, agent, harness, fallback, governed, ..self.manner.request(caller) })
    }
}

/// `-` is standard input.
pub fn read_text(what: &str, file: &Path) -> Result<String> {
    let problem = |fault: &str| Problem::usage(format!("the {what} {} {fault}", file.display()));
    let unreadable = |error: std::io::Error| problem(&format!("cannot be read: {error}"));
    let source: Box<dyn Read> = if file == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(file).map_err(unreadable)?)
    };
    let mut bytes = Vec::new();
    source.take(TASK_BYTES_MAX as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > TASK_BYTES_MAX {
        return Err(problem("is longer than 8 MiB"));
    }
    let text = String::from_utf8(bytes).map_err(|_| problem("is not UTF-8 text").hint("Save it as UTF-8."))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
