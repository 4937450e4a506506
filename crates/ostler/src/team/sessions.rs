//! Sends recorded sessions to the team server. Payloads go only where the repository opts in.

use std::time::Duration;

use hyper::Method;
use ostler_core::text::plain;
use ostler_engine::hosting::SentEvent;
use ostler_engine::record::Archive;
use ostler_engine::{Problem, Result};
use serde_json::{Value, json};

use super::Server;
use super::server::step;
use crate::output::progress;
use crate::places::Places;

/// Within a request's limit, however JSON spells them.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_EVENTS: usize = 5000;
/// A server that is slow must not keep a finished agent's shell waiting.
const FORWARD_TIME_MAX: Duration = Duration::from_secs(30);

/// Safe to repeat.
pub async fn push_session(server: &mut Server, archive: &Archive, id: &str) -> Result<Value> {
    if !archive.is_of_repo(id, &server.caller).await? {
        return Err(
            Problem::usage(format!("session {id} was not recorded in this repository")).hint("Send it from its own.")
        );
    }
    let path = format!("{}/sessions/{}/events", server.repo(None).await?, step(id));
    let (view, with_payloads, mut after) =
        (archive.session(id)?, archive.shares_payloads(id, &server.caller).await?, 0);
    loop {
        let ((page, more), mut bytes) = (archive.page(id, after, BATCH_EVENTS, |_| true)?, 0);
        let (found, mut events) = (page.len(), Vec::new());
        for (_, event) in page {
            if bytes < BATCH_BYTES {
                let payload = if with_payloads { event.payload } else { String::new() };
                bytes += payload.len();
                events.push(SentEvent { header: event.header, payload });
            }
        }
        let is_last = more.is_none() && events.len() == found;
        let batch = json!({"after": after, "events": events, "agent": view.agent, "intent": view.intent, "outcome": view.ending().filter(|_| is_last)});
        let reply = server.call(Method::POST, &path, batch).await?;
        if is_last {
            return Ok(reply);
        }
        after += events.len() as u64;
    }
}

/// Does nothing unless a remote here points to the server that the user is logged in to.
pub async fn forward(places: &Places, id: &str) {
    let send = async {
        let Some(mut server) = Server::logged_in(&places.caller()?)? else { return Ok(()) };
        if server.repo(None).await.is_ok() {
            push_session(&mut server, &Archive::open(&places.home)?, id).await?;
        }
        Ok(())
    };
    if let Err(problem) =
        tokio::time::timeout(FORWARD_TIME_MAX, send).await.unwrap_or_else(|_| Err(Problem::refused("it took too long")))
    {
        progress(&format!(
            "ostler: the server has not got the session: {}. `ostler record push {id}` sends it.",
            plain(&problem.message)
        ));
    }
}
