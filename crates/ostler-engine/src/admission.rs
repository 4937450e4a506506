//! The limits over all runs together: how many work at once, and what they spend in 24 hours.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ostler_core::money::MicroUsd;
use ostler_core::run::{WaitCause, Waiting};
use ostler_gateway::{Budget, Limits};
use tokio::sync::Notify;

use crate::config::Config;
use crate::{DAY_MS, Engine, Problem, Result, lock, now};

/// Old spend leaves the window with no event to say so.
const LOOK_AGAIN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Admission {
    admitted: Mutex<Vec<Admitted>>,
    /// Runs are admitted in the order in which they asked.
    line: tokio::sync::Mutex<()>,
    room: Notify,
}

struct Admitted {
    budget: Arc<Budget>,
    /// False once its harness has ended, and only its last requests are still to be charged.
    working: bool,
    can_spend: bool,
}

/// What a run asks to be admitted with.
pub(crate) struct Applicant<'a> {
    pub config: &'a Config,
    pub budget: &'a Arc<Budget>,
    pub limits: Limits,
    pub spent: MicroUsd,
    /// It has a model credential. Without one it reserves nothing.
    pub can_spend: bool,
}

pub(crate) struct Permit {
    engine: Arc<Engine>,
    budget: Arc<Budget>,
    /// The daily ceiling leaves less than the run's own cap.
    pub is_clipped: bool,
}

impl Engine {
    /// What is left under the daily ceiling. Refuses once nothing is, and when the ledger cannot be read.
    pub(crate) fn left_today(&self, config: &Config) -> Result<MicroUsd> {
        let (ceiling, spent) = (config.daily_ceiling(), self.store.spent_since(now().saturating_sub(DAY_MS))?);
        let problem = || {
            Problem::refused(format!(
                "the daily ceiling of {ceiling} is used up: {spent} was spent in the last 24 hours"
            ))
            .hint("Wait, or raise `daily_usd` in config.toml.")
        };
        (spent < ceiling).then(|| ceiling.minus(spent)).ok_or_else(problem)
    }

    /// Waits for room, telling `report` why, and then sets the budget's limits.
    pub(crate) async fn admit(self: &Arc<Self>, applicant: &Applicant<'_>, report: impl Fn(Waiting)) -> Result<Permit> {
        let mut place_in_line = None;
        loop {
            let room = self.admission.room.notified();
            place_in_line = place_in_line.or_else(|| self.admission.line.try_lock().ok());
            let (cause, detail) = match self.try_admit(applicant, place_in_line.is_some())? {
                Ok(permit) => return Ok(permit),
                Err(waiting) => waiting,
            };
            report(Waiting { cause, detail, until: None });
            if place_in_line.is_none() && applicant.can_spend {
                place_in_line = Some(self.admission.line.lock().await);
            } else {
                place_in_line.take_if(|_| !applicant.can_spend);
                let _ = tokio::time::timeout(LOOK_AGAIN, room).await;
            }
        }
    }

    fn try_admit(
        self: &Arc<Self>,
        applicant: &Applicant<'_>,
        is_first: bool,
    ) -> Result<std::result::Result<Permit, (WaitCause, String)>> {
        let Applicant { config, budget, limits, spent, can_spend } = *applicant;
        let mut admitted = lock(&self.admission.admitted);
        admitted.retain(|other| other.working || other.budget.is_busy());
        let others = || admitted.iter().filter(|other| !Arc::ptr_eq(&other.budget, budget));
        if others().filter(|other| other.working).count() >= config.runs_max() {
            return Ok(Err((
                WaitCause::Concurrency,
                format!("{} runs are at work, which is the limit", config.runs_max()),
            )));
        }
        let mut usd = limits.usd;
        if can_spend {
            // Read before the ledger, so that a charge in between counts twice and never not at all.
            let reserved = others()
                .filter(|other| other.can_spend)
                .fold(MicroUsd(0), |sum, other| sum.plus(other.budget.headroom()));
            let left = self.left_today(config)?;
            usd = usd.min(spent.plus(left));
            if usd.minus(spent).plus(reserved) > left || !is_first {
                return Ok(Err((
                    WaitCause::DailyBudget,
                    format!("other runs have reserved {reserved} of the {left} left today"),
                )));
            }
        }
        budget.set_limits(Limits { usd, ..limits });
        admitted.retain(|other| !Arc::ptr_eq(&other.budget, budget));
        admitted.push(Admitted { budget: budget.clone(), working: true, can_spend });
        Ok(Ok(Permit { engine: self.clone(), budget: budget.clone(), is_clipped: usd < limits.usd }))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let admission = &self.engine.admission;
        lock(&admission.admitted)
            .iter_mut()
            .filter(|run| Arc::ptr_eq(&run.budget, &self.budget))
            .for_each(|run| run.working = false);
        admission.room.notify_waiters();
    }
}
