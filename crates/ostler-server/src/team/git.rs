//! Git's smart HTTP: each request is handed to git's own back end.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};
use ostler_core::hosting::Scope;
use ostler_engine::hosting::GitRequest;
use ostler_engine::{Problem, ProblemKind, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::api::in_words;
use super::{Team, Visitor, text_of};

/// A client can be this slow to make its pack.
const SILENCE_MAX: Duration = Duration::from_secs(10 * 60);

pub(super) fn routes() -> Router<Arc<Team>> {
    Router::new()
        .route("/{owner}/{repo}/info/refs", get(serve))
        .route("/{owner}/{repo}/git-upload-pack", post(serve))
        .route("/{owner}/{repo}/git-receive-pack", post(serve))
}

/// Git prints a refusal that comes as plain text.
async fn serve(State(team): State<Arc<Team>>, Path(place): Path<(String, String)>, request: Request) -> Response {
    transfer(&team, place, request).await.unwrap_or_else(|mut problem| {
        let challenge = (problem.kind == ProblemKind::Unauthenticated)
            .then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"Ostler\"")]);
        (crate::status_of(&problem), challenge, in_words(&mut problem) + "\n").into_response()
    })
}

async fn transfer(team: &Arc<Team>, (owner, name): (String, String), request: Request) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let (visitor, is_greeting) = (Visitor::of(team, &parts)?, parts.uri.path().ends_with("/refs"));
    let is_push = match if is_greeting {
        parts.uri.query().and_then(|query| query.strip_prefix("service="))
    } else {
        parts.uri.path().rsplit('/').next()
    } {
        Some("git-receive-pack") => true,
        Some("git-upload-pack") => false,
        _ => return Err(Problem::usage("only git's smart protocol is served")),
    };
    let grant = team.engine.grant(
        &visitor.who,
        &owner,
        name.strip_suffix(".git").unwrap_or(&name),
        if is_push { Scope::RepoWrite } else { Scope::RepoRead },
    )?;
    let [protocol, encoding] =
        ["git-protocol", "content-encoding"].map(|name| text_of(&parts.headers, name).unwrap_or_default().into());
    let mut transfer = grant.transfer(GitRequest { is_push, is_greeting, protocol, encoding })?;
    let child = &mut transfer.child;
    let (Some(mut stdin), Some(stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err(Problem::internal("git has no pipes"));
    };
    tokio::spawn(async move {
        let mut pieces = body.into_data_stream();
        while let Ok(Some(Ok(piece))) = timeout(SILENCE_MAX, pieces.next()).await {
            // Where git has refused a pack, the client reads why only after it has sent the rest.
            let _ = stdin.write_all(&piece).await;
        }
    });
    let ended = tokio::spawn(async move {
        let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
        transfer.finish().await.unwrap_or_else(|problem| eprintln!("a push could not be followed up: {problem}"));
    });
    let (mut output, mut response, mut line) =
        (BufReader::with_capacity(64 << 10, stdout), Response::builder(), String::new());
    while (&mut output).take(4096).read_line(&mut line).await? > 0
        && let Some((name, value)) = line.trim_end().split_once(": ")
    {
        response = match name {
            "Status" => response.status(StatusCode::BAD_REQUEST),
            _ => response.header(name, value),
        };
        line.clear();
    }
    let (sender, mut received) = tokio::sync::mpsc::channel(2);
    tokio::spawn(async move {
        // Git ends when its output is dropped, as it is for a client that stops reading.
        let mut pieces = ReaderStream::with_capacity(output, 64 << 10);
        while let Some(piece) = pieces.next().await
            && sender.send_timeout(piece, SILENCE_MAX).await.is_ok()
        {}
        drop(pieces);
        // The response ends once the push is on record.
        let _ = ended.await;
    });
    let body = stream::poll_fn(move |context| received.poll_recv(context));
    response.body(Body::from_stream(body)).map_err(Problem::internal)
}
