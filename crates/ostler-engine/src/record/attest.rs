//! Puts a run's commits and checks on record, and signs for its change.

use ostler_core::run::{Run, Save, Tier};
use ostler_core::supervisor::{Event as RunEvent, Input};
use ostler_core::text;
use ostler_core::verdict::{CheckStatus, Verdict};
use ostler_git::History;
use ostler_record::{Boundary, Event, Header, Kind, Status};
use ostler_store::Sessions;
use ostler_verify::Payloads;
use sha2::{Digest, Sha256};

use super::archive::is_complete;
use super::evidence::{self, Approval, Evidence, Intent, SessionHead};
use crate::context::Context;
use crate::driver::Driver;
use crate::session::Session;
use crate::{Problem, Result, now};

impl Driver {
    /// Takes a save as the run's work. Once its author has finished, each of its commits gets the run's trailers.
    pub(crate) async fn take_save(
        self: &std::sync::Arc<Self>,
        context: &Context,
        session: &Session,
        mut save: Save,
        is_finished: bool,
    ) -> Result<()> {
        let (run, history) = (self.run(), History::Copy(&context.verifier.mirror));
        if is_finished && save.head != run.order.start {
            let start = format!("^{}", run.order.start);
            let mut commits = history.commits(&[&save.head, &start]).await?;
            if commits.iter().any(|commit| commit.message != run.stamp(&commit.message)) {
                // What the agent merged from a newer base is not its own.
                let base = context.base_tip(&run.order.base_branch).await.unwrap_or(run.order.base.clone());
                commits = history.commits(&[&save.head, &start, &format!("^{base}")]).await?;
            }
            let ids = history.reword(&commits, |commit| run.stamp(&commit.message)).await?;
            if let Some(head) = ids.first().filter(|head| **head != save.head) {
                context.verifier.mirror.keep(&run.order.id, &[head]).await?;
                save.head = head.clone();
            }
            let is_new = |id: &String| {
                self.engine.store.sessions(Sessions::ThatMade(id), 1).is_ok_and(|makers| makers.is_empty())
            };
            let made = ids.iter().zip(&commits).rev().filter(|(id, _)| is_new(id));
            session.record(made.map(|(id, commit)| Event::commit(id, commit.subject(), 0)).collect());
        }
        self.feed(Input::Saved(save))
    }

    /// Adds the checks' results to the run's latest session.
    pub(crate) fn record_checks(&self, run: &Run, verdict: &Verdict) -> Result<()> {
        let (store, at) = (&self.engine.store, now());
        let Some(session) =
            store.sessions(Sessions::OfRun(&run.order.id), 1)?.pop().filter(|_| !verdict.checks.is_empty())
        else {
            return Ok(());
        };
        let result = |check: &ostler_core::verdict::Check| {
            let status = match check.status {
                CheckStatus::Passed | CheckStatus::Flaky => Status::Success,
                CheckStatus::Failed | CheckStatus::Accepted => Status::Failure,
                CheckStatus::Skipped => Status::Unresolved,
            };
            let header = Header {
                at,
                kind: Kind::TestResult,
                status,
                name: check.name.clone(),
                commit: verdict.merged.clone(),
                ..Header::default()
            };
            Event { header, payload: check.detail.clone() }
        };
        let events: Vec<Event> = verdict.checks.iter().map(result).collect();
        Ok(store.append(&session, &events, Some(Boundary::Verdict), at)?)
    }

    /// Signs for `commit`, which `verdict` has passed, and files the statement in the user's notes. Safe to repeat.
    pub(crate) async fn attest(&self, context: &Context, run: &Run, verdict: &Verdict, commit: &str) -> Result<()> {
        let (verifier, order, store) = (&context.verifier, &run.order, &self.engine.store);
        let (history, repo) = (History::Copy(&verifier.mirror), &verifier.repo);
        let tree = verdict.tree.clone().ok_or_else(|| Problem::internal("the verdict names no tree"))?;
        let selection = [commit, &format!("^{}", verdict.base), &format!("^{}", order.start)];
        let (patch, commit_sha256, commits, changes, project) = tokio::try_join!(
            history.patch(&verdict.base, &tree),
            history.commit_digest(commit),
            history.commits(&selection),
            verifier.mirror.changes(&verdict.base, &tree),
            async { Ok(verifier.project(&verdict.base).await.ok()) }
        )?;
        // The user's own uncommitted work is part of the change, and not the agent's.
        let lines =
            if order.start == order.base { patch.added } else { history.patch(&order.start, &tree).await?.added };
        let ids = store.sessions(Sessions::OfRun(&order.id), u32::MAX)?;
        let sessions = ids
            .iter()
            .rev()
            .filter_map(|id| store.session(id).transpose())
            .collect::<ostler_store::Result<Vec<_>>>()?;
        let mut models: Vec<String> = sessions.iter().flat_map(|session| session.totals.models.clone()).collect();
        models.sort();
        models.dedup();
        let task = verifier.redactor.redact(&store.task(&order.id)?);
        let evidence = Evidence {
            run: order.id.clone(),
            at: now(),
            intent: Intent {
                id: run.intent().into(),
                title: order.title.clone(),
                sha256: hex::encode(Sha256::digest(&task)),
                text: project.is_some_and(|project| project.record.payloads == Payloads::Full).then_some(task),
            },
            commit: commit.into(),
            commit_sha256,
            tree: tree.clone(),
            base: verdict.base.clone(),
            patch: patch.digest,
            commits: commits.into_iter().map(|commit| commit.id).collect(),
            lines,
            verdict: evidence::Verdict {
                outcome: verdict.outcome,
                sandboxed: verdict.sandboxed,
                checks: verdict.checks.iter().map(|check| (check.name.clone(), check.status)).collect(),
                red_green: verdict.red_green.clone(),
            },
            review: run.review_status().into(),
            approvals: approvals(run, &verifier.identity.name),
            exceptions: verdict.findings.iter().map(|finding| (finding.kind, finding.subject.clone())).collect(),
            agent: order.agent.clone(),
            models,
            cost_micro_usd: run.spend.known_cost().map(|cost| cost.0),
            cost_estimated: run.estimated,
            tokens_in: run.spend.tokens_in,
            tokens_out: run.spend.tokens_out,
            sessions: sessions.into_iter().map(head_of).collect(),
        };
        // A squash keeps the tree, the patch or the trailer, so the note is filed under each.
        let mut keys = vec![tree, evidence::patch_key(repo, &evidence.patch), evidence::run_key(repo, &order.id)];
        keys.extend(evidence.commits.iter().filter(|id| !run.published || *id == commit).cloned());
        let note = store.sign(&evidence)?.to_json();
        let _turn = verifier.shared.turn_at(verifier.mirror.root().join("notes")).await;
        repo.add_note(&keys, &note, &format!("Sign for {} of run {}", text::short_sha(commit), order.id)).await?;
        let paths = changes.iter().map(|change| change.path.to_string_lossy().into()).collect();
        Ok(store.log(Some(&order.id), "ostler", now(), RunEvent::Attested { commit: commit.into(), paths })?)
    }
}

fn head_of(session: ostler_record::Session) -> SessionHead {
    let (complete, about) = (is_complete(&session), session.about);
    SessionHead {
        id: about.id,
        agent: about.agent,
        stage: about.stage,
        events: session.events,
        head: session.head,
        complete,
    }
}

fn approvals(run: &Run, person: &str) -> Vec<Approval> {
    let given = [
        ("tests", run.oracle.as_ref().is_some_and(|oracle| oracle.approved_by_person)),
        ("exceptions", run.exception.is_some()),
        ("ship", run.order.tier == Tier::Ship),
    ];
    given
        .into_iter()
        .filter(|(_, is_given)| *is_given)
        .map(|(of, _)| Approval { of: of.into(), by: person.into() })
        .collect()
}
