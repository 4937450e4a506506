//! The private socket's routes for hooks, the board, the public operations and the cockpit.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use ostler_core::attention::Watch;
use ostler_engine::Caller;
use ostler_engine::attention::{Answer, HookReply, HookRequest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::web::Entrance;
use crate::{Daemon, Reply, Shared, operations};

/// More rows than a terminal shows.
const BOARD_ROWS: u32 = 200;

#[derive(Serialize, Deserialize)]
pub struct Call<T> {
    pub caller: Caller,
    pub input: T,
}

pub(crate) fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/v1/hooks", post(hook))
        .route("/v1/asks/{id}/wait/{millis}", post(await_answer))
        .route("/v1/asks/{id}/delivered", post(confirm))
        .route("/v1/trailers", post(trailers))
        .route("/v1/board/{seen}", get(board))
        .route("/v1/operations/{name}", post(operate))
        .route("/v1/web", post(open_web))
}

async fn hook(State(daemon): Shared, Json(request): Json<HookRequest>) -> Reply<HookReply> {
    Ok(Json(daemon.engine.hook(request)?))
}

async fn await_answer(State(daemon): Shared, Path((id, millis)): Path<(String, u64)>) -> Json<Option<Answer>> {
    Json(daemon.engine.await_answer(&id, Duration::from_millis(millis)).await)
}

async fn confirm(State(daemon): Shared, Path(id): Path<String>) -> Reply<()> {
    Ok(Json(daemon.engine.confirm(&id)?))
}

async fn trailers(State(daemon): Shared, Json(caller): Json<Caller>) -> Reply<Vec<String>> {
    Ok(Json(daemon.engine.trailers_for(&caller)?))
}

/// Waits up to a second for a board that the client has not seen.
async fn board(State(daemon): Shared, Path(seen): Path<u64>) -> Reply<(u64, Vec<Watch>)> {
    let mut changes = daemon.engine.changes();
    drop(tokio::time::timeout(Duration::from_secs(1), changes.wait_for(|count| *count != seen)).await);
    let count = *changes.borrow();
    Ok(Json((count, daemon.engine.board(BOARD_ROWS)?)))
}

async fn operate(State(daemon): Shared, Path(name): Path<String>, Json(call): Json<Call<Value>>) -> Reply<Value> {
    Ok(Json(operations::call(daemon.engine.clone(), &name, call.caller, call.input).await?))
}

async fn open_web(State(daemon): Shared, Json(call): Json<Call<Option<u16>>>) -> Reply<Entrance> {
    daemon.engine.require_person(&call.caller)?;
    Ok(Json(daemon.web.admit(call.caller, call.input).await?))
}
