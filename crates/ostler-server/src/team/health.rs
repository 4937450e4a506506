//! Liveness, readiness and metrics.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use ostler_core::hosting::Scope;
use ostler_engine::Problem;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::api::Denied;
use super::{Team, Visitor};

/// Finding out starts a sandbox, and anyone may ask.
const READINESS_HOLDS: std::time::Duration = std::time::Duration::from_secs(2);

pub(super) type Readiness = tokio::sync::Mutex<Option<(Instant, bool)>>;
type Labels = [(&'static str, String); 2];

pub(super) struct Metrics(Family<Labels, Histogram, fn() -> Histogram>);

impl Default for Metrics {
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9))))
    }
}

pub(super) fn routes() -> Router<Arc<Team>> {
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready)).route("/metrics", get(metrics))
}

/// A route is counted by its pattern, which holds no one's names.
pub(super) async fn measure(State(team): State<Arc<Team>>, request: Request, next: Next) -> Response {
    let (route, started) =
        (request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned(), Instant::now());
    let response = next.run(request).await;
    team.metrics
        .0
        .get_or_create(&[("route", route), ("status", response.status().as_str().into())])
        .observe(started.elapsed().as_secs_f64());
    response
}

async fn ready(State(team): State<Arc<Team>>) -> (StatusCode, &'static str) {
    let mut known = team.readiness.lock().await;
    if known.is_none_or(|(at, _)| at.elapsed() > READINESS_HOLDS) {
        let is_ready =
            team.engine.readiness().await.inspect_err(|problem| eprintln!("not ready: {}", problem.in_full())).is_ok();
        *known = Some((Instant::now(), is_ready));
    }
    match *known {
        Some((_, true)) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "not ready; the server's log says why\n"),
    }
}

async fn metrics(visitor: Visitor) -> Result<impl IntoResponse, Denied> {
    visitor.who.require(Scope::MetricsRead)?;
    let (mut registry, mut text) = (Registry::with_prefix("ostler"), String::new());
    registry.register("request_seconds", "Time to a response's first byte", visitor.team.metrics.0.clone());
    let gauges = [
        ("repositories", "Repositories"),
        ("open_pull_requests", "Open pull requests"),
        ("runs_under_way", "Verifications and merges under way"),
    ];
    for ((name, help), count) in gauges.into_iter().zip(visitor.engine.census()?) {
        registry.register(name, help, ConstGauge::new(count as i64));
    }
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(Problem::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
