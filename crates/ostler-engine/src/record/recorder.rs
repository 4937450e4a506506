//! Records one agent that Ostler did not start.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ostler_agents::{Meter, Outcome};
use ostler_core::trailers;
use ostler_git::{History, UserRepo};
use ostler_record::{About, Boundary, Event, Intake, Kind, OnSecret, SEGMENT_BYTES, Status};
use ostler_sandbox::Lines;
use ostler_store::Sessions;
use tokio::io::AsyncRead;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Archive;
use super::archive::Earlier;
use super::reading::{Format, Reading};
use super::spool::Spool;
use super::writer::{Parcel, Writer};
use crate::config::Config;
use crate::secrets::Secrets;
use crate::{Caller, Problem, Result, now};

/// All that the recorder's own death can lose.
const SPOOL_EVERY: Duration = Duration::from_millis(100);
/// How many batches may wait in memory for the disk: of an import, and of an agent at work.
const PARCELS_MAX: (usize, usize) = (2, 64);

#[derive(Debug, Clone, Default)]
pub struct RecordOptions {
    pub agent: Option<String>,
    /// For an agent that does not name its model.
    pub model: Option<String>,
    /// The lines come from an outside reader.
    pub is_neutral: bool,
    pub intent: Option<String>,
    /// The session that this one takes over from. An empty id means the repository's latest.
    pub continues: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// As fast as it can be stored.
    Import,
    /// A file that grows. What is read can wait.
    Tail,
    /// The agent's own output. It must never wait, and whatever it prints is kept.
    Wrap,
}

pub struct Recorder {
    home: PathBuf,
    caller: Caller,
    options: RecordOptions,
    pace: Pace,
    config: Config,
    on_secret: OnSecret,
    repo: Option<UserRepo>,
    /// Commits that are accounted for.
    known_commits: Vec<String>,
    about: About,
    /// The session that has read the start of this very source.
    same_source: Option<Earlier>,
    reading: Reading,
    pending: Vec<Event>,
    output: Option<(mpsc::Sender<Parcel>, JoinHandle<Result<()>>)>,
    spooled: watch::Sender<()>,
}

impl Recorder {
    pub async fn new(home: &Path, caller: Caller, options: RecordOptions, pace: Pace) -> Result<Self> {
        let is_known = |name: &str| options.is_neutral || pace == Pace::Wrap || ostler_agents::find(name).is_some();
        if let Some(name) = options.agent.as_ref().filter(|name| !is_known(name)) {
            let problem = Problem::usage(format!("Ostler cannot read the agent `{name}`"));
            return Err(problem.hint("It reads claude, codex, opencode and gemini. For another, give `--reader`."));
        }
        let config = Config::load(&caller.config_file)?;
        let repo = UserRepo::discover(&caller.directory, &caller.environment).await.ok();
        let (mut on_secret, mut head) = (config.record.on_secret, None);
        if let Some(repo) = &repo {
            let (settings, latest) = tokio::join!(super::archive::repo_settings(repo), repo.latest_commits(1));
            (on_secret, head) = (on_secret.max(settings?.on_secret), latest.unwrap_or_default().pop());
        }
        let in_trailer =
            head.as_ref().and_then(|head| Some(trailers::values(&head.message, trailers::INTENT).pop()?.to_owned()));
        let mut about = About {
            id: format!("s-{}", crate::random_name(10)),
            started_at: now(),
            repo: repo.as_ref().map(|repo| repo.git_dir.display().to_string()),
            intent: options.intent.clone().or(in_trailer),
            ..About::default()
        };
        if let Some(prefix) = &options.continues {
            let earlier = Archive::open(home)?.to_continue(prefix, about.repo.as_deref())?;
            about.intent = options.intent.clone().or(earlier.intent).or(about.intent);
            (about.resumes, about.agent) = (Some(earlier.id), earlier.agent);
        }
        let known_commits = head.filter(|_| pace == Pace::Wrap).map(|head| head.id).into_iter().collect();
        let (reading, spooled) = (start_reading(&options, &config), watch::Sender::new(()));
        let (home, same_source, pending, output) = (home.into(), None, Vec::new(), None);
        Ok(Self {
            home,
            caller,
            options,
            pace,
            config,
            on_secret,
            repo,
            known_commits,
            about,
            same_source,
            reading,
            pending,
            output,
            spooled,
        })
    }

    /// Changes whenever there is something new in the spool.
    pub fn spooled(&self) -> watch::Receiver<()> {
        self.spooled.subscribe()
    }

    fn worktree(&self) -> &Path {
        self.repo.as_ref().map_or(&self.caller.directory, |repo| &repo.worktree)
    }

    fn earlier_sessions(&self, reading: &Reading) -> Result<Vec<Earlier>> {
        let Some(conversation) = reading.conversation(self.options.agent.as_deref()) else { return Ok(Vec::new()) };
        let is_same = |about: &About| about.conversation.as_ref() == Some(&conversation);
        Archive::open(&self.home)?.earlier(Sessions::InConversation(&conversation), is_same)
    }

    /// Looks through a source that can be read twice: for secrets that refuse it, and for how much is on record already.
    pub async fn survey(&mut self, source: impl AsyncRead + Unpin) -> Result<()> {
        let (mut lines, mut reading, mut secrets) =
            (Lines::new(source), start_reading(&self.options, &self.config), Secrets::default());
        secrets.gather(&self.caller.environment, &[self.worktree(), &self.caller.directory]);
        let refuses = (self.on_secret == OnSecret::Refuse && self.pace == Pace::Import).then(|| secrets.redactor());
        let (mut earlier, mut intake) = (None::<Vec<Earlier>>, Intake::default());
        while let Some(line) = lines.next().await {
            if earlier.is_some() && refuses.is_none() {
                reading.pass(&line);
            } else {
                reading.read(&line, None);
            }
            for (mut event, redactor) in reading.transcript.take_events().into_iter().zip(refuses.iter().cycle()) {
                intake.admit(redactor, &mut event);
                if event.header.redactions > 0 {
                    let problem = Problem::refused(format!(
                        "there is a secret at line {}, or just before it",
                        reading.line_number
                    ));
                    return Err(problem.hint("Nothing was recorded, because `on_secret` is \"refuse\"."));
                }
            }
            // A source that has named no conversation by now is taken for a new one.
            if earlier.is_none() && (reading.conversation(None).is_some() || reading.whole_lines > 100) {
                earlier = Some(self.earlier_sessions(&reading)?);
            }
            let Some(earlier) = &mut earlier else { continue };
            for passed in earlier.extract_if(.., |session| session.progress.position.lines <= reading.whole_lines) {
                self.same_source = Some(passed)
                    .filter(|session| session.progress.position == reading.position())
                    .or(self.same_source.take());
            }
            if earlier.is_empty() && refuses.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// Reads to the end of `source`.
    pub async fn record(&mut self, source: impl AsyncRead + Unpin) -> Result<()> {
        let (mut lines, mut bytes, mut due) = (Lines::new(source), 0, None);
        let on_record = self.same_source.as_ref().map(|earlier| earlier.progress);
        let mut is_identified = on_record.is_some();
        self.reading
            .transcript
            .meter
            .iter_mut()
            .for_each(|meter| meter.earlier = on_record.unwrap_or_default().used_earlier);
        loop {
            let line = match due {
                Some(due) => tokio::time::timeout_at(due, lines.next()).await.ok(),
                None => Some(lines.next().await),
            };
            match line {
                Some(None) => return Ok(()),
                Some(Some(line)) => {
                    let is_repeat = on_record.is_some_and(|earlier| self.reading.whole_lines < earlier.position.lines);
                    self.reading.read(&line, (self.pace == Pace::Wrap).then(now));
                    if !is_identified && self.reading.transcript.session_id.is_some() {
                        is_identified = true;
                        self.link_to_earlier();
                    }
                    for event in self.reading.transcript.take_events().into_iter().filter(|_| !is_repeat) {
                        bytes += event.payload.len() + 32;
                        self.pending.push(event);
                    }
                    let waits = self.pace == Pace::Tail && matches!(self.reading.format, Format::Unknown);
                    if self.pace != Pace::Import && !self.pending.is_empty() && !waits && self.has_news() {
                        due.get_or_insert_with(|| Instant::now() + SPOOL_EVERY);
                    }
                    if bytes < SEGMENT_BYTES && due.is_none_or(|due| Instant::now() < due) {
                        continue;
                    }
                }
                None => {}
            }
            self.send(None).await?;
            (bytes, due) = (0, None);
        }
    }

    fn has_news(&self) -> bool {
        self.same_source.as_ref().is_none_or(|earlier| self.reading.whole_lines > earlier.progress.position.lines)
    }

    /// The agent's own id for the conversation is what shows a resume.
    fn link_to_earlier(&mut self) {
        let is_stream = !matches!(self.reading.format, Format::Agent(_, ostler_agents::Form::Stored));
        // A store that cannot be read must not stop a recording.
        if let Some(last) =
            self.earlier_sessions(&self.reading).unwrap_or_default().into_iter().next().filter(|_| is_stream)
        {
            self.reading.transcript.meter.iter_mut().for_each(|meter| meter.earlier = last.progress.used);
            self.about.resumes.get_or_insert(last.about.id);
        }
    }

    /// Notes that this many lines never reached the recorder.
    pub fn lose(&mut self, lines: u64, why: &str) {
        self.pending.push(Event::gap(lines, why, now()));
    }

    /// Ends the session, and gives its id. `exit` is the agent's status, where that is known.
    pub async fn finish(mut self, exit: Option<i32>) -> Result<String> {
        if let Some(earlier) = self.same_source.as_ref().filter(|earlier| !self.has_news() && earlier.is_whole) {
            let (id, is_for_other) =
                (&earlier.about.id, self.options.intent.is_some() && self.options.intent != earlier.about.intent);
            return if is_for_other {
                Err(Problem::refused(format!("this is on record already as {id}, with another intent")))
            } else {
                Ok(id.clone())
            };
        }
        let transcript = &mut self.reading.transcript;
        let stated = transcript.final_outcome();
        transcript.close();
        if let Some(exit) = exit {
            transcript.custom("exit", if exit == 0 { Status::Success } else { Status::Failure }, &exit.to_string());
        }
        self.pending.extend(transcript.take_events());
        let reports_its_end = matches!(self.reading.format, Format::Agent(agent, _) if agent.reports_its_end());
        let ending = match (stated, exit) {
            (Outcome::Completed, None | Some(0)) => (Boundary::End, "completed"),
            (Outcome::Interrupted, Some(0)) if !reports_its_end => (Boundary::End, "completed"),
            (Outcome::Interrupted, None | Some(0 | 129..)) => (Boundary::Pause, "interrupted"),
            _ => (Boundary::Pause, "failed"),
        };
        self.send(Some((ending.0, ending.1.into()))).await?;
        self.stop_writer().await.map(|()| self.about.id)
    }

    async fn stop_writer(&mut self) -> Result<()> {
        let Some((parcels, writer)) = self.output.take() else { return Ok(()) };
        drop(parcels);
        writer.await.map_err(Problem::internal)?
    }

    async fn send(&mut self, ending: Option<(Boundary, String)>) -> Result<()> {
        if self.output.is_none() {
            self.start_writer()?;
        }
        let (mut events, at) = (Vec::with_capacity(self.pending.len()), now());
        for mut event in std::mem::take(&mut self.pending) {
            let commits = self.commits_by(&event).await;
            event.header.at = Some(event.header.at).filter(|at| *at > 0).unwrap_or(at);
            events.push(event);
            events.extend(commits);
        }
        let must_arrive = self.pace != Pace::Wrap || ending.is_some();
        let parcel = Parcel { events, progress: serde_json::to_string(&self.reading.progress())?, ending };
        let Some((parcels, _)) = &self.output else { return Ok(()) };
        if !must_arrive && parcels.capacity() == 0 {
            let lost = parcel.events.iter().map(|event| event.header.lost.max(1)).fold(0, u64::saturating_add);
            self.lose(lost, "the disk was too slow");
        } else if parcels.send(parcel).await.is_err() {
            self.stop_writer().await?;
        }
        Ok(())
    }

    fn start_writer(&mut self) -> Result<()> {
        let named = self.options.agent.as_deref();
        if self.pace != Pace::Wrap {
            self.reading.check_format(named)?;
        }
        let agent = self.reading.agent().or(named).unwrap_or("unknown");
        let from = std::mem::replace(&mut self.about.agent, agent.into());
        if !from.is_empty() {
            self.pending.insert(0, Event::new(Kind::Handoff, Status::Success, from, agent));
        }
        self.about.conversation = self.reading.conversation(named);
        let mut number = 0;
        match &self.same_source {
            Some(earlier) if earlier.is_whole => self.about.resumes = Some(earlier.about.id.clone()),
            Some(earlier) => (self.about, number) = (earlier.about.clone(), earlier.batches),
            None => {}
        }
        let spool = Spool::within(&self.home);
        let taken = || Problem::refused(format!("another recorder is reading this, as session {}", self.about.id));
        let writer = Writer {
            slot: spool.claim(&self.about.id)?.ok_or_else(taken)?,
            about: self.about.clone(),
            number,
            spool,
            spool_bytes_max: self.config.record.spool_bytes(),
            is_live: self.pace == Pace::Wrap,
            intake: Intake::new(self.on_secret),
            caller: self.caller.clone(),
            worktree: self.worktree().into(),
            spooled: self.spooled.clone(),
        };
        let (parcels, received) = mpsc::channel(if writer.is_live { PARCELS_MAX.1 } else { PARCELS_MAX.0 });
        self.output = Some((parcels, tokio::task::spawn_blocking(move || writer.run(received))));
        Ok(())
    }

    /// The commits that a tool call made: those that git's output names, or that were made while it ran.
    async fn commits_by(&mut self, Event { header, payload }: &Event) -> Vec<Event> {
        let (input, output) = payload.split_once('\n').filter(|_| header.kind == Kind::ToolCall).unwrap_or_default();
        let Some(repo) = self.repo.as_ref().filter(|_| input.contains("git ") && input.contains(" commit")) else {
            return Vec::new();
        };
        let named =
            output.split(']').filter_map(|before| before.rsplit_once('[')?.1.rsplit_once(' ').map(|(_, id)| id));
        let named = named.filter(|id| id.len() >= 7 && id.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let mut commits = Vec::new();
        for id in named.take(20) {
            commits.extend(History::User(repo).commit(id).await);
        }
        if let Some(duration) = header.duration_ms.filter(|_| commits.is_empty() && header.status != Status::Rejected) {
            // Git keeps whole seconds, and the agent's words come a moment late.
            let during = header.at.saturating_sub(duration + 500) / 1000..=header.at / 1000;
            let latest = repo.latest_commits(20).await.unwrap_or_default().into_iter();
            commits.extend(
                latest
                    .take_while(|commit| !self.known_commits.contains(&commit.id))
                    .filter(|commit| during.contains(&commit.committed_at())),
            );
            commits.reverse();
        }
        commits.retain(|commit| !self.known_commits.contains(&commit.id));
        self.known_commits.extend(commits.iter().map(|commit| commit.id.clone()));
        commits.iter().map(|commit| Event::commit(&commit.id, commit.subject(), commit.committed_at() * 1000)).collect()
    }
}

fn start_reading(options: &RecordOptions, config: &Config) -> Reading {
    let format = if options.is_neutral { Format::Neutral } else { Format::Unknown };
    Reading::new(format, Meter::new(config.prices.clone(), options.model.clone()))
}
