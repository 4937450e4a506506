//! The commands that read and check the record. They need no daemon.

mod capture;
mod wrap;

use std::time::Duration;

use ostler_engine::record::{Archive, Extent, PublicKey};
use ostler_engine::{Filter, Keyring, LogEntry, Problem, Result};
use serde_json::{Value, json};

use crate::cli::{Key, Ops, Reading, Record, Verify};
use crate::client::Client;
use crate::output::{Buffered, Exit, Output, progress, write_out};
use crate::places::Places;
use crate::{render, team};

/// How long a command that only reads waits for the daemon to empty the spool.
const CATCH_UP_WAIT: Duration = Duration::from_secs(20);

pub struct Desk<'a> {
    pub places: &'a Places,
    pub client: &'a mut Client,
    pub output: Output,
}

async fn flush(client: &mut Client) -> Result<usize> {
    client.post_until_answered("/v1/spool/flush", &()).await
}

impl Desk<'_> {
    async fn archive(&mut self) -> Result<Archive> {
        if Archive::is_behind(&self.places.home)
            && !matches!(tokio::time::timeout(CATCH_UP_WAIT, flush(self.client)).await, Ok(Ok(_)))
        {
            progress("Some events are still in the spool, and are left out. `ostler record flush` says why.");
        }
        Archive::open(&self.places.home)
    }

    pub async fn read(mut self, command: Reading) -> Result<Exit> {
        let (archive, caller) = (self.archive().await?, &self.client.caller);
        match command {
            Reading::Verify(verify) => return self.verify(&archive, verify).await,
            Reading::Evidence { revision, sbom: true, .. } => write_out(&archive.sbom(&revision, caller).await?),
            Reading::Evidence { revision, envelope: false, .. } => {
                let here = archive.evidence(&revision, caller).await;
                let is_signed_here = here.as_ref().is_ok_and(|bundle| bundle.trusted);
                match if is_signed_here { None } else { team::evidence(&revision, caller).await } {
                    Some(evidence) => self.output.print(&evidence, render::team::evidence),
                    None => self.output.print(&here?, render::bundle),
                }
            }
            Reading::Evidence { revision, envelope: true, .. } => {
                let unsigned = || Problem::refused(format!("{revision} has no signed statement"));
                let envelope = archive.evidence(&revision, caller).await?.envelope.ok_or_else(unsigned)?;
                write_out(format!("{}\n", envelope.to_json()).as_bytes());
            }
            Reading::Why { place: (file, line) } => {
                self.output.print(&archive.why(&file, line, caller).await?, render::why)
            }
            Reading::Ops(Ops { actor, verb, run, path, since, until, before, limit }) => {
                let path = path
                    .map(|path| path.trim_start_matches("./").trim_end_matches('/').into())
                    .filter(|path| path != ".");
                let page = archive.operations(&Filter { actor, verb, run, path, since, until, before, limit })?;
                self.output.print(&page, |page| render::operations(page));
                if let Some(last) = page.last().filter(|_| page.len() == limit as usize) {
                    progress(&format!("`--before {}` prints the next page.", last.seq));
                }
            }
        }
        Ok(Exit::Done)
    }

    async fn verify(&self, archive: &Archive, verify: Verify) -> Result<Exit> {
        let mut keys = Keyring::default();
        for file in &verify.key {
            let unusable = |why: String| Problem::usage(format!("the key {} cannot be used: {why}", file.display()));
            let pem = std::fs::read_to_string(file).map_err(|error| unusable(error.to_string()))?;
            keys.add(&pem).map_err(|error| unusable(error.to_string()))?;
        }
        let keys = Some(keys).filter(|keys| !keys.is_empty());
        let extent = match (verify.since_checkpoint, verify.from, verify.to) {
            (Some(number), ..) => Extent::SinceCheckpoint(number),
            (None, None, None) => Extent::Whole,
            (None, Some(from), Some(to)) if from > to => return Err(Problem::usage("--from is past --to")),
            (None, from, to) => Extent::Window(from.unwrap_or(1), to.unwrap_or(u64::MAX)),
        };
        let result = match verify.all {
            true => archive.verify_all(keys, extent)?,
            false => archive.verify(verify.target.as_deref(), keys, extent, &self.client.caller).await?,
        };
        self.output.print(&result, render::verification);
        Ok(if result.ok { Exit::Done } else { Exit::Failed })
    }

    pub async fn record(mut self, command: Record) -> Result<Exit> {
        let caller = self.client.caller.clone();
        match command {
            Record::Import { file, source } => self.import(&file, source).await?,
            Record::Tail { file, source, pid } => self.tail(&file, source, pid).await?,
            Record::Wrap { source, command } => std::process::exit(self.wrap(source, &command).await?),
            Record::Push { session } => {
                let (mut server, archive) = (team::Server::find(self.places)?, self.archive().await?);
                let sent =
                    team::push_session(&mut server, &archive, &archive.resolve(session.as_deref(), &caller).await?)
                        .await?;
                self.output.print(&sent, |sent| {
                    format!("The server has {} events of {}.", sent["events"], render::team::word(&sent["session"]))
                });
            }
            Record::Flush => {
                let batches = flush(self.client).await?;
                self.output.print(&json!({"batches": batches}), |_| "The spool is empty.".into());
            }
            Record::List { all, intent, limit } => {
                let archive = self.archive().await?;
                let sessions = match intent {
                    Some(intent) => archive.sessions_for(&intent, limit)?,
                    None => archive.sessions((!all).then_some(&caller), limit).await?,
                };
                self.output.print(&sessions, |sessions| render::sessions(sessions));
            }
            Record::Show { session, events, checkpoints } => {
                let archive = self.archive().await?;
                let id = archive.resolve(session.as_deref(), &caller).await?;
                match (events, checkpoints) {
                    (true, _) => self.print_events(&archive, &id)?,
                    (_, true) => write_out(format!("[{}]\n", archive.checkpoints(&id)?.join(",\n")).as_bytes()),
                    _ => self.output.print(&archive.session_in_full(&id, &caller).await?, render::session),
                }
            }
            Record::Export { id } => {
                let mut buffered = Buffered::default();
                self.archive().await?.export(id.as_deref(), &caller, |text| buffered.write(text)).await?;
                buffered.write("\n");
            }
        }
        Ok(Exit::Done)
    }

    fn print_events(&self, archive: &Archive, id: &str) -> Result<()> {
        let (aged, mut buffered, mut separator) = (archive.session(id)?.not_retained, Buffered::default(), "");
        buffered.write(if self.output.json { "[" } else { "" });
        archive.each_event(id, |number, event| {
            if self.output.json {
                let mut fields = json!(event.header);
                fields["event"] = number.into();
                fields["payload"] = if number > aged { event.payload.into() } else { Value::Null };
                buffered.write(&format!("{}\n{fields}", std::mem::replace(&mut separator, ",")));
            } else {
                buffered.write(&format!(
                    "{number:>5} {}\n",
                    render::log_entry(&LogEntry::of(id, event, number <= aged), true)
                ));
            }
        })?;
        buffered.write(if self.output.json { "\n]\n" } else { "" });
        Ok(())
    }

    pub async fn key(self, command: Key) -> Result<Exit> {
        let key: PublicKey = match command {
            Key::Export { .. } => self.client.get("/v1/key").await?,
            Key::Rotate => self.client.post("/v1/key/rotate", &()).await?,
        };
        self.output.print(&key, |key| match command {
            Key::Export { all } => if all { &key.all } else { &key.pem }.clone(),
            Key::Rotate => {
                format!("The key is now {}. `ostler key export --all` prints it with the earlier ones.", key.id)
            }
        });
        Ok(Exit::Done)
    }
}
