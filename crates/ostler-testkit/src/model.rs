//! A model server that follows a script. It speaks the four APIs, and keeps what it was sent and what it billed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::replies::{Api, Reply};

/// What the model does with one request.
#[derive(Debug, Clone)]
pub enum Step {
    Say(String),
    /// Calls whichever shell tool the agent offers.
    Shell(String),
    Fail {
        status: u16,
        message: String,
        retry_after: Option<u32>,
    },
    /// Starts a reply, pauses, and finishes it.
    Slow(Duration),
    /// Starts a reply and drops the connection. It is billed in full.
    CutOff,
}

impl Step {
    pub fn say(text: &str) -> Self {
        Self::Say(text.into())
    }

    pub fn shell(command: &str) -> Self {
        Self::Shell(command.into())
    }

    pub fn fail(status: u16, message: &str) -> Self {
        Self::Fail { status, message: message.into(), retry_after: None }
    }
}

#[derive(Debug, Clone)]
pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Value,
}

/// A token for every four bytes of the request, a third of them cached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Billed {
    pub input: u64,
    pub cached: u64,
    /// Includes `reasoning`.
    pub output: u64,
    pub reasoning: u64,
}

type Script = Box<dyn FnMut(&Received) -> Step + Send>;

struct Books {
    script: Script,
    received: Vec<Received>,
    billed: Vec<Billed>,
}

pub struct Model {
    pub url: String,
    books: Arc<Mutex<Books>>,
    runtime: Option<tokio::runtime::Runtime>,
}

/// What a reply writes when its limit allows.
const OUTPUT_TOKENS: u64 = 400;

impl Model {
    /// Each request takes the next step, and the last step repeats.
    pub fn following(steps: impl IntoIterator<Item = Step>) -> Self {
        let mut steps = VecDeque::from_iter(steps);
        Self::acting(move |_| if steps.len() > 1 { steps.pop_front().unwrap() } else { steps[0].clone() })
    }

    /// An agent's side requests, such as for a title, offer no tools. They get a few words, and `script` gets the rest.
    pub fn acting(mut script: impl FnMut(&Received) -> Step + Send + 'static) -> Self {
        Self::answering(move |request| {
            let is_agents =
                request.headers.get("user-agent").is_some_and(|agent| !agent.as_bytes().starts_with(b"curl"));
            match () {
                () if is_agents && crate::replies::tool_names(&request.body).is_empty() => {
                    Step::say(r#"{"title": "A task", "complexity_reasoning": "small", "complexity_score": 5}"#)
                }
                () => script(request),
            }
        })
    }

    pub fn answering(script: impl FnMut(&Received) -> Step + Send + 'static) -> Self {
        let books = Arc::new(Mutex::new(Books { script: Box::new(script), received: Vec::new(), billed: Vec::new() }));
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let routes = axum::Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(books.clone());
        runtime.spawn(async move { axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes).await });
        Self { url, books, runtime: Some(runtime) }
    }

    pub fn received(&self) -> Vec<Received> {
        self.books.lock().unwrap().received.clone()
    }

    pub fn bills(&self) -> Vec<Billed> {
        self.books.lock().unwrap().billed.clone()
    }

    /// All input and all output tokens.
    pub fn billed(&self) -> (u64, u64) {
        self.bills().iter().fold((0, 0), |(input, output), bill| (input + bill.input, output + bill.output))
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn answer(State(books): State<Arc<Mutex<Books>>>, uri: Uri, headers: HeaderMap, bytes: Bytes) -> Response {
    let request = Received { path: uri.to_string(), headers, body: serde_json::from_slice(&bytes).unwrap_or_default() };
    let mut books = books.lock().unwrap();
    books.received.push(request.clone());
    let respond = |status: u16, kind: &str| Response::builder().status(status).header("content-type", kind);
    let Some(api) = Api::at(uri.path()) else {
        return respond(200, "application/json")
            .body(json!({"input_tokens": 1, "totalTokens": 1}).to_string().into())
            .unwrap();
    };
    let step = (books.script)(&request);
    if let Step::Fail { status, message, retry_after } = &step {
        let response = retry_after
            .iter()
            .fold(respond(*status, "application/json"), |response, wait| response.header("retry-after", *wait));
        return response
            .body(
                json!({"type": "error", "error": {"type": "error", "code": status, "message": message}})
                    .to_string()
                    .into(),
            )
            .unwrap();
    }
    let (input, output) =
        (bytes.len() as u64 / 4, api.output_limit(&request.body).unwrap_or(u64::MAX).min(OUTPUT_TOKENS));
    let bill = Billed { input, cached: input / 3, output, reasoning: output / 4 };
    books.billed.push(bill);
    let reply = Reply { number: books.billed.len(), request: &request.body, step: &step, bill };
    if request.body["stream"] != true && !uri.path().contains(":stream") {
        return respond(200, "application/json").body(reply.whole(api).to_string().into()).unwrap();
    }
    let frame = |event: Value| match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None => format!("data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), Into::into)),
    };
    let chunks = futures_util::stream::iter(reply.events(api).into_iter().map(frame).enumerate()).then(
        move |(number, chunk)| {
            let step = step.clone();
            async move {
                match (number, step) {
                    (1, Step::Slow(pause)) => tokio::time::sleep(pause).await,
                    (1, Step::CutOff) => {
                        tokio::time::sleep(Duration::from_millis(5)).await;
                        return Err(std::io::Error::other("cut off"));
                    }
                    _ => {}
                }
                Ok(chunk)
            }
        },
    );
    respond(200, "text/event-stream").body(Body::from_stream(chunks)).unwrap()
}
