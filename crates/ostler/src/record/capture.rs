//! Brings an agent's output to a recorder, from a file or from a file that grows.

use std::io::{Seek, SeekFrom};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use ostler_engine::record::{Archive, Pace, RecordOptions, Recorder};
use ostler_engine::{Problem, Result};
use rustix::process::{Pid, Signal, test_kill_process};
use tokio::io::AsyncRead;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::{Desk, flush};
use crate::cli::Source;
use crate::client::Client;
use crate::output::progress;
use crate::render;

const TAIL_EVERY: Duration = Duration::from_millis(50);
/// A daemon that will not start is not tried again sooner.
const RETRY_AFTER: Duration = Duration::from_secs(5);

type Bytes = Box<dyn AsyncRead + Unpin + Send>;

impl Desk<'_> {
    /// The daemon is told of each batch, on the side.
    pub(super) async fn recorder(&self, source: &Source, pace: Pace) -> Result<Recorder> {
        let Source { agent, model, reader, intent, continues } = source;
        let (agent, model, intent, continues) = (agent.clone(), model.clone(), intent.clone(), continues.clone());
        let options = RecordOptions { agent, model, intent, continues, is_neutral: reader.is_some() };
        self.places.create_home()?;
        let recorder = Recorder::new(&self.places.home, self.client.caller.clone(), options, pace).await?;
        let (mut spooled, mut client) = (recorder.spooled(), Client::new(self.places.clone())?);
        tokio::spawn(async move {
            while spooled.changed().await.is_ok() {
                if flush(&mut client).await.is_err() {
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        });
        Ok(recorder)
    }

    pub(super) async fn import(&mut self, file: &Path, source: Source) -> Result<()> {
        let mut recorder = self.recorder(&source, Pace::Import).await?;
        let from: Bytes = match () {
            () if file == Path::new("-") => Box::new(tokio::io::stdin()),
            // A pipe can be read only once.
            () if !file.is_file() => bytes(open(file)?),
            () => {
                recorder.survey(through(&source, bytes(open(file)?))?.0).await?;
                bytes(open(file)?)
            }
        };
        self.record_all(recorder, &source, from).await
    }

    pub(super) async fn tail(&mut self, file: &Path, source: Source, pid: Option<u32>) -> Result<()> {
        let mut stop = Box::pin(stop_asked(pid)?);
        let mut recorder = self.recorder(&source, Pace::Tail).await?;
        if !file.exists() {
            progress(&format!("Waiting for {} to appear.", file.display()));
        }
        let mut is_last = false;
        while !file.exists() && !is_last {
            is_last = tokio::time::timeout(TAIL_EVERY, &mut stop).await.is_ok();
        }
        recorder.survey(through(&source, bytes(open(file)?))?.0).await?;
        let (file, (followed, mut into), mut offset) = (file.to_owned(), tokio::io::duplex(1 << 20), 0);
        tokio::spawn(async move {
            // Opened by name each time, since some programs save a longer file in the old one's place.
            loop {
                if let Ok(mut from) =
                    open(&file).and_then(|mut from| Ok(from.seek(SeekFrom::Start(offset)).map(|_| bytes(from))?))
                {
                    let Ok(copied) = tokio::io::copy(&mut from, &mut into).await else { return };
                    offset += copied;
                }
                if file.metadata().is_ok_and(|found| found.len() < offset) {
                    return progress(
                        "The file has shrunk, so the session ends here. Run the command again to record what it now holds.",
                    );
                }
                if is_last {
                    return;
                }
                is_last = tokio::time::timeout(TAIL_EVERY, &mut stop).await.is_ok();
            }
        });
        self.record_all(recorder, &source, Box::new(followed)).await
    }

    async fn record_all(&mut self, mut recorder: Recorder, source: &Source, from: Bytes) -> Result<()> {
        let (lines, reader) = through(source, from)?;
        recorder.record(lines).await?;
        if let Some(failure) = failure_of(reader).await {
            return Err(Problem::refused(failure)
                .hint("What it printed until then may be on record, as an incomplete session."));
        }
        let id = recorder.finish(None).await?;
        flush(self.client).await.map_err(|problem| {
            Problem::refused(format!("session {id} is safe in the spool, and not yet in the store: {problem}"))
                .hint("Run `ostler record flush`.")
        })?;
        crate::team::forward(self.places, &id).await;
        self.output.print(&Archive::open(&self.places.home)?.session(&id)?, render::session);
        Ok(())
    }
}

fn open(file: &Path) -> Result<std::fs::File> {
    let opened = if file.is_dir() { Err(std::io::ErrorKind::IsADirectory.into()) } else { std::fs::File::open(file) };
    opened.map_err(|error| Problem::usage(format!("{} cannot be read: {error}", file.display())))
}

fn bytes(file: std::fs::File) -> Bytes {
    Box::new(tokio::io::BufReader::with_capacity(256 << 10, tokio::fs::File::from_std(file)))
}

/// Passes the bytes through the outside reader, if there is one.
pub(super) fn through(source: &Source, mut from: Bytes) -> Result<(Bytes, Option<Child>)> {
    let Some(script) = &source.reader else { return Ok((from, None)) };
    let mut reader = Command::new("sh");
    // In a group of its own, it lives through a Ctrl-C to read the last lines.
    let mut reader =
        reader.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
    let (mut stdin, stdout) =
        reader.stdin.take().zip(reader.stdout.take()).ok_or_else(|| Problem::internal("the reader has no pipes"))?;
    tokio::spawn(async move { tokio::io::copy(&mut from, &mut stdin).await });
    Ok((Box::new(stdout), Some(reader)))
}

pub(super) async fn failure_of(reader: Option<Child>) -> Option<String> {
    reader?.wait().await.ok().filter(|status| !status.success()).map(|status| format!("the reader failed ({status})"))
}

/// Ends at Ctrl-C or a request to end, or with the process `pid`.
fn stop_asked(pid: Option<u32>) -> Result<impl Future<Output = ()> + Send + use<>> {
    let mut signals = Signals::listen()?;
    let process_ended = async move {
        while pid
            .and_then(|pid| Pid::from_raw(pid.try_into().ok()?))
            .is_none_or(|pid| test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
        {
            tokio::time::sleep(TAIL_EVERY).await;
        }
    };
    Ok(async move {
        tokio::select! {
            _ = signals.next() => {}
            () = process_ended => {}
        }
    })
}

pub(super) struct Signals(Vec<(Signal, tokio::signal::unix::Signal)>);

impl Signals {
    pub fn listen() -> Result<Self> {
        let listen = |which: Signal| Ok((which, signal(SignalKind::from_raw(which.as_raw()))?));
        [Signal::INT, Signal::QUIT, Signal::TERM, Signal::HUP].into_iter().map(listen).collect::<Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        let each = self
            .0
            .iter_mut()
            .map(|(which, stream)| Box::pin(async { stream.recv().await.map_or(*which, |()| *which) }));
        futures_util::future::select_all(each).await.0
    }
}
