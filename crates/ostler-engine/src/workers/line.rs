//! What a worker and its server say to each other, on connections that the worker opens.

use std::fs::File;
use std::io::{Read, Seek, Write};

use futures_util::{SinkExt, StreamExt};
use ostler_core::run::{Run, Save};
use ostler_git::Identity;
use ostler_verify::Venue;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, ReadHalf, WriteHalf};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use super::errand::Case;
use crate::context::{Context, Launch};
use crate::driver::{Notice, Query};
use crate::session::Alarm;
use crate::{Problem, Result};

/// For HTTP's `Upgrade`. Both ends must be of one release.
pub const PROTOCOL: &str = concat!("ostler-worker/", env!("CARGO_PKG_VERSION"));
/// Room for the longest task, and for the longest line of an agent's, as JSON.
const MESSAGE_BYTES_MAX: usize = 128 << 20;
const PIECE_BYTES: u64 = 256 << 10;

/// The first message of each connection. The answer is a `Result<()>`.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub job: String,
    /// The number of the attempt at the job.
    pub epoch: u32,
    pub purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    /// Takes the job, and gets its [`Assignment`].
    Work { worker: String },
    /// Gets a pack.
    Fetch { wanted: Vec<String>, held: Vec<String> },
    /// Sends a pack, and gets a `Result<()>`.
    Push { tips: Vec<String> },
    /// Becomes one connection to the gateway.
    Gateway,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Assignment {
    /// Tells the repository from the server's others.
    pub repository: String,
    pub identity: Identity,
    pub excludes: String,
    pub check: Option<String>,
    pub scope: Vec<String>,
    pub venue: Venue,
    /// The variables and the paths that the server would have let into its own sandboxes.
    pub needs: (Vec<String>, Vec<std::path::PathBuf>),
    pub base: String,
    pub work: Work,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Work {
    /// [`Up`] and [`Down`] follow.
    Stretch(Box<(Run, Launch)>),
    /// The answer to this, and to `Verify`, is a `Result<Option<Verdict>>`.
    TryBase,
    Verify(Box<Case>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Up {
    /// Of the harness protocol.
    Line(String),
    Notice(Notice),
    Query(u64, Query),
    /// The answer is the variables that lead an agent there.
    OpenGateway {
        id: u64,
        has_fallback: bool,
    },
    Done(Result<()>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Down {
    /// `None` closes the harness's input.
    Line(Option<String>),
    News(Box<Run>, Option<Alarm>),
    Answer(u64, Result<Value>),
    /// The server has heard how the job ended. Without this, it needs another attempt.
    Received,
}

impl Assignment {
    pub fn new(context: &Context, base: &str, work: Work) -> Self {
        let site = context.launch.site.clone();
        let repository = ostler_git::digest(context.verifier.mirror.root().as_os_str().as_encoded_bytes());
        let is_set = |name: &&String| context.verifier.sandbox.environment().contains_key(*name);
        let needs =
            (context.config.sandbox.env.iter().filter(is_set).cloned().collect(), context.config.sandbox.read.clone());
        let venue = Venue { image: site.venue.image.or(context.config.sandbox.image.clone()), ..site.venue };
        Self {
            repository,
            identity: site.identity,
            excludes: site.excludes,
            check: site.check,
            scope: site.scope,
            venue,
            needs,
            base: base.into(),
            work,
        }
    }
}

pub(super) fn commits_of(save: &Save) -> impl Iterator<Item = String> {
    [&save.head].into_iter().chain(&save.draft).chain(save.aside.iter().map(|(_, commit)| commit)).cloned()
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(super) struct Line {
    pub ear: Ear,
    pub mouth: Mouth,
}

pub(super) struct Ear(FramedRead<ReadHalf<Box<dyn Stream>>, LengthDelimitedCodec>);
pub(super) struct Mouth(FramedWrite<WriteHalf<Box<dyn Stream>>, LengthDelimitedCodec>);

impl Line {
    pub fn over(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(Box::new(Box::pin(stream)) as Box<dyn Stream>);
        let codec = || LengthDelimitedCodec::builder().max_frame_length(MESSAGE_BYTES_MAX).new_codec();
        Self { ear: Ear(FramedRead::new(reader, codec())), mouth: Mouth(FramedWrite::new(writer, codec())) }
    }

    /// Joins it to `other` until both have ended. The far end must not have spoken out of turn.
    pub async fn splice(self, mut other: tokio::net::UnixStream) -> Result<()> {
        let mut bare = tokio::io::join(self.ear.0.into_inner(), self.mouth.0.into_inner());
        Ok(tokio::io::copy_bidirectional(&mut bare, &mut other).await.map(drop)?)
    }
}

impl Ear {
    async fn piece(&mut self) -> Result<impl std::ops::Deref<Target = [u8]> + use<>> {
        Ok(self.0.next().await.ok_or_else(|| Problem::refused("the other end has hung up"))??)
    }

    /// Safe to cancel.
    pub async fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_slice(&self.piece().await?)?)
    }

    /// Into a file with no name, in `folder`.
    pub async fn hear_file(&mut self, folder: &std::path::Path) -> Result<File> {
        let mut file = tempfile::tempfile_in(folder)?;
        while let piece = self.piece().await?
            && !piece.is_empty()
        {
            file.write_all(&piece)?;
        }
        Ok(file.rewind().map(|()| file)?)
    }
}

impl Mouth {
    pub async fn say(&mut self, message: impl Serialize) -> Result<()> {
        Ok(self.0.send(tokio_util::bytes::Bytes::from(serde_json::to_vec(&message)?)).await?)
    }

    /// In pieces, the last of which is empty.
    pub async fn say_file(&mut self, mut file: File) -> Result<()> {
        loop {
            let mut piece = Vec::new();
            let length = Read::by_ref(&mut file).take(PIECE_BYTES).read_to_end(&mut piece)?;
            self.0.send(tokio_util::bytes::Bytes::from(piece)).await?;
            if length == 0 {
                return Ok(());
            }
        }
    }
}

/// A worker is never told the user's secrets, and so cannot have removed them from its prose. Paths, tests' names and
/// commands stay as they are, since they are compared later.
pub(super) fn redacted<T: Serialize + DeserializeOwned>(context: &Context, message: T) -> Result<T> {
    const PROSE: [&str; 13] = [
        "Note",
        "Step",
        "detail",
        "summary",
        "notes",
        "note",
        "message",
        "hint",
        "title",
        "text",
        "objections",
        "risks",
        "way_back",
    ];
    fn visit(context: &Context, value: &mut Value, is_prose: bool) {
        match value {
            Value::String(text) if is_prose => *text = context.verifier.redactor.redact(text),
            Value::Array(items) => items.iter_mut().for_each(|item| visit(context, item, is_prose)),
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(name, field)| visit(context, field, PROSE.contains(&&**name)))
            }
            _ => {}
        }
    }
    let mut value = serde_json::to_value(message)?;
    visit(context, &mut value, false);
    Ok(serde_json::from_value(value)?)
}
