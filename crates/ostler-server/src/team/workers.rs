//! The one route of a server's workers. Each request becomes a connection of their own protocol.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper_util::rt::TokioIo;
use ostler_engine::Problem;
use ostler_engine::workers::PROTOCOL;

use super::api::Denied;
use super::{Team, Visitor, text_of};

pub(super) fn routes() -> Router<Arc<Team>> {
    Router::new().route("/api/workers", get(upgrade))
}

async fn upgrade(Visitor { engine, who, .. }: Visitor, request: Request) -> Result<Response, Denied> {
    engine.admit_worker(&who)?;
    if text_of(request.headers(), header::UPGRADE) != Some(PROTOCOL) {
        return Err(
            Problem::usage(format!("this server speaks {PROTOCOL}, and a worker must be of the same release")).into()
        );
    }
    tokio::spawn(async move {
        let served = async {
            engine.serve_worker(&who, TokioIo::new(hyper::upgrade::on(request).await.map_err(Problem::internal)?)).await
        };
        served.await.unwrap_or_else(|problem| eprintln!("a worker's connection failed: {problem}"));
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)])
        .into_response())
}
