//! Talks to the daemon, and starts it when it is not there.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::SendRequest;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use ostler_core::text;
use ostler_engine::{Caller, Problem, Result};
use ostler_sandbox::short_socket_path;
use ostler_server::{Call, DaemonStatus};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use crate::daemon;
use crate::places::Places;

/// A start includes saving the work of every run that a crash interrupted.
const START_WAIT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(2);
/// A daemon that dies this often during one request will not serve it.
const RESTARTS_MAX: usize = 3;

pub struct Client {
    places: Places,
    pub caller: Caller,
    connection: Option<SendRequest<Full<Bytes>>>,
}

pub fn request_id() -> Option<String> {
    Some(format!("{:032x}", fastrand::u128(..)))
}

/// A team server's routes wrap theirs.
pub fn problem_in(status: hyper::StatusCode, body: &[u8]) -> Problem {
    let reply: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    serde_json::from_value(reply.get("problem").unwrap_or(&reply).clone())
        .unwrap_or_else(|_| Problem::internal(format!("{status}: {}", text::head(&String::from_utf8_lossy(body), 500))))
}

impl Client {
    pub fn new(places: Places) -> Result<Self> {
        Ok(Self { caller: places.caller()?, places, connection: None })
    }

    pub async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T> {
        Ok(serde_json::from_slice(&self.get_bytes(path).await?)?)
    }

    pub async fn get_bytes(&mut self, path: &str) -> Result<Bytes> {
        self.persist(Method::GET, path, Vec::new()).await
    }

    /// For a request that carries an id, or only reads, and so is safe to send again.
    pub async fn post_until_answered<T: DeserializeOwned>(&mut self, path: &str, body: &impl Serialize) -> Result<T> {
        Ok(serde_json::from_slice(&self.persist(Method::POST, path, serde_json::to_vec(body)?).await?)?)
    }

    /// Goes on across the daemon's death.
    async fn persist(&mut self, method: Method, path: &str, body: Vec<u8>) -> Result<Bytes> {
        for _ in 0..RESTARTS_MAX {
            self.ensure_daemon().await?;
            if let Some(reply) = self.exchange(method.clone(), path, body.clone()).await {
                return reply;
            }
        }
        Err(self.lost())
    }

    pub async fn post<T: DeserializeOwned>(&mut self, path: &str, body: &impl Serialize) -> Result<T> {
        Ok(serde_json::from_slice(&self.send(Method::POST, path, serde_json::to_vec(body)?).await?)?)
    }

    pub async fn send(&mut self, method: Method, path: &str, body: Vec<u8>) -> Result<Bytes> {
        self.ensure_daemon().await?;
        self.exchange(method, path, body).await.ok_or_else(|| self.lost())?
    }

    fn lost(&self) -> Problem {
        Problem::internal("the daemon stopped before it answered")
            .hint(format!("`ostler list` shows where things stand. Its log is {}.", self.places.log().display()))
    }

    /// `None` if the connection broke.
    pub async fn exchange(&mut self, method: Method, path: &str, body: Vec<u8>) -> Option<Result<Bytes>> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("host", "ostler")
            .header("content-type", "application/json");
        let mut connection = self.connection.take()?;
        connection.ready().await.ok()?;
        let response = connection.send_request(request.body(body.into()).ok()?).await.ok()?;
        let (status, body) = (response.status(), response.into_body().collect().await.ok()?.to_bytes());
        self.connection = Some(connection);
        Some(if status.is_success() { Ok(body) } else { Err(problem_in(status, &body)) })
    }

    pub async fn operate<T: DeserializeOwned>(&mut self, name: &str, input: serde_json::Value) -> Result<T> {
        self.post(&format!("/v1/operations/{name}"), &Call { caller: self.caller.clone(), input }).await
    }

    /// On the connection that there is, if any.
    pub async fn try_post<T: DeserializeOwned>(&mut self, path: &str, body: &impl Serialize) -> Option<T> {
        serde_json::from_slice(&self.exchange(Method::POST, path, serde_json::to_vec(body).ok()?).await?.ok()?).ok()
    }

    /// `None` if no daemon listens. It starts none.
    pub async fn connect(&mut self) -> Option<()> {
        let (_folder, socket) = short_socket_path(&self.places.socket()).ok()?;
        let stream = TokioIo::new(UnixStream::connect(socket).await.ok()?);
        let (sender, connection) = hyper::client::conn::http1::handshake(stream).await.ok()?;
        tokio::spawn(connection);
        self.connection = Some(sender);
        Some(())
    }

    pub async fn status(&mut self) -> Option<DaemonStatus> {
        self.connect().await?;
        serde_json::from_slice(&self.exchange(Method::GET, "/v1/daemon", Vec::new()).await?.ok()?).ok()
    }

    /// Gives the runs that were halted, or `None` if no daemon was running.
    pub async fn stop(&mut self) -> Result<Option<Vec<String>>> {
        if self.status().await.is_none() {
            return Ok(None);
        }
        let reply = self.exchange(Method::POST, "/v1/daemon/stop", Vec::new()).await.transpose()?;
        self.connection = None;
        let deadline = Instant::now() + Duration::from_secs(5);
        while daemon::try_lock(&self.places)?.is_none() && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
        Ok(Some(reply.and_then(|reply| serde_json::from_slice(&reply).ok()).unwrap_or_default()))
    }

    pub async fn ensure_daemon(&mut self) -> Result<()> {
        if self.connection.as_ref().is_some_and(|connection| !connection.is_closed()) {
            return Ok(());
        }
        let mut status = self.connect_or_start().await?;
        let version = env!("CARGO_PKG_VERSION");
        if status.build != daemon::build()? && status.runs_under_way == 0 && status.serving.is_none() {
            self.stop().await?;
            status = self.connect_or_start().await?;
        }
        if status.version != version && status.serving.is_some() {
            self.connection = None;
            return Err(Problem::refused(format!("the server is Ostler {}, and this is {version}", status.version))
                .hint("Start `ostler serve` again."));
        }
        if status.version != version {
            self.connection = None;
            let problem = Problem::refused(format!(
                "the daemon is Ostler {}, this is {version}, and runs are at work",
                status.version
            ));
            return Err(
                problem.hint("Wait for them, or run `ostler daemon stop`, which halts them, and then `ostler resume`.")
            );
        }
        if status.needs_keys {
            self.exchange(Method::POST, "/v1/keys", serde_json::to_vec(&self.caller)?).await.transpose()?;
        }
        Ok(())
    }

    async fn connect_or_start(&mut self) -> Result<DaemonStatus> {
        let (deadline, mut child) = (Instant::now() + START_WAIT, None::<std::process::Child>);
        let mut failures = 0;
        while Instant::now() < deadline && failures < RESTARTS_MAX {
            if let Some(status) = self.status().await {
                return Ok(status);
            }
            // A child that lost the race for the lock is no failure, so long as the winner holds it.
            let is_starting = child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)));
            if !is_starting && daemon::try_lock(&self.places)?.is_some() {
                failures += usize::from(child.is_some());
                child = Some(daemon::spawn(&self.places)?);
            }
            tokio::time::sleep(POLL).await;
        }
        let log = std::fs::read_to_string(self.places.log()).unwrap_or_default();
        let last_error = log.rsplit("error: ").next().unwrap_or_default();
        Err(Problem::internal(format!("the daemon did not start: {}", text::tail(last_error, 1000))))
    }
}
