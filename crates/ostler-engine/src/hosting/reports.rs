//! Results for a commit: those of outside systems, and the server's own verdict.

use ostler_core::hosting::{Offer, Person, Report, ReportState, Thread, VERDICT_NAME, is_verdict};
use ostler_core::text;
use ostler_store::{Amendment, Select};
use serde_json::json;

use super::{Grant, within};
use crate::{Problem, Result, now};

/// One page lists them all.
const NAMES_MAX: u64 = 99;

impl Grant {
    pub fn reports(&self, commit: &str) -> Result<Vec<Report>> {
        Ok(self.engine.store.records(&Select::under(format!("{}@{commit}", self.repo.id)))?)
    }

    pub async fn report(
        &self,
        revision: &str,
        name: &str,
        state: ReportState,
        description: &str,
        url: Option<String>,
    ) -> Result<Report> {
        within("the name", name, 200).and(within("the link", url.as_deref().unwrap_or_default(), 2000))?;
        let name = text::first_line(name, 200).ok_or_else(|| Problem::usage("the name is empty"))?;
        if is_verdict(&name) {
            return Err(Problem::forbidden(format!("`{VERDICT_NAME}` is the name of the server's own verdict")));
        }
        if url.as_ref().is_some_and(|url| {
            !url.starts_with("https://") && !url.starts_with("http://") || url.contains(char::is_control)
        }) {
            return Err(Problem::usage("the link must start with https:// or http://"));
        }
        let (commit, description) =
            (self.commit(revision).await?.id, text::first_line(description, 500).unwrap_or_default());
        let report = Report {
            repo: self.repo.id.clone(),
            commit,
            name,
            state,
            description,
            url,
            by: self.who.person.clone(),
            at: now(),
        };
        self.write(report.description.len(), |db| {
            self.put_report(db, &report)?;
            let count = db.count::<Report>(&Select::under(format!("{}@{}", report.repo, report.commit)))?;
            (count <= NAMES_MAX)
                .then_some(())
                .ok_or_else(|| Problem::refused(format!("a commit can have {NAMES_MAX} results")))
        })?;
        Ok(report)
    }

    fn put_report(&self, db: &Amendment<'_>, report: &Report) -> Result<()> {
        db.put(report)?;
        self.log(db, "status", json!({"sha": report.commit, "context": report.name, "state": report.state, "description": report.description, "target_url": report.url}))
    }

    /// It comes from its own run, since another pull request may have the same head.
    fn verdict_of(&self, offer: &Offer) -> Result<Report> {
        let run = self.run_of(offer)?;
        let (state, description) =
            run.as_ref().map_or((ReportState::Pending, "Not verified yet".into()), |run| run.as_status());
        // The checks of a branch that anyone can push to must not speak for the default one.
        let name = if offer.base_branch == self.repo.default_branch {
            VERDICT_NAME.into()
        } else {
            format!("{VERDICT_NAME}/{}", offer.base_branch)
        };
        let (by, at) = (
            Person { user: VERDICT_NAME.into(), ..Person::default() },
            run.map_or_else(now, |run| run.order.created_at),
        );
        Ok(Report {
            repo: self.repo.id.clone(),
            commit: offer.head.clone(),
            name,
            state,
            description,
            url: None,
            by,
            at,
        })
    }

    /// The verdict, and then what others have reported.
    pub fn results(&self, offer: &Offer) -> Result<Vec<Report>> {
        let outside = self.reports(&offer.head)?.into_iter().filter(|report| !is_verdict(&report.name));
        Ok([self.verdict_of(offer)?].into_iter().chain(outside).collect())
    }

    pub(super) async fn publish_verdict(&self, thread: &Thread) -> Result<()> {
        let _turn = self.turn(format!("verdict of {}", thread.number)).await;
        let Some(offer) = self.stored_thread(thread.number)?.offer else { return Ok(()) };
        let verdict = self.verdict_of(&offer)?;
        let posted = Some(format!("{} {} {:?} {}", verdict.name, verdict.commit, verdict.state, verdict.description));
        if offer.posted == posted {
            return Ok(());
        }
        let is_same =
            |it: &Report| (&it.name, it.state, &it.description) == (&verdict.name, verdict.state, &verdict.description);
        if !self.reports(&offer.head)?.iter().any(is_same) {
            let own = self.engine.own_grant(&self.repo.id)?;
            own.amend(|db| own.put_report(db, &verdict))?;
        }
        self.post_upstream(&verdict).await?;
        self.update_thread(thread.number, |_, thread| {
            thread.offer.iter_mut().for_each(|offer| offer.posted = posted.clone());
            Ok(Vec::new())
        })
        .map(drop)
    }
}
