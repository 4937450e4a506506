//! The team server: git, GitHub's APIs, Ostler's own routes, and their pages.

mod api;
mod description;
mod git;
mod github_routes;
mod graphql;
mod health;
mod listen;
mod own_routes;
mod pages;
mod shapes;
mod sign_in;
mod stream;
mod webhooks;
mod workers;

use std::sync::Arc;

pub use api::{Route, team_routes};
use axum::body::HttpBody;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, post};
use axum::{Extension, Router};
use base64::prelude::{BASE64_STANDARD, Engine as _};
pub use description::team_openapi;
pub use listen::{Listening, Serving};
use ostler_engine::hosting::Principal;
use ostler_engine::{Engine, Problem, Result};
use tokio_util::sync::CancellationToken;

use self::api::Denied;

/// What is read before its sender is known.
const SHORT_BODY_BYTES: usize = 64 << 10;

pub(crate) struct Team {
    engine: Arc<Engine>,
    url: String,
    /// The operator gave `url`. Otherwise links follow the name that each request came by.
    is_url_given: bool,
    metrics: health::Metrics,
    readiness: health::Readiness,
    sign_ins: sign_in::SignIns,
    stopping: CancellationToken,
}

/// Marks the requests of the daemon's private socket.
#[derive(Clone)]
struct FromOperator;

/// A request with a valid token. No route that shows or changes anything goes without one.
#[derive(Clone)]
struct Visitor {
    team: Arc<Team>,
    engine: Arc<Engine>,
    who: Principal,
    /// What every link starts with.
    site: String,
}

impl Team {
    pub fn new(engine: Arc<Engine>, public: Option<&Listening>) -> Arc<Self> {
        let (url, is_url_given) = public.map(|it| (it.url.clone(), it.is_url_given)).unwrap_or_default();
        Arc::new(Self {
            engine,
            url,
            is_url_given,
            metrics: Default::default(),
            readiness: Default::default(),
            sign_ins: Default::default(),
            stopping: CancellationToken::new(),
        })
    }

    pub fn for_the_operator(self: &Arc<Self>) -> Router {
        api::routes().layer(Extension(FromOperator)).with_state(self.clone())
    }

    fn for_everyone(self: &Arc<Self>) -> Router {
        api::routes()
            .route("/api/graphql", post(graphql::answer))
            .route("/api/{*rest}", any(api::not_served))
            .merge(stream::routes())
            .merge(webhooks::routes())
            .merge(workers::routes())
            .merge(git::routes())
            .merge(health::routes())
            .merge(pages::routes())
            .merge(sign_in::routes())
            .merge(crate::web::assets())
            .fallback(api::not_served)
            .method_not_allowed_fallback(api::not_served)
            .layer(middleware::from_fn_with_state(self.clone(), guard))
            .layer(middleware::from_fn_with_state(self.clone(), health::measure))
            .with_state(self.clone())
    }

    fn site(&self, headers: &HeaderMap) -> String {
        let host = text_of(headers, header::HOST)
            .filter(|host| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte)));
        host.filter(|_| !self.is_url_given).map_or_else(|| self.url.clone(), |host| format!("https://{host}"))
    }
}

fn text_of(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// As gh or git sends it.
fn token_in(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) = text_of(headers, header::AUTHORIZATION)?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return Some(value.trim().into());
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| if password.starts_with("ost_") { password } else { user }.into())
}

impl Visitor {
    fn of(team: &Arc<Team>, parts: &Parts) -> Result<Self> {
        let (who, site) = match parts.extensions.get::<FromOperator>() {
            Some(_) => (Principal::operator(), team.url.clone()),
            None => match team.sign_ins.find(parts) {
                Some(who) => (team.engine.renew(who)?, team.site(&parts.headers)),
                None => (team.engine.authenticate(token_in(&parts.headers).as_deref())?, team.site(&parts.headers)),
            },
        };
        Ok(Self {
            team: team.clone(),
            engine: team.engine.clone(),
            who: who.through_agent(parts.headers.get("x-ostler-agent").map(|name| name.to_str().unwrap_or("agent"))),
            site,
        })
    }
}

impl FromRequestParts<Arc<Team>> for Visitor {
    type Rejection = Denied;

    async fn from_request_parts(parts: &mut Parts, team: &Arc<Team>) -> std::result::Result<Self, Denied> {
        Ok(Self::of(team, parts)?)
    }
}

/// Keeps other sites from acting with a browser's sign-in.
async fn guard(State(team): State<Arc<Team>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let is_ours = match headers.get(header::ORIGIN) {
        Some(origin) => *origin == team.site(headers),
        None => {
            request.method() == Method::GET
                || !headers.contains_key(header::COOKIE)
                || headers.contains_key(header::AUTHORIZATION)
        }
    };
    let mut response = match with_short_body(request).await {
        Ok(request) if is_ours => next.run(request).await,
        Ok(_) => Denied(Problem::forbidden("the Origin is not this server's")).into_response(),
        Err(problem) => Denied(problem).into_response(),
    };
    crate::web::harden(&mut response);
    response
}

/// A refusal that left the body unread would end the connection, under the client's next request.
async fn with_short_body(request: Request) -> Result<Request> {
    let (parts, body) = request.into_parts();
    let is_short = body.size_hint().upper().is_some_and(|bytes| (1..=SHORT_BODY_BYTES as u64).contains(&bytes));
    Ok(Request::from_parts(parts, if is_short { api::read_body(body, SHORT_BODY_BYTES).await?.into() } else { body }))
}
