//! The cockpit's pages about one run or session: overview, trajectory, lineage and evidence.

use askama::Template;
use axum::extract::{Path, Query};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use ostler_core::attention::{UNDONE, Watch};
use ostler_core::lifecycle::Phase;
use ostler_core::run::Decision;
use ostler_core::text::head;
use ostler_engine::attention::{InboxItem, items_of};
use ostler_engine::record::{Evidence, Extent, SessionView, Verification};
use ostler_engine::{LogEntry, Result, RunView, TestFiles};
use serde::Deserialize;

use super::Visitor;
use super::diff::Diff;
use super::pages::{Frame, ROWS};
use super::pictures::{self, Node};
use crate::operations::beside;

/// More than a run has attempts.
const LINKED_RUNS_MAX: usize = 20;
const ENTRY_BYTES_MAX: usize = 8000;
const KINDS: [&str; 7] = ["message", "model_call", "tool_call", "handoff", "commit", "test_result", "custom"];
const STEPS: [(&str, &[Phase]); 6] = [
    ("Set up", &[Phase::Queued, Phase::Provisioning]),
    ("Tests", &[Phase::Spec, Phase::AwaitingOracleApproval]),
    ("Build", &[Phase::Building]),
    ("Check", &[Phase::Checking]),
    ("Review", &[Phase::Reviewing]),
    ("Verify", &[Phase::MergeCheck]),
];

type Named = Path<(String, String)>;

pub(super) fn routes() -> Router {
    Router::new()
        .route("/{token}/runs/{id}", get(overview))
        .route("/{token}/runs/{id}/trajectory", get(trajectory))
        .route("/{token}/runs/{id}/lineage", get(lineage))
        .route("/{token}/runs/{id}/evidence", get(evidence))
        .route("/{token}/sessions/{id}", get(trajectory))
}

#[derive(Template)]
#[template(path = "run.html")]
struct Overview {
    frame: Frame,
    run: RunView,
    watch: Watch,
    items: Vec<InboxItem>,
    steps: Vec<(&'static str, &'static str)>,
    task: String,
    diff: Result<Diff>,
    tests: TestFiles,
}

impl Overview {
    fn decision_id(&self) -> &str {
        self.items.first().map_or("none", |item| &item.id)
    }

    fn is_landable(&self) -> bool {
        self.run.phase == Phase::Done
            && self.run.settled
            && self.run.landed.is_none()
            && self.run.followed_by.is_none()
            && !self.run.rolled_back
    }

    /// The operation that takes a comment to the agent, and its field.
    fn comment_route(&self) -> Option<(&str, &str)> {
        match self.run.phase {
            _ if self.run.agent == "none" => None,
            _ if self.run.decision.is_some() => Some(("reject", "note")),
            _ if self.run.governed.is_some() && !self.is_landable() => None,
            _ if self.is_landable() => Some(("revise_run", "note")),
            phase => (!phase.is_terminal()).then_some(("steer_run", "message")),
        }
    }
}

async fn overview(Extension(visitor): Extension<Visitor>, Path((_, id)): Named) -> Response {
    let engine = &visitor.engine;
    let make = async |frame| {
        let (run, passed) = (engine.show(&id)?, engine.phases(&id)?);
        let step = |(name, phases): (&'static str, &[Phase])| match phases.contains(&run.phase) {
            true => (name, "now"),
            false if ["Tests", "Review"].contains(&name) && run.review.status == "skipped" => (name, "skipped"),
            false => (name, if phases.iter().any(|phase| passed.contains(phase)) { "past" } else { "ahead" }),
        };
        let steps = STEPS
            .map(step)
            .into_iter()
            .chain([("Land", if run.landed.is_some() { "past" } else { "ahead" })])
            .collect();
        let asks_about_tests = run.decision.as_ref().is_some_and(|question| question.kind == Decision::Tests);
        let tests = if asks_about_tests { engine.proposed_tests(&id).await? } else { TestFiles::default() };
        let diff = engine.diff(&id, false).await.map(|patch| Diff::of(&String::from_utf8_lossy(&patch)));
        let watch = engine.watch(&id)?.unwrap_or_default();
        Ok(Overview {
            frame,
            run,
            items: items_of(&watch),
            watch,
            steps,
            task: head(&engine.task(&id)?, ENTRY_BYTES_MAX),
            diff,
            tests,
        })
    };
    visitor.page("overview", make).await
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Search {
    session: String,
    kind: String,
    text: String,
    failed: bool,
    after: u64,
}

#[derive(Template)]
#[template(path = "trajectory.html")]
struct Trajectory {
    frame: Frame,
    run: Option<RunView>,
    sessions: Vec<SessionView>,
    search: Search,
    entries: Vec<(u64, LogEntry)>,
    next: Option<u64>,
}

/// Of a run, a row of the board, or a recorded session.
async fn trajectory(
    Extension(visitor): Extension<Visitor>,
    Path((_, id)): Named,
    Query(mut search): Query<Search>,
) -> Response {
    let engine = &visitor.engine;
    let make = async |frame| {
        let archive = engine.archive()?;
        let run = engine.show(&id).or_else(|_| engine.show(&archive.session(&id)?.run.unwrap_or_default())).ok();
        let ids = match (&run, engine.watch(&id)?) {
            (Some(run), _) => run.sessions.clone(),
            (None, Some(watch)) => {
                archive.recorded_as(&watch.agent, &watch.session.unwrap_or_default())?.into_iter().collect()
            }
            (None, None) => vec![id.clone()],
        };
        let sessions = ids.iter().map(|id| archive.session(id)).collect::<Result<Vec<_>>>()?;
        let chosen =
            [&search.session, &id].into_iter().find_map(|id| sessions.iter().find(|session| session.session == *id));
        let (mut entries, mut next) = (Vec::new(), None);
        if let Some(session) =
            chosen.or(sessions.iter().rfind(|session| session.stage.as_deref() == Some("build"))).or(sessions.last())
        {
            search.session = session.session.clone();
            let kind = serde_json::from_value(search.kind.clone().into()).ok();
            let found = archive.page(&search.session, search.after, ROWS as usize, |event| {
                kind.as_ref().is_none_or(|kind| event.header.kind == *kind)
                    && (!search.failed || event.header.status != Default::default())
                    && (event.payload.contains(&search.text) || event.header.name.contains(&search.text))
            })?;
            let entry = |(number, event)| {
                let entry = LogEntry::of(&session.session, event, number <= session.not_retained);
                (number, LogEntry { text: head(&entry.text, ENTRY_BYTES_MAX), ..entry })
            };
            (entries, next) = (found.0.into_iter().map(entry).collect(), found.1);
        }
        Ok(Trajectory { frame, run, sessions, search, entries, next })
    };
    visitor.page("trajectory", make).await
}

#[derive(Template)]
#[template(path = "lineage.html")]
struct Lineage {
    frame: Frame,
    run: RunView,
    nodes: Vec<Node>,
}

async fn lineage(Extension(visitor): Extension<Visitor>, Path((_, id)): Named) -> Response {
    let engine = &visitor.engine;
    let make = async |frame| {
        let (run, archive) = (engine.show(&id)?, engine.archive()?);
        let linked = |from: &RunView, link: fn(&RunView) -> &Option<String>| {
            std::iter::successors(Some(from.clone()), move |run| engine.show(link(run).as_ref()?).ok())
                .take(LINKED_RUNS_MAX)
        };
        let first = linked(&run, |run| &run.follows).last().unwrap_or(run.clone());
        let mut nodes = Vec::new();
        for run in linked(&first, |run| &run.followed_by) {
            let is_undone = engine.watch(&run.id)?.is_some_and(|watch| watch.reason == UNDONE);
            nodes.extend(pictures::nodes(
                &run,
                &run.sessions.iter().map(|id| archive.session(id)).collect::<Result<Vec<_>>>()?,
                is_undone,
            ));
        }
        Ok(Lineage { frame, run, nodes })
    };
    visitor.page("lineage", make).await
}

#[derive(Template)]
#[template(path = "evidence.html")]
struct EvidencePage {
    frame: Frame,
    run: RunView,
    check: Verification,
    statement: Option<Evidence>,
}

impl EvidencePage {
    fn answers(&self) -> [(&str, bool); 3] {
        [
            ("Nothing edited", self.check.chains_ok),
            ("Nothing missing", self.check.emitters_ok),
            ("A signed statement", self.statement.is_some()),
        ]
    }
}

async fn evidence(Extension(visitor): Extension<Visitor>, Path((_, id)): Named) -> Response {
    let (engine, caller) = (visitor.engine.clone(), beside(&visitor.engine, &id, visitor.caller.clone()));
    let make = async |frame| {
        let (run, archive) = (engine.show(&id)?, engine.archive()?);
        let read = async move {
            let check = archive.verify(Some(&id), None, Extent::Whole, &caller).await?;
            let statement = archive
                .evidence(&id, &caller)
                .await
                .ok()
                .filter(|bundle| bundle.trusted)
                .and_then(|bundle| bundle.statement);
            Ok(EvidencePage { frame, run, check, statement })
        };
        ostler_engine::off_the_runtime(read).await
    };
    visitor.page("evidence", make).await
}
