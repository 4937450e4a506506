//! Work that is sent back after it was done: a linked run on the same proposal, under what is left of the same caps.

use std::sync::Arc;

use ostler_core::lifecycle::Phase;
use ostler_core::run::{CapChanges, Landing, Run};
use ostler_core::supervisor::Event;
use ostler_core::verdict::Outcome;
use ostler_store::Intent;
use serde::{Deserialize, Serialize};

use super::forge::Feedback;
use crate::driver::Driver;
use crate::{Caller, Engine, Problem, Result, RunView, now};

#[derive(Clone, Serialize, Deserialize)]
pub struct ReviseRequest {
    pub caller: Caller,
    pub note: Option<String>,
    /// For the new run, in place of what is left.
    pub caps: CapChanges,
}

/// As the id of the request that creates it, this lets a run be followed only once.
fn link(id: &str) -> String {
    format!("after {id}")
}

impl Engine {
    /// The runs that came after this one, oldest first.
    fn followers(&self, id: &str) -> Result<Vec<Run>> {
        let mut later: Vec<Run> = Vec::new();
        while let Some(next) = self.store.run_created_by(&link(later.last().map_or(id, |run| &run.order.id)))? {
            later.push(self.store.run(&next)?.ok_or_else(|| Problem::internal(format!("run {next} is gone")))?);
        }
        Ok(later)
    }

    /// The run that has taken this one's place. One that came to nothing has not.
    pub(crate) fn successor(&self, run: &Run) -> Result<Option<String>> {
        let later =
            if run.phase.is_terminal() && run.landed().is_none() { self.followers(&run.order.id)? } else { Vec::new() };
        Ok(later
            .into_iter()
            .rfind(|later| !matches!(later.phase, Phase::Failed | Phase::NoChange))
            .map(|later| later.order.id))
    }

    /// What a governed run's revision found stays open, although that revision came to nothing.
    pub(crate) fn later_blockers(&self, run: &Run) -> Result<Option<String>> {
        let Some(last) = self.followers(&run.order.id)?.pop() else { return Ok(None) };
        let open =
            Vec::from_iter(last.governance.iter().flat_map(|it| it.open_blockers()).map(|blocker| &blocker.title));
        Ok((!open.is_empty()).then(|| {
            format!("its revision, run {}, left blockers open: {}", last.order.id, ostler_core::text::some_of(&open, 5))
        }))
    }

    /// The runs that led to this one, and then this one.
    pub(crate) fn proposal_runs(&self, run: &Run) -> Result<Vec<Run>> {
        let earlier =
            run.order.follows.iter().flat_map(|follows| &follows.runs).filter_map(|id| self.store.run(id).transpose());
        Ok(earlier.chain([Ok(run.clone())]).collect::<ostler_store::Result<_>>()?)
    }

    /// The run that now stands for this one's proposal.
    pub(crate) fn current(&self, id: &str) -> Result<String> {
        Ok(self.store.run(id)?.map(|run| self.successor(&run)).transpose()?.flatten().unwrap_or(id.into()))
    }

    /// Sends a verified change back to its agent, with all that stands against it here and on the forge.
    pub async fn revise(self: &Arc<Self>, id: &str, request: ReviseRequest) -> Result<RunView> {
        let mut driver = self.driver(&self.current(id)?)?;
        // After a linked run that came to nothing, the change is still that of an earlier one.
        for earlier in driver.run().order.follows.iter().flat_map(|follows| follows.runs.iter().rev()) {
            if matches!(driver.run().phase, Phase::Failed | Phase::NoChange) {
                driver = self.driver(earlier)?;
            }
        }
        let (run, id) = (driver.run(), driver.run().order.id);
        if run.phase != Phase::Done || run.landed().is_some() || !run.is_settled() || run.order.proposed_by.is_some() {
            let problem = Problem::refused(format!("run {id} is not an agent's verified change that waits to land"));
            return Err(problem.hint(format!("`ostler show {id}` says what can be done with it.")));
        }
        if request.caps != CapChanges::default() {
            self.require_person(&request.caller)?;
        }
        self.require_going_group(&run)?;
        let asker = if self.agent_behind(&request.caller)?.is_some() { "Another agent" } else { "A person" };
        driver.meet_to_land(request.caller)?;
        let mut corrections = Vec::from_iter(
            request.note.filter(|note| !note.trim().is_empty()).map(|note| format!("{asker} asks: {note}")),
        );
        let failing = run.verdict.as_ref().filter(|verdict| verdict.outcome != Outcome::Verified);
        corrections.extend(failing.into_iter().flat_map(|verdict| run.corrections_for(verdict)));
        if let Landing::Refused(unmet) = &run.landing {
            let is_the_agents = |requirement: &str| ["hooks", "dependencies", "red_green"].contains(&requirement);
            corrections.extend(
                unmet
                    .iter()
                    .filter(|unmet| is_the_agents(&unmet.requirement))
                    .map(|unmet| format!("It could not land: {}", unmet.problem)),
            );
        }
        let Feedback { words, answered } =
            if run.pull.is_some() { driver.feedback().await? } else { Feedback::default() };
        corrections.extend(words);
        if corrections.is_empty() {
            return Err(
                Problem::refused(format!("nothing stands against run {id}")).hint("Say what to change with `-m`.")
            );
        }
        // So that two revisions cannot both be given what a group has left.
        let group = run.order.group.as_ref().map(|place| self.shared.turn_at(place.group.clone().into()));
        let _turn = futures_util::future::OptionFuture::from(group).await;
        self.show(&driver.send_back(corrections, request.caps, answered)?)
    }
}

impl Driver {
    /// Starts the linked run, and gives its id.
    pub(super) fn send_back(
        self: &Arc<Self>,
        corrections: Vec<String>,
        caps: CapChanges,
        answered: Vec<String>,
    ) -> Result<String> {
        let (engine, run) = (&self.engine, self.run());
        let (id, last) = (&run.order.id, engine.followers(&run.order.id)?.pop().unwrap_or(run.clone()));
        if let Some(later) = engine.successor(&run)? {
            return Ok(later);
        }
        let mut linked = run.sent_back(&last, now(), corrections);
        linked.caps.usd = engine.room_in_group(&run)?.map_or(linked.caps.usd, |room| room.min(linked.caps.usd));
        linked.caps = linked.caps.with(caps);
        linked.pull.iter_mut().for_each(|pull| pull.answered.extend(answered.clone()));
        if linked.governance.as_ref().is_some_and(|it| {
            linked.caps.attempts == 0
                || it.earlier_attempts + linked.caps.attempts > ostler_core::governed::ATTEMPTS_MAX
        }) {
            return Err(Problem::refused(format!("run {id} is governed, so no attempt can be added")));
        }
        if !linked.has_attempt_left() {
            let hint = format!(
                "Grant more, as in `ostler revise {id} --attempts 1`. It takes --max-usd, --max-tokens and --max-time too."
            );
            return Err(Problem::refused(format!("the attempts or the caps of run {id} are used up")).hint(hint));
        }
        let intent = Intent {
            request: Some(link(&last.order.id)),
            task: engine.store.task(id)?,
            launch: engine.store.launch(id)?,
        };
        let to = engine.start_run(linked, &intent, self.caller(), |_| {})?.run().order.id;
        engine.store.change_watch(id, now(), |watch| watch.hand_on(now()))?;
        engine.store.log(Some(id), "ostler", now(), Event::SentBack { to: to.clone() })?;
        Ok(to)
    }
}
