//! The signed record of each commit that a server has taken, and its binding to an intent.

use std::sync::Arc;

use ostler_core::hosting::{Person, Record, Report};
use ostler_core::proposal::Placed;
use ostler_core::{Millis, text, trailers};
use ostler_git::{Commit, History};
use ostler_record::audit::FaultKind;
use ostler_record::{Envelope, Keyring, Predicate, Subject};
use ostler_store::{Select, Store};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Grant, Member, Principal};
use crate::context::Context;
use crate::driver::Driver;
use crate::record::{Evidence, Fit, SessionView, Verification, statements};
use crate::{Problem, Result, now};

/// In one transaction, so that a long history holds no one else up for long.
const RECORDS_AT_ONCE: usize = 1000;
const RECORDED: &str = "changes.recorded";
const BOUND: &str = "changes.bound";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pushed {
    pub repository: String,
    pub commit: String,
    pub tree: String,
    /// Whose token brought it, whatever the commit says of its author.
    pub by: Person,
    pub at: Millis,
    /// From its trailer.
    pub intent: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Bound {
    repository: String,
    commit: String,
    intent: String,
    by: Person,
    at: Millis,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChangeRecord {
    repo: String,
    pub commit: String,
    pub by: Person,
    pub intent: Option<String>,
    pub envelope: Envelope,
    /// Set where the intent came by a later call.
    pub binding: Option<Envelope>,
}

/// All that a server knows about a commit.
#[derive(Debug, Clone, Serialize)]
pub struct CommitEvidence {
    pub commit: String,
    pub subject: String,
    pub intent: Option<String>,
    pub intent_title: Option<String>,
    pub change: Option<ChangeRecord>,
    pub fit: Option<Fit>,
    /// The server's own verification.
    pub statement: Option<Evidence>,
    pub envelope: Option<Envelope>,
    /// There is a signature, and each is the server's, and holds.
    pub trusted: bool,
    pub results: Vec<Report>,
    pub sessions: Vec<SessionView>,
}

fn subject(commit: &str) -> Subject {
    Subject { name: commit.into(), digest: [("gitCommit".into(), commit.into())].into() }
}

impl Predicate for Pushed {
    const TYPE: &'static str = "urn:ostler:push:1";

    fn subject(&self) -> Subject {
        subject(&self.commit)
    }
}

impl Predicate for Bound {
    const TYPE: &'static str = "urn:ostler:binding:1";

    fn subject(&self) -> Subject {
        subject(&self.commit)
    }
}

impl Record for ChangeRecord {
    const KIND: &'static str = "change";

    fn place(&self) -> (String, String) {
        (self.repo.clone(), self.commit.clone())
    }

    fn tag(&self) -> String {
        self.intent.clone().unwrap_or_default()
    }
}

impl ChangeRecord {
    fn is_genuine(&self, repository: &str, keys: &Keyring) -> bool {
        let Ok(pushed) = self.envelope.open::<Pushed>(keys) else { return false };
        let intent = match self.binding.as_ref().map(|binding| binding.open::<Bound>(keys)) {
            Some(Ok(bound))
                if bound.commit == self.commit && bound.repository == repository && pushed.intent.is_none() =>
            {
                Some(bound.intent)
            }
            Some(_) => return false,
            None => pushed.intent,
        };
        (&*pushed.repository, &pushed.commit, &pushed.by, &intent) == (repository, &self.commit, &self.by, &self.intent)
    }
}

/// The signed log says how many records and bindings there must be.
pub(crate) fn audit_changes(store: &Store, keys: &Keyring, result: &mut Verification) -> Result<()> {
    let mut found = [0, 0];
    for repo in store.records::<ostler_core::hosting::Repo>(&Select::default())? {
        store.each_record(&repo.id, |change: ChangeRecord| {
            found = [found[0] + 1, found[1] + u64::from(change.binding.is_some())];
            if !change.is_genuine(&repo.full_name(), keys) && result.faults.len() < 100 {
                result.fault(FaultKind::Edited, &change.commit, "its change record is not the one that was signed");
            }
        })?;
    }
    for ((what, noun), found) in [(RECORDED, "change records"), (BOUND, "bindings")].into_iter().zip(found) {
        let logged = store.counted_in_log(what)?;
        if logged != found {
            result.fault(FaultKind::Removed, noun, format!("the log has {logged}, and {found} are stored"));
        }
    }
    result.signed_heads += found[0];
    Ok(())
}

impl Grant {
    /// `commits` is newest first. One that has a record keeps it.
    pub(super) async fn record_changes(&self, mut commits: Vec<Commit>) -> Result<()> {
        commits.reverse();
        for some in commits.chunks(RECORDS_AT_ONCE) {
            self.amend(|db| {
                let (repo, at, mut count) = (&self.repo, now(), 0);
                for commit in some {
                    if db.get::<ChangeRecord>(&repo.id, &commit.id)?.is_some() {
                        continue;
                    }
                    let intent = trailers::values(&commit.message, trailers::INTENT)
                        .pop()
                        .and_then(|intent| text::first_line(intent, 100));
                    // A mistyped number leaves it free to be bound.
                    let intent = match intent.as_ref().and_then(|intent| intent.strip_prefix('#')) {
                        Some(number) if db.get::<ostler_core::hosting::Thread>(&repo.id, number)?.is_none() => None,
                        _ => intent,
                    };
                    let (by, tree, commit) = (self.who.person.clone(), commit.tree.clone(), commit.id.clone());
                    let pushed = Pushed { repository: repo.full_name(), commit, tree, by, at, intent };
                    let (envelope, Pushed { commit, by, intent, .. }) = (db.sign(&pushed), pushed);
                    db.put(&ChangeRecord { repo: repo.id.clone(), commit, by, intent, envelope, binding: None })?;
                    count += 1;
                }
                if count > 0 {
                    self.log(db, RECORDED, json!({"count": count, "last": some[some.len() - 1].id}))
                } else {
                    Ok(())
                }
            })?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub(super) fn change(&self, commit: &str) -> Result<Option<ChangeRecord>> {
        Ok(self.engine.store.record(&self.repo.id, commit)?)
    }

    pub fn changes(&self, select: Select) -> Result<Vec<ChangeRecord>> {
        Ok(self.engine.store.records(&Select { parent: Some(self.repo.id.clone()), ..select })?)
    }

    pub async fn bind(&self, revision: &str, issue: u64) -> Result<ChangeRecord> {
        let (commit, intent) = (self.commit(revision).await?.id, format!("#{}", self.stored_thread(issue)?.number));
        self.write(0, |db| {
            let change: ChangeRecord = db
                .get(&self.repo.id, &commit)?
                .ok_or_else(|| Problem::refused("that commit was not pushed here, and has no change record"))?;
            match &change.intent {
                Some(bound) if *bound == intent => return Ok(change),
                Some(bound) => {
                    return Err(Problem::refused(format!(
                        "{} is bound to {bound}, and is never rebound",
                        text::short_sha(&commit)
                    )));
                }
                None => self.log(db, BOUND, json!({"count": 1, "commit": commit, "intent": intent}))?,
            }
            let bound =
                Bound { repository: self.repo.full_name(), commit, intent, by: self.who.person.clone(), at: now() };
            let change = ChangeRecord { binding: Some(db.sign(&bound)), intent: Some(bound.intent), ..change };
            Ok(db.put(&change).map(|()| change)?)
        })
    }

    /// A trailer leads only to what is this repository's.
    pub async fn evidence(&self, revision: &str) -> Result<CommitEvidence> {
        let (commit, keys) = (self.commit(revision).await?, self.engine.store.keyring()?);
        let found =
            statements(&self.git().0, &commit).await?.into_iter().next().filter(|(fit, ..)| *fit != Fit::Differs);
        let (change, fit) = (self.change(&commit.id)?, found.as_ref().map(|(fit, ..)| *fit));
        let (statement, envelope) = found.map(|(_, statement, envelope)| (statement, envelope)).unzip();
        let holds = [
            change.as_ref().map(|it| it.is_genuine(&self.repo.full_name(), &keys)),
            envelope.as_ref().map(|it| it.open::<Evidence>(&keys).is_ok()),
        ];
        let intent = change
            .as_ref()
            .and_then(|change| change.intent.clone())
            .or(statement.as_ref().map(|it| it.intent.id.clone()));
        let issue = intent.as_ref().and_then(|intent| self.stored_thread(intent.strip_prefix('#')?.parse().ok()?).ok());
        Ok(CommitEvidence {
            subject: commit.subject().into(),
            intent_title: issue.map(|issue| issue.title),
            trusted: holds.contains(&Some(true)) && !holds.contains(&Some(false)),
            results: self.reports(&commit.id)?,
            sessions: self.sessions_behind(&commit, change.as_ref().map(|change| &change.by))?,
            commit: commit.id,
            intent,
            change,
            fit,
            statement,
            envelope,
        })
    }
}

impl Driver {
    /// The commits that a server makes in merging get their records before the branch moves, as pushed ones do.
    pub(crate) async fn record_merge(self: &Arc<Self>, context: &Context, placed: &Placed) -> Result<()> {
        let run = self.run();
        let Some(place) = &run.order.hosted else { return Ok(()) };
        let (grant, who) =
            (self.engine.own_grant(&place.repo)?, Principal { person: run.heard.merging.by, token: None });
        let made =
            History::Copy(&context.verifier.mirror).commits(&[&placed.commit, &format!("^{}", placed.onto)]).await?;
        Grant { member: Member { who, ..grant.member }, ..grant }.record_changes(made).await
    }
}
