//! The team server's pages. Their forms call the REST routes.

use std::sync::Arc;

use askama::Template;
use axum::Router;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, Uri};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use ostler_core::hosting::{Offer, Remark, Report, Scope, Seat, Thread};
use ostler_core::run::Unmet;
use ostler_core::{name_of, text};
use ostler_engine::hosting::{CommitEvidence, Grant, Member, Select};
use ostler_engine::{Problem, Result, RunView};
use serde::Deserialize;

use super::api::{Denied, in_words};
use super::sign_in::sign_in_page;
use super::{Team, Visitor};
use crate::web::diff::Diff;

const ROWS: u32 = 50;

type Visit = std::result::Result<Visitor, Denied>;

/// What every page has around it.
#[derive(Default)]
pub(super) struct Frame {
    pub user: Option<String>,
    site: String,
    /// The last operation that the page reflects.
    pub seq: u64,
    /// The repository whose events it follows.
    pub repo: Option<String>,
}

impl Frame {
    fn name(&self, value: impl serde::Serialize) -> String {
        name_of(value).replace('_', " ").to_lowercase()
    }

    fn short<'a>(&self, commit: &'a str) -> &'a str {
        text::short_sha(commit)
    }

    fn exact(&self, words: &str) -> String {
        text::visible(&words.replace("\r\n", "\n"))
    }

    /// Whether a form would be of any use.
    fn may(&self, member: &Member, scope: Scope) -> bool {
        member.require(scope).is_ok()
    }
}

pub(super) fn routes() -> Router<Arc<Team>> {
    Router::new()
        .route("/", get(home))
        .route("/{owner}", get(org))
        .route("/{owner}/{repo}", get(threads))
        .route("/{owner}/{repo}/issues", get(threads))
        .route("/{owner}/{repo}/pulls", get(threads))
        .route("/{owner}/{repo}/issues/{number}", get(thread))
        .route("/{owner}/{repo}/pull/{number}", get(thread))
        .route("/{owner}/{repo}/commit/{commit}", get(commit))
}

#[derive(Template)]
#[template(path = "team/problem.html")]
struct ProblemPage {
    frame: Frame,
    words: String,
}

/// Any problem in making a page is itself shown as one.
async fn page<T: Template>(visit: Visit, uri: &Uri, make: impl AsyncFnOnce(&Visitor, Frame) -> Result<T>) -> Response {
    let Ok(visitor) = visit else { return sign_in_page(StatusCode::UNAUTHORIZED, uri.path(), None) };
    let frame = || Frame { user: Some(visitor.who.person.to_string()), site: visitor.site.clone(), ..Frame::default() };
    let made = async {
        make(&visitor, Frame { seq: visitor.engine.last_operation()?, ..frame() })
            .await?
            .render()
            .map_err(Problem::internal)
    };
    made.await.map(|html| Html(html).into_response()).unwrap_or_else(|mut problem| {
        (
            crate::status_of(&problem),
            Html(ProblemPage { frame: frame(), words: in_words(&mut problem) }.render().unwrap_or_default()),
        )
            .into_response()
    })
}

fn enter(visitor: &Visitor, frame: Frame, owner: &str, name: &str) -> Result<(Frame, Grant)> {
    let grant = visitor.engine.grant(&visitor.who, owner, name.trim_end_matches(".git"), Scope::RepoRead)?;
    Ok((Frame { repo: Some(grant.repo.full_name()), ..frame }, grant))
}

#[derive(Template)]
#[template(path = "team/home.html")]
struct Home {
    frame: Frame,
    orgs: Vec<(Member, Vec<Grant>)>,
}

async fn home(visit: Visit, uri: Uri) -> Response {
    page(visit, &uri, async |visitor, frame| {
        let orgs = visitor
            .engine
            .memberships(&visitor.who)?
            .into_iter()
            .map(|member| member.repos().map(|repos| (member, repos)));
        Ok(Home { frame, orgs: orgs.collect::<Result<_>>()? })
    })
    .await
}

#[derive(Template)]
#[template(path = "team/org.html")]
struct OrgPage {
    frame: Frame,
    member: Member,
    repos: Vec<Grant>,
    seats: Vec<Seat>,
    /// What is counted, how much of it is used, and its quota.
    meters: [(&'static str, u64, u64); 3],
}

async fn org(visit: Visit, uri: Uri, Path(name): Path<String>) -> Response {
    page(visit, &uri, async |visitor, frame| {
        let member = visitor.engine.member(&visitor.who, &name, Scope::RepoRead)?;
        let (repos, quota, [git, today]) =
            (member.repos()?, member.org.quota, member.usage()?.map(|bytes| bytes >> 20));
        let meters = [
            ("Repositories", repos.len() as u64, quota.repos),
            ("MiB of git", git, quota.git_mib),
            ("MiB of text today", today, quota.daily_mib),
        ];
        Ok(OrgPage { frame, seats: member.seats()?, repos, meters, member })
    })
    .await
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Listing {
    closed: bool,
    skip: u32,
}

#[derive(Template)]
#[template(path = "team/threads.html")]
struct Threads {
    frame: Frame,
    grant: Grant,
    tab: &'static str,
    listing: Listing,
    /// An open pull request has the worst of its results.
    rows: Vec<(Thread, Option<Report>)>,
}

async fn threads(
    visit: Visit,
    uri: Uri,
    Path((owner, name)): Path<(String, String)>,
    Query(listing): Query<Listing>,
) -> Response {
    page(visit, &uri, async |visitor, frame| {
        let (frame, grant) = enter(visitor, frame, &owner, &name)?;
        let (tab, kind) =
            if uri.path().split('/').nth(3) == Some("issues") { ("issues", "issue") } else { ("pulls", "pull") };
        let tags = Vec::from_iter(
            ["open", "closed", "merged"]
                .iter()
                .filter(|state| (**state != "open") == listing.closed)
                .map(|state| format!("{kind} {state}")),
        );
        let mut rows = Vec::new();
        for thread in grant
            .threads(&Select { tags, newest_first: true, offset: listing.skip, limit: Some(ROWS), ..Select::default() })
            .await?
        {
            let results =
                thread.offer.as_ref().filter(|_| !listing.closed).map(|offer| grant.results(offer)).transpose()?;
            rows.push((thread, results.into_iter().flatten().max_by_key(|report| report.state)));
        }
        Ok(Threads { frame, grant, tab, listing, rows })
    })
    .await
}

#[derive(Template)]
#[template(path = "team/thread.html")]
struct ThreadPage {
    frame: Frame,
    grant: Grant,
    thread: Thread,
    remarks: Vec<Remark>,
    pull: Option<Proposal>,
    /// Those that are bound to it.
    commits: Vec<String>,
}

struct Proposal {
    offer: Offer,
    run: Option<RunView>,
    results: Vec<Report>,
    unmet: Vec<Unmet>,
    diff: std::result::Result<Diff, String>,
}

impl Proposal {
    fn verdict(&self) -> Option<&ostler_core::verdict::Verdict> {
        self.run.as_ref()?.verdict.as_ref()
    }

    fn awaits_acceptance(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.decision.is_some())
    }
}

async fn thread(visit: Visit, uri: Uri, Path((owner, name, number)): Path<(String, String, String)>) -> Response {
    page(visit, &uri, async |visitor, frame| {
        let (frame, grant) = enter(visitor, frame, &owner, &name)?;
        let (thread, mut pull) =
            (grant.thread(number.parse().map_err(|_| Problem::not_found("that number"))?).await?, None);
        if let Some(offer) = thread.offer.clone() {
            let (diff, unmet) = tokio::join!(grant.diff(&offer.base, &offer.head), grant.unmet(&thread));
            let diff = diff
                .map(|patch| Diff::of(&String::from_utf8_lossy(&patch)))
                .map_err(|mut problem| in_words(&mut problem));
            pull = Some(Proposal {
                run: grant.view_of(&offer)?,
                results: grant.results(&offer)?,
                unmet: unmet?,
                diff,
                offer,
            });
        }
        let mut remarks =
            grant.remarks(thread.number, Select { newest_first: true, limit: Some(5 * ROWS), ..Select::default() })?;
        remarks.reverse();
        let bound =
            grant.changes(Select { limit: Some(ROWS), ..Select::default().tagged(format!("#{}", thread.number)) })?;
        Ok(ThreadPage {
            frame,
            commits: bound.into_iter().map(|change| change.commit).collect(),
            grant,
            thread,
            remarks,
            pull,
        })
    })
    .await
}

#[derive(Template)]
#[template(path = "team/commit.html")]
struct CommitPage {
    frame: Frame,
    grant: Grant,
    evidence: CommitEvidence,
}

async fn commit(visit: Visit, uri: Uri, Path((owner, name, commit)): Path<(String, String, String)>) -> Response {
    page(visit, &uri, async |visitor, frame| {
        let (frame, grant) = enter(visitor, frame, &owner, &name)?;
        Ok(CommitPage { frame, evidence: grant.evidence(&commit).await?, grant })
    })
    .await
}
