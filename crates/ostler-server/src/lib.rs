//! What the daemon serves: these routes on its private socket, the HTTP API and the cockpit on loopback, and a
//! team server on its own address.
//!
//! This crate knows neither SQL nor sandboxes.

mod attention;
mod groups;
mod openapi;
mod operations;
mod team;
mod web;

use std::path::PathBuf;
use std::sync::Arc;

pub use attention::Call;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
pub use openapi::openapi;
pub use operations::{Access, OPERATIONS};
use ostler_core::verdict::Verdict;
use ostler_engine::record::PublicKey;
use ostler_engine::{
    Caller, CheckRequest, CommandRequest, CostReport, Cursor, Diagnosis, DryRun, Engine, HarnessState, LogPage,
    Problem, ProblemKind, ProposeRequest, ReviseRequest, RunRequest, RunView, SpaceReport, TASK_BYTES_MAX, TestFiles,
    UndoRequest, Undone,
};
use serde::{Deserialize, Serialize};
pub use team::{Listening, Route, Serving, team_openapi, team_routes};
use tokio::net::UnixListener;
use tokio::sync::Notify;
pub use web::Entrance;

/// JSON can spell one byte of a task with six.
const BODY_BYTES_MAX: usize = 6 * TASK_BYTES_MAX + (4 << 20);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub pid: u32,
    pub version: String,
    /// Tells apart two builds with one version number.
    pub build: String,
    /// A run waits for keys that were lost in a restart.
    pub needs_keys: bool,
    pub runs_under_way: usize,
    /// Its address, where it is a team server.
    pub serving: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Lookup {
    pub caller: Caller,
    pub prefix: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// Whose repository to list. With none, all are.
    pub caller: Option<Caller>,
    pub limit: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Init {
    pub caller: Caller,
    pub check: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    operation: u64,
    entry: u64,
    sessions: bool,
    wait: bool,
    stat: bool,
    days: u32,
}

struct Daemon {
    engine: Arc<Engine>,
    web: Arc<web::Web>,
    build: String,
    serving: Option<String>,
    stop: Notify,
}

struct Refused(Problem);

type Reply<T> = Result<Json<T>, Refused>;
type Shared = State<Arc<Daemon>>;

impl From<Problem> for Refused {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

fn status_of(problem: &Problem) -> StatusCode {
    match problem.kind {
        ProblemKind::Usage => StatusCode::BAD_REQUEST,
        ProblemKind::Refused => StatusCode::CONFLICT,
        ProblemKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ProblemKind::Forbidden => StatusCode::FORBIDDEN,
        ProblemKind::NotFound => StatusCode::NOT_FOUND,
        ProblemKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        (status_of(&self.0), Json(self.0)).into_response()
    }
}

/// Serves until a client asks the daemon to stop, or `signal` comes. A team server first finishes its requests.
pub async fn serve(
    listener: UnixListener,
    engine: Arc<Engine>,
    build: String,
    public: Option<Listening>,
    signal: impl Future<Output = ()>,
) -> std::io::Result<()> {
    let (team, serving) = (team::Team::new(engine.clone(), public.as_ref()), public.as_ref().map(|it| it.url.clone()));
    let daemon = Arc::new(Daemon { web: web::Web::new(engine.clone()), engine, build, serving, stop: Notify::new() });
    let routes = Router::new()
        .route("/v1/daemon", get(status))
        .route("/v1/daemon/stop", post(stop))
        .route("/v1/keys", post(offer_keys))
        .route("/v1/doctor", post(doctor))
        .route("/v1/cost", post(cost))
        .route("/v1/forget", post(forget))
        .route("/v1/gc", post(gc))
        .route("/v1/spool/flush", post(flush))
        .route("/v1/key", get(public_key))
        .route("/v1/key/rotate", post(rotate_key))
        .route("/v1/harnesses", post(harnesses))
        .route("/v1/runs/{id}/tests", get(proposed_tests))
        .route("/v1/init", post(init))
        .route("/v1/check", post(check))
        .route("/v1/runs", post(submit))
        .route("/v1/runs/list", post(list))
        .route("/v1/runs/resolve", post(resolve))
        .route("/v1/runs/{id}", get(show))
        .route("/v1/runs/{id}/log", get(log))
        .route("/v1/runs/{id}/diff", get(diff))
        .route("/v1/runs/{id}/dry-run", post(dry_run))
        .route("/v1/runs/{id}/revise", post(revise))
        .route("/v1/runs/{id}/publish", post(publish))
        .route("/v1/proposals", post(propose))
        .route("/v1/undo", post(undo))
        .route("/v1/runs/{id}/commands", post(command))
        .route("/v1/pushes/{ticket}", post(admit_push))
        .merge(attention::routes())
        .merge(groups::routes())
        .layer(DefaultBodyLimit::max(BODY_BYTES_MAX))
        .with_state(daemon.clone())
        .merge(team.for_the_operator());
    let stop = async {
        tokio::select! {
            // The pause lets the reply to the stop request leave.
            () = async { daemon.stop.notified().await; tokio::time::sleep(std::time::Duration::from_millis(10)).await } => {}
            () = signal => {}
        }
    };
    let end = async {
        match public {
            Some(public) => public.serve(team, stop).await,
            None => stop.await,
        }
    };
    // The socket stays open to the end, since a push that is finishing needs it.
    tokio::select! {
        served = axum::serve(listener, routes) => served,
        () = end => Ok(()),
    }
}

async fn admit_push(
    State(daemon): Shared,
    Path(ticket): Path<String>,
    Json(arrival): Json<ostler_engine::hosting::Arrival>,
) -> Reply<()> {
    Ok(Json(daemon.engine.admit_push(&ticket, arrival).await?))
}

async fn status(State(daemon): Shared) -> Reply<DaemonStatus> {
    Ok(Json(DaemonStatus {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").into(),
        build: daemon.build.clone(),
        needs_keys: daemon.engine.needs_keys()?,
        runs_under_way: daemon.engine.runs_under_way()?,
        serving: daemon.serving.clone(),
    }))
}

async fn stop(State(daemon): Shared) -> Reply<Vec<String>> {
    let halted = daemon.engine.halt_all().await;
    daemon.stop.notify_one();
    Ok(Json(halted?))
}

async fn offer_keys(State(daemon): Shared, Json(caller): Json<Caller>) -> Reply<()> {
    Ok(Json(daemon.engine.offer_keys(caller).await?))
}

async fn doctor(State(daemon): Shared, Json(caller): Json<Caller>) -> Json<Vec<Diagnosis>> {
    Json(daemon.engine.doctor(&caller).await)
}

async fn cost(State(daemon): Shared, Query(options): Query<Options>, Json(caller): Json<Caller>) -> Reply<CostReport> {
    Ok(Json(daemon.engine.cost(&caller, options.days).await?))
}

async fn forget(State(daemon): Shared, Json(caller): Json<Caller>) -> Reply<Vec<String>> {
    Ok(Json(daemon.engine.forget_failures(&caller).await?))
}

async fn init(State(daemon): Shared, Json(init): Json<Init>) -> Reply<(PathBuf, String)> {
    Ok(Json(daemon.engine.init(&init.caller, init.check.as_deref()).await?))
}

async fn check(State(daemon): Shared, Json(request): Json<CheckRequest>) -> Reply<Verdict> {
    Ok(Json(daemon.engine.check(request).await?))
}

async fn submit(State(daemon): Shared, Json(request): Json<RunRequest>) -> Reply<RunView> {
    Ok(Json(daemon.engine.submit(request).await?))
}

async fn list(State(daemon): Shared, Json(listing): Json<Listing>) -> Reply<Vec<RunView>> {
    Ok(Json(daemon.engine.list(listing.caller.as_ref(), listing.limit).await?))
}

async fn resolve(State(daemon): Shared, Json(lookup): Json<Lookup>) -> Reply<String> {
    Ok(Json(daemon.engine.resolve(lookup.prefix.as_deref(), &lookup.caller).await?))
}

async fn show(State(daemon): Shared, Path(id): Path<String>) -> Reply<RunView> {
    Ok(Json(daemon.engine.show(&id)?))
}

async fn log(State(daemon): Shared, Path(id): Path<String>, Query(options): Query<Options>) -> Reply<LogPage> {
    let cursor = Cursor { operation: options.operation, entry: options.entry };
    Ok(Json(daemon.engine.log(&id, cursor, options.sessions, options.wait).await?))
}

async fn diff(
    State(daemon): Shared,
    Path(id): Path<String>,
    Query(options): Query<Options>,
) -> Result<Vec<u8>, Refused> {
    Ok(daemon.engine.diff(&id, options.stat).await?)
}

async fn command(State(daemon): Shared, Path(id): Path<String>, Json(request): Json<CommandRequest>) -> Reply<RunView> {
    Ok(Json(daemon.engine.command(&id, request).await?))
}

async fn proposed_tests(State(daemon): Shared, Path(id): Path<String>) -> Reply<TestFiles> {
    Ok(Json(daemon.engine.proposed_tests(&id).await?))
}

async fn harnesses(State(daemon): Shared, Json(caller): Json<Caller>) -> Reply<Vec<HarnessState>> {
    Ok(Json(daemon.engine.harnesses(&caller).await?))
}

async fn gc(State(daemon): Shared) -> Reply<SpaceReport> {
    Ok(Json(daemon.engine.gc().await?))
}

async fn flush(State(daemon): Shared) -> Reply<usize> {
    Ok(Json(daemon.engine.flush().await?))
}

async fn public_key(State(daemon): Shared) -> Reply<PublicKey> {
    Ok(Json(daemon.engine.public_key()?))
}

async fn rotate_key(State(daemon): Shared) -> Reply<PublicKey> {
    Ok(Json(daemon.engine.rotate_key()?))
}

async fn dry_run(State(daemon): Shared, Path(id): Path<String>, Json(caller): Json<Caller>) -> Reply<DryRun> {
    Ok(Json(daemon.engine.dry_run(&id, caller).await?))
}

async fn revise(State(daemon): Shared, Path(id): Path<String>, Json(request): Json<ReviseRequest>) -> Reply<RunView> {
    Ok(Json(daemon.engine.revise(&id, request).await?))
}

async fn publish(State(daemon): Shared, Path(id): Path<String>, Json(caller): Json<Caller>) -> Reply<RunView> {
    Ok(Json(daemon.engine.publish(&id, caller).await?))
}

async fn propose(State(daemon): Shared, Json(request): Json<ProposeRequest>) -> Reply<RunView> {
    Ok(Json(daemon.engine.propose(request).await?))
}

async fn undo(State(daemon): Shared, Json(request): Json<UndoRequest>) -> Reply<Undone> {
    Ok(Json(daemon.engine.undo(request).await?))
}
