//! What people decide about a pull request's run: to verify it again, to accept its findings, and to merge it.

use std::sync::Arc;
use std::time::Duration;

use ostler_core::hosting::{Heard, Merging, Offer, ReportState, Role, Thread, is_verdict};
use ostler_core::lifecycle::Phase;
use ostler_core::policy::Method;
use ostler_core::proposal::Reported;
use ostler_core::run::{Decision, Landing, Run, Unmet};
use ostler_core::supervisor::{Command, Input};
use ostler_core::text;
use ostler_store::Select;
use serde_json::json;

use super::Grant;
use crate::driver::Driver;
use crate::{Problem, Result};

/// A merge that comes just after a push waits this long for its verdict.
const VERDICT_WAIT: Duration = Duration::from_secs(60);

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct MergeRequest {
    /// The head that the caller has seen.
    pub head: Option<String>,
    pub method: Option<Method>,
    pub title: Option<String>,
    pub body: Option<String>,
}

pub(super) fn require_head(offer: &Offer, seen: Option<&str>) -> Result<()> {
    let moved = || {
        Problem::refused(format!(
            "its head is now {}, which is not the commit that you named",
            text::short_sha(&offer.head)
        ))
    };
    seen.is_none_or(|seen| seen.len() >= 7 && offer.head.starts_with(seen)).then_some(()).ok_or_else(moved)
}

impl Grant {
    /// Those who approve of it and those who object, among the people who can write here now.
    pub fn decisions(&self, thread: &Thread) -> Result<(Vec<String>, Vec<String>)> {
        let (mut reviews, seats) = (self.remarks(thread.number, Select::default().tagged("review"))?, self.seats()?);
        reviews.retain(|review| seats.iter().any(|seat| seat.user == review.author.user && seat.role >= Role::Writer));
        Ok(thread.decisions(&reviews))
    }

    fn obstacle(&self, thread: &Thread) -> Option<Unmet> {
        let number = thread.number;
        Some(match (&self.org.stopped, &thread.offer) {
            (Some(why), _) => Unmet::new(
                "not_stopped",
                format!("{} is stopped: {why}", self.org.name),
                "An admin lifts that with `ostler org resume`.",
                None,
            ),
            _ if thread.closed.is_some() => {
                Unmet::new("open", "it is closed", "Reopen it.", Some(format!("gh pr reopen {number}")))
            }
            (_, Some(offer)) if offer.is_draft => {
                Unmet::new("ready", "it is a draft", "Mark it as ready.", Some(format!("gh pr ready {number}")))
            }
            _ => return None,
        })
    }

    fn heard(&self, thread: &Thread, run: &Run) -> Result<Heard> {
        let (approvers, objectors) = self.decisions(thread)?;
        let outside = self.reports(&run.work.head)?.into_iter().filter(|report| !is_verdict(&report.name));
        let results = outside.map(|it| Reported {
            name: it.name,
            passed: (it.state != ReportState::Pending).then_some(it.state == ReportState::Success),
        });
        Ok(Heard {
            approvers,
            objectors,
            results: results.collect(),
            obstacle: self.obstacle(thread),
            ..run.heard.clone()
        })
    }

    /// What is known to stand against merging it, with no check run for the answer.
    pub async fn unmet(&self, thread: &Thread) -> Result<Vec<Unmet>> {
        let (number, Some(offer)) = (
            thread.number,
            thread.offer.as_ref().filter(|offer| offer.merged.is_none() && self.repo.upstream.is_none()),
        ) else {
            return Ok(Vec::new());
        };
        let waits = || {
            Unmet::new(
                "verified",
                "it is not verified yet",
                "Wait for that.",
                Some(format!("gh pr checks {number} --watch")),
            )
        };
        let run =
            self.run_of(offer)?.filter(|run| thread.closed.is_none() && (run.is_settled() || run.phase == Phase::Done));
        let Some(run) = run else { return Ok(vec![self.obstacle(thread).unwrap_or_else(waits)]) };
        let mut unmet = Vec::new();
        if let Some(verdict) = &run.verdict {
            let mut judged = run.clone();
            judged.heard = Heard { merging: Merging::default(), ..self.heard(thread, &run)? };
            unmet = self.engine.driver(&run.order.id)?.judge_as_it_stands(judged, verdict).await?;
        }
        if unmet.iter().all(|unmet| unmet.requirement != "mergeable") && self.is_mergeable(offer).await? == Some(false)
        {
            unmet.push(Unmet::new("mergeable", format!("it conflicts with {}", offer.base_branch), "", None));
        }
        if unmet.is_empty() && run.phase != Phase::Done {
            return Ok(vec![Unmet::new(
                "verified",
                run.as_status().1,
                "Verify it again.",
                Some(format!("ostler pr verify {number}")),
            )]);
        }
        Ok(unmet.into_iter().map(|unmet| run.remedied_on_pull(unmet, number)).collect())
    }

    /// Whether it is free of conflicts with its base as that is now. `None` once it is merged, or has no base.
    pub async fn is_mergeable(&self, offer: &Offer) -> Result<Option<bool>> {
        match self.git().branch(&offer.base_branch).await?.filter(|_| offer.merged.is_none()) {
            Some(tip) => Ok(Some(tip == offer.base || self.git().merges_cleanly(&tip, &offer.head).await?)),
            None => Ok(None),
        }
    }

    pub async fn verify_again(&self, number: u64) -> Result<Thread> {
        let (thread, offer) = self.pull(number).await?;
        self.write(0, |db| self.log(db, "verification.requested", json!({"number": number})))?;
        if self.run_of(&offer)?.is_some_and(|run| run.is_settled()) {
            self.start_run(&thread).await?;
        }
        self.tend(number).await
    }

    pub async fn accept(&self, number: u64, seen: &str) -> Result<Thread> {
        let turn = self.turn(number).await;
        let offer = self.refresh(number).await?.offer.unwrap_or_default();
        require_head(&offer, Some(seen))?;
        let none = || {
            Problem::refused(format!("#{number} has no findings that a person can accept"))
                .hint(format!("`ostler pr show {number}` says where it stands."))
        };
        let run = self.run_of(&offer)?.filter(|run| run.decision() == Some(Decision::Exception)).ok_or_else(none)?;
        let (driver, by) = (self.engine.driver(&run.order.id)?, self.who.person.to_string());
        let findings = run.verdict.and_then(|verdict| verdict.exception()).map(|exception| exception.findings);
        self.write(0, |db| {
            self.log(db, "verification.accepted", json!({"number": number, "head": offer.head, "findings": findings}))
        })?;
        driver.feed(Input::Heard(Heard { accepted_by: Some(by.clone()), ..run.heard }.into()))?;
        driver.feed_as(&by, Command::Approve.into())?;
        drop(turn);
        self.tend(number).await
    }

    /// A refusal lists each unmet requirement.
    pub async fn merge(&self, number: u64, request: MergeRequest) -> Result<Thread> {
        self.require_native()?;
        let (thread, offer) = self.pull(number).await?;
        require_head(&offer, request.head.as_deref())?;
        let [title, body] = [request.title, request.body].map(|text| text.filter(|text| !text.trim().is_empty()));
        let message = (title.is_some() || body.is_some()).then(|| {
            format!("{}\n\n{}", title.as_ref().unwrap_or(&thread.title), text::plain(&body.unwrap_or_default()))
        });
        super::within("the message", message.as_deref().unwrap_or_default(), 64 << 10)?;
        if let Some(kind) = ostler_record::find_secret(message.as_ref().unwrap_or(&thread.title)) {
            return Err(Problem::refused(format!("the commit's message would hold {kind}")));
        }
        if self.obstacle(&thread).is_none() {
            let _ = tokio::time::timeout(VERDICT_WAIT, self.await_verdict(number).await?.settled()).await;
        }
        let turn = self.turn(number).await;
        let thread = self.refresh(number).await?;
        let now = thread.offer.clone().unwrap_or_default();
        require_head(&now, Some(&offer.head))?;
        let unmet = match self.run_of(&now)?.filter(|run| run.phase == Phase::Done && self.obstacle(&thread).is_none())
        {
            Some(run) => {
                let (driver, by) = (self.engine.driver(&run.order.id)?, self.who.person.clone());
                if run.landing != Landing::Pending {
                    let merging = Merging { by: by.clone(), method: request.method, message };
                    driver.feed(Input::Heard(Heard { merging, ..run.heard }.into()))?;
                    driver.feed_as(&by.to_string(), Command::Land.into())?;
                }
                drop(turn);
                driver.settled().await;
                let run = driver.run();
                let unmet = if let Landing::Refused(unmet) = &run.landing { unmet.clone() } else { Vec::new() };
                unmet.into_iter().map(|unmet| run.remedied_on_pull(unmet, number)).collect()
            }
            None => {
                drop(turn);
                self.unmet(&thread).await?
            }
        };
        let thread = self.thread(number).await?;
        if thread.state() == "merged" {
            return Ok(thread);
        }
        let _ = self.write(0, |db| {
            self.log(
                db,
                "merge_refused",
                json!({"number": number, "unmet": Vec::from_iter(unmet.iter().map(|it| &it.requirement))}),
            )
        });
        Err(Problem { unmet, ..Problem::refused(format!("#{number} was not merged")) })
    }

    /// The run whose verdict counts. A red one is renewed where the base has moved.
    async fn await_verdict(&self, number: u64) -> Result<Arc<Driver>> {
        let mut thread = self.tend(number).await?;
        if let Some(run) = self.run_of(&thread.offer.clone().unwrap_or_default())?
            && self.is_stale(&thread, &run).await?
        {
            thread = self.start_run(&thread).await?;
        }
        self.engine.driver(
            &thread
                .offer
                .and_then(|offer| offer.run)
                .ok_or_else(|| Problem::refused(format!("#{number} changed while it was being merged")))?,
        )
    }
}

impl Driver {
    /// Brings a run up to date with its pull request's reviews and results, if it has one.
    pub(crate) async fn hear(self: &Arc<Self>) -> Result<Heard> {
        let run = self.run();
        let Some(place) = &run.order.hosted else { return Ok(run.heard) };
        let grant = self.engine.own_grant(&place.repo)?;
        let tip = grant.git().branch(&grant.stored_thread(place.number)?.offer.unwrap_or_default().branch).await?;
        let moved = || Unmet::new("same_head", "its branch moved while it was being merged", "Merge it again.", None);
        let mut heard = grant.heard(&grant.stored_thread(place.number)?, &run)?;
        heard.obstacle = heard.obstacle.or((tip.as_ref() != Some(&run.work.head)).then(moved));
        self.feed(Input::Heard(heard.clone().into())).map(|()| heard)
    }

    /// Returns once its pull request can no longer be merged, whatever the checks say.
    pub(crate) async fn obstructed(self: &Arc<Self>) {
        if self.run().order.hosted.is_none() {
            return std::future::pending().await;
        }
        while !self.hear().await.is_ok_and(|heard| heard.obstacle.is_some()) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
