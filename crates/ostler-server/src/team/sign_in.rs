//! A browser's sign-in. Its cookie is no token, since a browser sends that to every port of the host.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use askama::Template;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use ostler_core::sha256;
use ostler_engine::ProblemKind;
use ostler_engine::hosting::{Principal, random_secret};

use super::api::{Denied, read_body};
use super::pages::Frame;
use super::{Team, text_of};

const COOKIE: &str = "__Host-ostler";
const LIFETIME: Duration = Duration::from_secs(12 * 60 * 60);
/// For one user. The oldest makes way.
const SIGN_INS_MAX: usize = 50;

/// By the digests of their cookies. A restart ends them.
#[derive(Default)]
pub(super) struct SignIns(Mutex<HashMap<String, (Principal, Instant)>>);

#[derive(Template)]
#[template(path = "team/login.html")]
struct SignIn<'a> {
    frame: Frame,
    next: &'a str,
    refusal: Option<String>,
}

fn key_in(headers: &HeaderMap) -> Option<String> {
    text_of(headers, header::COOKIE)?
        .split("; ")
        .find_map(|pair| pair.strip_prefix(COOKIE)?.strip_prefix('='))
        .map(sha256)
}

impl SignIns {
    fn all(&self) -> MutexGuard<'_, HashMap<String, (Principal, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A cookie makes no token, so that it cannot outlast itself.
    pub fn find(&self, parts: &Parts) -> Option<Principal> {
        let key = key_in(&parts.headers)
            .filter(|_| !parts.headers.contains_key(header::AUTHORIZATION) && parts.uri.path() != "/api/v3/tokens")?;
        self.all().get(&key).filter(|(_, since)| since.elapsed() < LIFETIME).map(|(who, _)| who.clone())
    }

    fn add(&self, secret: &str, who: Principal) {
        let mut all = self.all();
        let mut own = Vec::from_iter(
            all.values().filter(|(other, _)| other.person.user == who.person.user).map(|(_, since)| *since),
        );
        own.sort();
        let oldest = own.first().filter(|_| own.len() >= SIGN_INS_MAX);
        all.retain(|_, (_, since)| since.elapsed() < LIFETIME && Some(&*since) != oldest);
        all.insert(sha256(secret), (who, Instant::now()));
    }
}

pub(super) fn routes() -> Router<Arc<Team>> {
    Router::new()
        .route("/login", get(async || sign_in_page(StatusCode::OK, "/", None)).post(sign_in))
        .route("/logout", post(sign_out))
}

pub(super) fn sign_in_page(status: StatusCode, next: &str, refusal: Option<String>) -> Response {
    (status, Html(SignIn { frame: Frame::default(), next, refusal }.render().unwrap_or_default())).into_response()
}

fn cookie(secret: &str, lifetime: Duration) -> [(header::HeaderName, String); 1] {
    [(
        header::SET_COOKIE,
        format!("{COOKIE}={secret}; Path=/; Secure; HttpOnly; SameSite=Lax; Max-Age={}", lifetime.as_secs()),
    )]
}

async fn sign_in(State(team): State<Arc<Team>>, request: Request) -> Result<Response, Denied> {
    let body = read_body(request.into_body(), 8 << 10).await?;
    let [token, next] = ["token", "next"]
        .map(|name| form_urlencoded::parse(&body).find(|(given, _)| given == name).unwrap_or_default().1);
    // Anything else could lead to another site.
    let is_own = |next: &&str| {
        next.starts_with('/')
            && !next.starts_with("//")
            && next.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte))
    };
    let (next, secret) = (Some(&*next).filter(is_own).unwrap_or("/"), random_secret()?);
    match team.engine.authenticate(Some(token.trim())) {
        Ok(who) => team.sign_ins.add(&secret, who),
        Err(problem) if problem.kind == ProblemKind::Unauthenticated => {
            return Ok(sign_in_page(StatusCode::UNAUTHORIZED, next, Some(problem.message)));
        }
        Err(problem) => return Err(problem.into()),
    }
    Ok((cookie(&secret, LIFETIME), Redirect::to(next)).into_response())
}

async fn sign_out(State(team): State<Arc<Team>>, headers: HeaderMap) -> impl IntoResponse {
    team.sign_ins.all().remove(&key_in(&headers).unwrap_or_default());
    (cookie("", Duration::ZERO), Redirect::to("/login"))
}
