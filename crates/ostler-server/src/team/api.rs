//! The table of REST routes, and what every call goes through. The router, the description and MCP's tools come from it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, Request};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::on;
use axum::{Json, Router};
use futures_util::future::BoxFuture;
use ostler_core::hosting::Scope;
use ostler_core::text;
use ostler_engine::hosting::{Grant, Member, Select};
use ostler_engine::{Problem, ProblemKind, Result};
use schemars::{Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Team, Visitor, github_routes, own_routes, text_of};

pub(super) const PREFIX: &str = "/api/v3";
/// Fits 10,000 events of the usual size.
const BODY_BYTES_MAX: usize = 16 << 20;
const BODY_TIME_MAX: Duration = Duration::from_secs(120);

/// What to use in place of a family of GitHub's routes.
const INSTEAD: [(&[&str], &str); 10] = [
    (&["lfs"], "Git LFS is not served. Name another server for it as `lfs.url` in .lfsconfig."),
    (
        &["actions", "check-runs", "check-suites", "deployments"],
        "The server runs the checks of ostler.toml on each pull request: see `gh pr checks`. Other systems use `ostler report`.",
    ),
    (&["protection", "rulesets", "rules"], "Use `ostler repo set --protect BRANCH`, and [land] in ostler.toml."),
    (
        &["contents", "git", "compare", "tarball", "zipball", "tags", "commits"],
        "Use git itself, after `gh repo clone`.",
    ),
    (&["releases", "packages"], "Push a tag with git."),
    (&["collaborators", "teams", "invitations"], "Rights come from the organisation: see `ostler org member`."),
    (&["forks"], "Push a branch to the repository itself, and use `gh pr create`."),
    (&["search"], "Use `gh issue list --search` or `gh pr list --search`."),
    (
        &["labels", "milestones", "projects", "assignees", "requested_reviewers", "reactions"],
        "Say it in a comment, with `gh issue comment` or `gh pr comment`.",
    ),
    (&["keys", "authorizations", "applications"], "Git goes over HTTPS, with a token from `ostler token create`."),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Get,
    /// A GET that takes `page` and `per_page`.
    List,
    Create,
    Post,
    Put,
    Patch,
    Delete,
}

pub struct Route {
    pub name: &'static str,
    pub about: &'static str,
    pub(super) verb: Verb,
    pub path: &'static str,
    /// With none, any valid token will do.
    pub scope: Option<Scope>,
    /// Of its query for a GET, and else of its body.
    pub input: fn(&mut SchemaGenerator) -> Schema,
    pub(super) call: fn(Call) -> BoxFuture<'static, Result<Answer>>,
}

pub(super) struct Call {
    pub visitor: Visitor,
    route: &'static Route,
    names: HashMap<String, String>,
    uri: Uri,
    body: Bytes,
    pub accept: String,
    pub page: Select,
}

pub(super) enum Answer {
    Json(Value),
    Text(Vec<u8>),
}

pub(super) struct Denied(pub Problem);

/// `$place` is made first, and that checks the token's scope and the user's role.
macro_rules! table {
    ($table:ident: |$call:ident, $place:ident| = $enter:ident, $prefix:literal; $(
        #[doc = $about:literal]
        $verb:ident $path:literal $($scope:ident)?: $name:ident($($(#[$note:meta])* $field:ident: $type:ty),* $(,)?) $body:block
    )*) => {
        pub(super) const $table: &[super::Route] = &[$({
            #[derive(serde::Deserialize, schemars::JsonSchema)]
            #[serde(deny_unknown_fields)]
            struct Input { $($(#[$note])* $field: $type),* }
            super::Route {
                name: stringify!($name),
                about: $about.trim_ascii(),
                verb: super::api::Verb::$verb,
                path: concat!($prefix, $path),
                scope: [$(Some(ostler_core::hosting::Scope::$scope),)? None][0],
                input: <Input as schemars::JsonSchema>::json_schema,
                call: |$call| Box::pin(async move {
                    let $place = &mut $call.$enter()?;
                    let (Input { $($field),* }, _) = ($call.input()?, &$place);
                    Ok(super::api::Answer::from($body))
                }),
            }
        }),*];
    };
}
pub(super) use table;

pub fn team_routes() -> impl Iterator<Item = &'static Route> {
    [
        github_routes::TOP,
        github_routes::OF_ORG,
        github_routes::OF_REPO,
        own_routes::TOP,
        own_routes::OF_ORG,
        own_routes::OF_REPO,
    ]
    .into_iter()
    .flatten()
}

impl From<Value> for Answer {
    fn from(value: Value) -> Self {
        Self::Json(value)
    }
}

impl From<Vec<Value>> for Answer {
    fn from(items: Vec<Value>) -> Self {
        Self::Json(items.into())
    }
}

impl From<()> for Answer {
    fn from((): ()) -> Self {
        Self::Json(Value::Null)
    }
}

impl Route {
    pub fn method(&self) -> Method {
        match self.verb {
            Verb::Get | Verb::List => Method::GET,
            Verb::Create | Verb::Post => Method::POST,
            Verb::Put => Method::PUT,
            Verb::Patch => Method::PATCH,
            Verb::Delete => Method::DELETE,
        }
    }

    pub fn is_paged(&self) -> bool {
        self.verb == Verb::List
    }

    /// The parameters of its path.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.path.split('/').filter_map(|step| step.strip_prefix('{')).map(|name| name.trim_matches(['*', '}']))
    }

    pub(super) fn status(&self) -> StatusCode {
        match self.verb {
            Verb::Create => StatusCode::CREATED,
            Verb::Delete => StatusCode::NO_CONTENT,
            _ => StatusCode::OK,
        }
    }
}

impl Call {
    pub fn name(&self, name: &str) -> &str {
        &self.names[name]
    }

    pub fn number(&self) -> Result<u64> {
        self.name("number").parse().map_err(|_| Problem::not_found("that number"))
    }

    pub fn top(&self) -> Result<Visitor> {
        self.route.scope.map_or(Ok(()), |scope| self.visitor.who.require(scope)).map(|()| self.visitor.clone())
    }

    pub fn org(&self) -> Result<Member> {
        self.visitor.engine.member(&self.visitor.who, self.name("org"), self.route.scope.unwrap_or(Scope::OrgAdmin))
    }

    pub fn repo(&self) -> Result<Grant> {
        self.visitor.engine.grant(
            &self.visitor.who,
            self.name("owner"),
            self.name("repo"),
            self.route.scope.unwrap_or(Scope::RepoAdmin),
        )
    }

    pub fn input<T: DeserializeOwned>(&self) -> Result<T> {
        match self.route.method() {
            Method::GET => {
                Query::try_from_uri(&self.uri).map(|query| query.0).map_err(|error| Problem::usage(error.body_text()))
            }
            _ => serde_json::from_slice(if self.body.is_empty() { b"{}" } else { &self.body })
                .map_err(|error| Problem::usage(format!("the body cannot be used: {error}"))),
        }
    }

    /// For a list that is not paged by the store.
    pub fn page_of<T>(&self, all: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        all.into_iter().skip(self.page.offset as usize).take(self.page.limit.unwrap_or_default() as usize)
    }
}

pub(super) fn routes() -> Router<Arc<Team>> {
    let add = |routes: Router<_>, route: &'static Route| {
        let serve = move |visitor, names, request| dispatch(route, visitor, names, request);
        let handler = on(route.method().try_into().expect("the methods are the usual ones"), serve);
        let routes = if route.path.is_empty() { routes.route(&format!("{PREFIX}/"), handler.clone()) } else { routes };
        routes.route(&format!("{PREFIX}{}", route.path), handler)
    };
    team_routes().fold(Router::new(), add)
}

pub(super) async fn read_body(body: Body, bytes_max: usize) -> Result<Bytes> {
    let read = tokio::time::timeout(BODY_TIME_MAX, axum::body::to_bytes(body, bytes_max))
        .await
        .ok()
        .and_then(|read| read.ok());
    read.ok_or_else(|| {
        Problem::usage(format!("the body is longer than {} KiB, or did not arrive whole", bytes_max >> 10))
    })
}

type Names = std::result::Result<Path<HashMap<String, String>>, PathRejection>;

async fn dispatch(
    route: &'static Route,
    visitor: Visitor,
    names: Names,
    request: Request,
) -> std::result::Result<Response, Denied> {
    let (Path(names), (parts, body)) = (names.map_err(|_| Problem::not_found("that path"))?, request.into_parts());
    let (paging, rest): (Vec<_>, Vec<_>) = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes())
        .partition(|(name, _)| name == "page" || name == "per_page");
    let number =
        |name: &str| paging.iter().find(|(given, _)| given == name).and_then(|(_, value)| value.parse::<u32>().ok());
    let (page, per_page) =
        (number("page").unwrap_or(1).clamp(1, 1 << 20), number("per_page").unwrap_or(30).clamp(1, 100));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(rest).finish();
    let next =
        format!("<{}{}?{query}&per_page={per_page}&page={}>; rel=\"next\"", visitor.site, parts.uri.path(), page + 1);
    let call = Call {
        uri: format!("/?{query}").parse().map_err(Problem::usage)?,
        accept: text_of(&parts.headers, header::ACCEPT).unwrap_or_default().into(),
        body: read_body(body, BODY_BYTES_MAX).await?,
        page: Select { offset: (page - 1) * per_page, limit: Some(per_page), ..Select::default() },
        visitor,
        route,
        names,
    };
    // A client that hangs up must not stop a change halfway.
    let mut response = match tokio::spawn((route.call)(call)).await.map_err(Problem::internal)?? {
        _ if route.verb == Verb::Delete => ().into_response(),
        Answer::Text(text) => ([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], text).into_response(),
        Answer::Json(Value::Array(items)) if route.is_paged() && items.len() == per_page as usize => {
            (HeaderValue::try_from(next).ok().map(|next| [(header::LINK, next)]), Json(items)).into_response()
        }
        Answer::Json(value) => Json(value).into_response(),
    };
    *response.status_mut() = route.status();
    Ok(response)
}

pub(super) async fn not_served(method: Method, uri: Uri) -> Denied {
    let instead = uri.path().rsplit('/').find_map(|step| INSTEAD.iter().find(|(steps, _)| steps.contains(&step)));
    let hint = format!(
        "{}`gh api openapi.json` lists the routes that are.",
        instead.map(|(_, words)| format!("{words} ")).unwrap_or_default()
    );
    Denied(
        Problem::of(ProblemKind::NotFound, format!("{method} {} is not served", text::head(uri.path(), 200)))
            .hint(hint),
    )
}

/// All of a refusal as the one text that gh and git print. What went wrong inside is for the server's log.
pub(super) fn in_words(problem: &mut Problem) -> String {
    if problem.kind == ProblemKind::Internal {
        eprintln!("a request failed: {}", problem.in_full());
        *problem = Problem::internal("the server failed, and its log says why");
    }
    let unmet = problem.unmet.iter().map(|unmet| {
        let command = unmet.command.as_ref().map(|command| format!("\n  Try: {command}")).unwrap_or_default();
        format!(
            "\n- {}: {}\n  {}{command}",
            unmet.requirement,
            unmet.problem.trim_end().replace('\n', "\n    "),
            unmet.remedy
        )
    });
    text::plain(&String::from_iter([problem.in_full()].into_iter().chain(unmet)))
}

impl From<Problem> for Denied {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl IntoResponse for Denied {
    fn into_response(mut self) -> Response {
        // As GitHub has them.
        let status = match crate::status_of(&self.0) {
            StatusCode::BAD_REQUEST => StatusCode::UNPROCESSABLE_ENTITY,
            _ if !self.0.unmet.is_empty() => StatusCode::METHOD_NOT_ALLOWED,
            status => status,
        };
        (status, Json(json!({"message": in_words(&mut self.0), "problem": self.0}))).into_response()
    }
}
