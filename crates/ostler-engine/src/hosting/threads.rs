//! Issues and pull requests: opening, editing and closing them, and what is said on them.

use ostler_core::hosting::{Closing, Offer, Remark, Review, Thread};
use ostler_core::text;
use ostler_store::{Amendment, Select};
use serde_json::json;

use super::{Grant, within};
use crate::{Problem, ProblemKind, Result, now};

/// Four times what GitHub takes of plain English.
const BODY_BYTES_MAX: usize = 256 << 10;
const TITLE_BYTES_MAX: usize = 1024;
/// As on GitHub.
const REMARKS_MAX: u64 = 2500;
/// For all of a thread's comments, which are read together.
const REMARK_BYTES_MAX: u64 = 8 << 20;

/// What is left out stays as it is.
#[derive(Default)]
pub struct ThreadChanges {
    pub title: Option<String>,
    pub body: Option<String>,
    pub is_open: Option<bool>,
    pub is_not_planned: bool,
    pub is_draft: Option<bool>,
    pub base_branch: Option<String>,
}

fn title_of(title: &str) -> Result<String> {
    within("the title", title, TITLE_BYTES_MAX)?;
    text::first_line(&title.replace(['\n', '\r'], " "), TITLE_BYTES_MAX)
        .ok_or_else(|| Problem::usage("the title is empty"))
}

impl Grant {
    pub(super) fn stored_thread(&self, number: u64) -> Result<Thread> {
        let absent = || Problem::of(ProblemKind::NotFound, format!("{} has no #{number}", self.repo.full_name()));
        self.engine.store.record(&self.repo.id, &number.to_string())?.ok_or_else(absent)
    }

    pub async fn thread(&self, number: u64) -> Result<Thread> {
        self.fresh(self.stored_thread(number)?).await
    }

    pub async fn pull(&self, number: u64) -> Result<(Thread, Offer)> {
        let thread = self.thread(number).await?;
        let offer = thread.offer.clone().ok_or_else(|| {
            Problem::of(ProblemKind::NotFound, format!("#{number} is an issue, and not a pull request"))
        })?;
        Ok((thread, offer))
    }

    pub async fn threads(&self, select: &Select) -> Result<Vec<Thread>> {
        let mut threads = Vec::new();
        for thread in self.engine.store.records(&self.own(select))? {
            threads.push(self.fresh(thread).await?);
        }
        Ok(threads)
    }

    pub fn count_threads(&self, select: &Select) -> Result<u64> {
        Ok(self.engine.store.count::<Thread>(&self.own(select))?)
    }

    fn own(&self, select: &Select) -> Select {
        Select { parent: Some(self.repo.id.clone()), ..select.clone() }
    }

    /// Stores it, and logs what happened to it.
    pub(super) fn put_thread(&self, db: &Amendment<'_>, thread: &mut Thread, actions: &[&str]) -> Result<()> {
        let kind = if thread.offer.is_some() { "pull_request" } else { "issues" };
        let detail = json!({"number": thread.number, "head": thread.offer.as_ref().map(|offer| &offer.head), "merged": thread.offer.as_ref().map(|offer| &offer.merged)});
        for action in actions {
            thread.updated_at = now();
            self.log(db, &format!("{kind}.{action}"), detail.clone())?;
        }
        Ok(db.put(thread)?)
    }

    /// Changes the record as it is now. `change` says what it did.
    pub(super) fn update_thread(
        &self,
        number: u64,
        change: impl FnOnce(&Amendment<'_>, &mut Thread) -> Result<Vec<&'static str>>,
    ) -> Result<Thread> {
        self.amend(|db| {
            let mut thread =
                db.get(&self.repo.id, &number.to_string())?.ok_or_else(|| Problem::not_found(format!("#{number}")))?;
            let actions = change(db, &mut thread)?;
            self.put_thread(db, &mut thread, &actions).map(|()| thread)
        })
    }

    pub fn open_issue(&self, title: &str, body: String) -> Result<Thread> {
        self.open(title, body, None)
    }

    pub async fn open_pull(
        &self,
        title: &str,
        body: String,
        (branch, base_branch): (&str, &str),
        is_draft: bool,
    ) -> Result<Thread> {
        let branch = branch
            .split_once(':')
            .filter(|(owner, _)| owner.eq_ignore_ascii_case(&self.repo.org))
            .map_or(branch, |(_, branch)| branch);
        let offer = self
            .offer_at(
                Offer { branch: branch.into(), base_branch: base_branch.into(), is_draft, ..Offer::default() },
                self.tip(branch).await?,
            )
            .await?;
        if offer.base == offer.head {
            return Err(Problem::usage(format!(
                "{branch} has no commit that {base_branch} lacks, or shares no history with it"
            )));
        }
        let thread = self.open(title, body, Some(offer))?;
        self.engine.nudge_pull(&self.place(thread.number));
        self.keep_head(&thread).await.map(|()| thread)
    }

    fn open(&self, title: &str, body: String, offer: Option<Offer>) -> Result<Thread> {
        self.require_native().and(within("the body", &body, BODY_BYTES_MAX))?;
        let (title, repo) = (title_of(title)?, self.repo.id.clone());
        self.write(title.len() + body.len(), |db| {
            offer.iter().try_for_each(|offer| self.require_no_twin(db, offer))?;
            let last = db.list::<Thread>(&Select { newest_first: true, limit: Some(1), ..Select::under(&repo) })?.pop();
            let (number, author) = (last.map_or(0, |last| last.number) + 1, self.who.person.clone());
            let mut thread =
                Thread { repo, number, title, body, author, created_at: now(), offer, ..Thread::default() };
            self.put_thread(db, &mut thread, &["opened"]).map(|()| thread)
        })
    }

    fn require_no_twin(&self, db: &Amendment<'_>, offer: &Offer) -> Result<()> {
        let fields = vec![("offer.branch", offer.branch.clone()), ("offer.base_branch", offer.base_branch.clone())];
        let twin = db.list::<Thread>(&Select { fields, ..Select::under(&self.repo.id).tagged("pull open") })?.pop();
        twin.map_or(Ok(()), |twin| {
            Err(Problem::usage(format!("a pull request for {} already exists: #{}", offer.branch, twin.number)))
        })
    }

    pub async fn edit(&self, number: u64, changes: ThreadChanges) -> Result<Thread> {
        let ThreadChanges { title, body, is_open, is_not_planned, is_draft, base_branch } = changes;
        self.require_native().and(self.require_going())?;
        body.iter().try_for_each(|body| within("the body", body, BODY_BYTES_MAX))?;
        let title = title.as_deref().map(title_of).transpose()?;
        if let Some(base_branch) = base_branch {
            self.change_base(number, base_branch).await?;
        }
        if let Some(offer) = self.thread(number).await?.offer.filter(|_| is_open == Some(true)) {
            self.tip(&offer.branch).await.and(self.tip(&offer.base_branch).await)?;
        }
        let thread = self.update_thread(number, |db, thread| {
            self.count(db, body.as_ref().map_or(0, String::len))?;
            let mut actions = Vec::from_iter((title.is_some() || body.is_some()).then_some("edited"));
            title.into_iter().for_each(|title| thread.title = title);
            body.into_iter().for_each(|body| thread.body = body);
            if let Some(is_open) = is_open.filter(|is_open| *is_open != thread.closed.is_none()) {
                if thread.state() == "merged" {
                    return Err(Problem::refused(format!("#{number} has been merged")));
                }
                thread.offer.iter().filter(|_| is_open).try_for_each(|offer| self.require_no_twin(db, offer))?;
                thread.closed = (!is_open).then(|| Closing { at: now(), is_completed: !is_not_planned });
                actions.push(if is_open { "reopened" } else { "closed" });
            }
            if let Some((offer, is_draft)) =
                thread.offer.as_mut().zip(is_draft).filter(|(offer, is_draft)| offer.is_draft != *is_draft)
            {
                offer.is_draft = is_draft;
                actions.push(if is_draft { "converted_to_draft" } else { "ready_for_review" });
            }
            Ok(actions)
        })?;
        thread.offer.iter().for_each(|_| self.engine.nudge_pull(&self.place(number)));
        self.fresh(thread).await
    }

    async fn change_base(&self, number: u64, base_branch: String) -> Result<()> {
        let _turn = self.turn(number).await;
        let thread = self.refresh(number).await?;
        let Some(offer) = thread.offer.clone().filter(|offer| offer.base_branch != base_branch) else { return Ok(()) };
        let is_merging = self.run_of(&offer)?.is_some_and(|run| run.landing == ostler_core::run::Landing::Pending);
        if thread.closed.is_some() || is_merging || offer.branch == base_branch {
            return Err(Problem::refused(format!(
                "#{number} can take another base only while it is open, and not its own branch"
            )));
        }
        self.amend(|db| self.require_no_twin(db, &Offer { base_branch: base_branch.clone(), ..offer }))?;
        self.retarget(&thread, base_branch).await.map(drop)
    }

    pub fn remarks(&self, number: u64, select: Select) -> Result<Vec<Remark>> {
        Ok(self.engine.store.records(&Select { parent: Some(format!("{}#{number}", self.repo.id)), ..select })?)
    }

    pub fn count_remarks(&self, number: u64, tag: &str) -> Result<u64> {
        Ok(self.engine.store.count::<Remark>(&Select::under(format!("{}#{number}", self.repo.id)).tagged(tag))?)
    }

    pub fn comment(&self, number: u64, body: String) -> Result<Remark> {
        self.say(number, body, None, None)
    }

    /// `seen` is the head that the reviewer looked at.
    pub async fn review(&self, number: u64, body: String, review: Review, seen: Option<&str>) -> Result<Remark> {
        let ((thread, offer), user) = (self.pull(number).await?, &self.who.person.user);
        super::merge::require_head(&offer, seen)?;
        if review == Review::Approved {
            self.who.require_person()?;
            // Their approval does not count, and it still withdraws their objection.
            if (*user == thread.author.user || offer.pushers.contains(user))
                && !self.decisions(&thread)?.1.contains(user)
            {
                return Err(Problem::refused(format!(
                    "you opened #{number} or pushed to it, so someone else must approve it"
                )));
            }
        }
        self.say(number, body, Some(review), Some(offer.head))
    }

    fn say(&self, number: u64, body: String, review: Option<Review>, commit: Option<String>) -> Result<Remark> {
        self.require_native().and(self.require_going()).and(within("the body", &body, BODY_BYTES_MAX))?;
        if body.trim().is_empty() && review != Some(Review::Approved) {
            return Err(Problem::usage("the body is empty"));
        }
        let mut remark = Remark {
            repo: self.repo.id.clone(),
            thread: number,
            index: 0,
            author: self.who.person.clone(),
            at: now(),
            body,
            review,
            commit,
        };
        self.update_thread(number, |db, thread| {
            // A short decision is still taken, so that comments cannot shut an objection out.
            let is_decision =
                matches!(review, Some(Review::Approved | Review::ChangesRequested)) && remark.body.len() < 1000;
            let room = if is_decision { 2 } else { 1 };
            thread.remark_bytes += remark.body.len() as u64;
            if thread.remarks >= REMARKS_MAX * room || thread.remark_bytes > REMARK_BYTES_MAX * room {
                return Err(Problem::refused(format!("#{number} has as many comments as it can hold")));
            }
            self.count(db, remark.body.len())?;
            (thread.remarks, thread.updated_at, remark.index) = (thread.remarks + 1, remark.at, thread.remarks + 1);
            db.put(&remark)?;
            let what = if review.is_some() { "pull_request_review.submitted" } else { "issue_comment.created" };
            self.log(db, what, json!({"number": number, "remark": remark.index, "review": review})).map(|()| Vec::new())
        })?;
        Ok(remark)
    }
}
