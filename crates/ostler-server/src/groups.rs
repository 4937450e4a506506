//! The private socket's routes for bake-offs and swarms.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use ostler_engine::{BakeoffRequest, GroupCommand, GroupView, SwarmRequest};

use crate::{Call, Daemon, Lookup, Options, Reply, Shared};

/// It paces the progress on a terminal.
const WAIT_MAX: Duration = Duration::from_millis(500);

pub(crate) fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/v1/bakeoffs", post(bakeoff))
        .route("/v1/swarms", post(swarm))
        .route("/v1/groups/resolve", post(resolve))
        .route("/v1/groups/{id}", get(show))
        .route("/v1/groups/{id}/commands", post(command))
}

async fn bakeoff(State(daemon): Shared, Json(request): Json<BakeoffRequest>) -> Reply<GroupView> {
    Ok(Json(daemon.engine.start_bakeoff(request).await?))
}

async fn swarm(State(daemon): Shared, Json(request): Json<SwarmRequest>) -> Reply<GroupView> {
    Ok(Json(daemon.engine.start_swarm(request).await?))
}

async fn resolve(State(daemon): Shared, Json(lookup): Json<Lookup>) -> Reply<Option<String>> {
    Ok(Json(daemon.engine.resolve_group(lookup.prefix.as_deref(), &lookup.caller).await?))
}

async fn show(State(daemon): Shared, Path(id): Path<String>, Query(options): Query<Options>) -> Reply<GroupView> {
    Ok(Json(daemon.engine.await_group(&id, if options.wait { WAIT_MAX } else { Duration::ZERO }).await?))
}

async fn command(
    State(daemon): Shared,
    Path(id): Path<String>,
    Json(call): Json<Call<GroupCommand>>,
) -> Reply<GroupView> {
    // A client that hangs up must not leave half of the runs halted.
    let obey = async move { daemon.engine.command_group(&id, call.input, call.caller).await };
    Ok(Json(tokio::spawn(obey).await.map_err(ostler_engine::Problem::internal)??))
}
