//! The cockpit's pages about everything: board, inbox, new run, queue, log and spend.

use askama::Template;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use ostler_core::attention::{LANDING, VERIFIED, Watch};
use ostler_core::money::MicroUsd;
use ostler_core::supervisor::Event;
use ostler_core::{Millis, name_of};
use ostler_engine::attention::InboxItem;
use ostler_engine::{CostLine, CostReport, Filter, Operation, Problem, Result};
use serde::Deserialize;

use super::pictures::{self, Bar, CHART_DAYS};
use super::{Visitor, live};

pub(super) const ROWS: u32 = 100;

/// What every page has around it.
pub(super) struct Frame {
    pub root: String,
    pub here: &'static str,
    /// The last operation that the page reflects.
    pub seq: u64,
    pub inbox: Vec<InboxItem>,
}

impl Frame {
    pub const PLACES: [(&str, &str); 6] = [
        ("board", "Board"),
        ("inbox", "Inbox"),
        ("queue", "Queue"),
        ("log", "Log"),
        ("spend", "Spend"),
        ("new", "New run"),
    ];

    pub fn name(&self, value: impl serde::Serialize) -> String {
        name_of(value).replace('_', " ")
    }

    pub fn dollars(&self, micro_usd: &Option<u64>) -> String {
        micro_usd.map_or("unknown".into(), |amount| MicroUsd(amount).to_string())
    }

    pub fn count(&self, number: &u64, noun: &str) -> String {
        ostler_core::text::count(*number as usize, noun)
    }

    pub fn short<'a>(&self, commit: &'a str) -> &'a str {
        ostler_core::text::short_sha(commit)
    }

    /// Shows what would otherwise hide or reorder text that a person is asked to judge.
    pub fn exact(&self, text: &str) -> String {
        ostler_core::text::visible(text)
    }
}

impl Visitor {
    /// Any problem in making a page is itself shown as one.
    pub(super) async fn page<T: Template>(
        &self,
        here: &'static str,
        make: impl AsyncFnOnce(Frame) -> Result<T>,
    ) -> Response {
        let bare = || Frame { root: self.root.clone(), here, seq: 0, inbox: Vec::new() };
        let frame = || Result::Ok(Frame { seq: self.engine.last_operation()?, inbox: self.engine.inbox()?, ..bare() });
        match async { make(frame()?).await?.render().map_err(Problem::internal) }.await {
            Ok(html) => Html(html).into_response(),
            Err(problem) => {
                let status = if problem.kind == ostler_engine::ProblemKind::Usage {
                    StatusCode::NOT_FOUND
                } else {
                    StatusCode::CONFLICT
                };
                let page = ProblemPage { frame: frame().unwrap_or_else(|_| bare()), problem };
                (status, Html(page.render().unwrap_or_default())).into_response()
            }
        }
    }
}

pub(super) fn routes() -> Router {
    Router::new()
        .route("/{token}/board", get(board))
        .route("/{token}/inbox", get(inbox))
        .route("/{token}/new", get(new_run))
        .route("/{token}/queue", get(queue))
        .route("/{token}/log", get(log))
        .route("/{token}/spend", get(spend))
        .route("/{token}/events", get(live::events))
}

#[derive(Template)]
#[template(path = "problem.html")]
struct ProblemPage {
    frame: Frame,
    problem: Problem,
}

#[derive(Template)]
#[template(path = "board.html")]
struct Board {
    frame: Frame,
    watches: Vec<Watch>,
}

async fn board(Extension(visitor): Extension<Visitor>) -> Response {
    visitor.page("board", async |frame| Ok(Board { frame, watches: visitor.engine.board(ROWS)? })).await
}

#[derive(Template)]
#[template(path = "inbox.html")]
struct Inbox {
    frame: Frame,
}

async fn inbox(Extension(visitor): Extension<Visitor>) -> Response {
    visitor.page("inbox", async |frame| Ok(Inbox { frame })).await
}

#[derive(Template)]
#[template(path = "new.html")]
struct NewRun {
    frame: Frame,
    folder: String,
}

async fn new_run(Extension(visitor): Extension<Visitor>) -> Response {
    visitor
        .page("new", async |frame| Ok(NewRun { frame, folder: visitor.caller.directory.display().to_string() }))
        .await
}

#[derive(Template)]
#[template(path = "queue.html")]
struct Queue {
    frame: Frame,
    landing: Vec<Watch>,
    ready: Vec<Watch>,
}

async fn queue(Extension(visitor): Extension<Visitor>) -> Response {
    let runs = |reason| visitor.engine.runs_that_are(reason, ROWS);
    visitor.page("queue", async |frame| Ok(Queue { frame, landing: runs(LANDING)?, ready: runs(VERIFIED)? })).await
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LogFilter {
    actor: String,
    verb: String,
    run: String,
    path: String,
    before: Option<u64>,
}

struct LogRow {
    seq: u64,
    at: Millis,
    actor: String,
    run: Option<String>,
    verb: String,
    text: String,
    can_undo: bool,
}

#[derive(Template)]
#[template(path = "log.html")]
struct Log {
    frame: Frame,
    filter: LogFilter,
    rows: Vec<LogRow>,
}

async fn log(Extension(visitor): Extension<Visitor>, Query(filter): Query<LogFilter>) -> Response {
    let [actor, verb, run, path] = [&filter.actor, &filter.verb, &filter.run, &filter.path]
        .map(|text| Some(text.trim().to_owned()).filter(|text| !text.is_empty()));
    let wanted = Filter { actor, verb, run, path, before: filter.before, limit: ROWS, ..Filter::default() };
    let row = |Operation { seq, at, actor, run, event }| {
        let stands = |id: &String| {
            visitor.engine.watch(id).ok().flatten().is_some_and(|watch| watch.reason == ostler_core::attention::LANDED)
        };
        let can_undo = matches!(event, Event::Landed { .. }) && run.as_ref().is_some_and(stands);
        let verb = serde_json::json!(event)["verb"].as_str().unwrap_or_default().into();
        LogRow { seq, at, actor, run, verb, text: ostler_engine::describe(&event).1, can_undo }
    };
    visitor
        .page("log", async |frame| {
            Ok(Log { frame, filter, rows: visitor.engine.history(&wanted)?.into_iter().map(row).collect() })
        })
        .await
}

#[derive(Template)]
#[template(path = "spend.html")]
struct Spend {
    frame: Frame,
    bars: Vec<Bar>,
    report: CostReport,
}

impl Spend {
    fn tables(&self) -> [(&str, &[CostLine]); 3] {
        [("Agent", &self.report.by_agent), ("Model", &self.report.by_model), ("Repository", &self.report.by_repository)]
    }

    fn highest(&self) -> MicroUsd {
        MicroUsd(self.bars.iter().map(|bar| bar.spent.0).max().unwrap_or(0))
    }
}

async fn spend(Extension(visitor): Extension<Visitor>) -> Response {
    let report = visitor.engine.cost(&visitor.caller, CHART_DAYS).await;
    visitor
        .page("spend", async |frame| {
            report.map(|report| Spend { frame, bars: pictures::bars(&report, visitor.caller.time_zone()), report })
        })
        .await
}
