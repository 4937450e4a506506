//! Sessions: their signed state, their checkpoints, and finding them.

use ostler_core::{Millis, name_of, supervisor};
use ostler_record::{About, Batch, Boundary, Checkpoint, Envelope, Event, Segment, Session};

use crate::sql::values;
use crate::{Error, Result, Store, Writing, key, operations};

/// Which sessions to list.
#[derive(Debug, Clone, Copy)]
pub enum Sessions<'a> {
    All,
    ActiveIn(&'a str),
    OfRun(&'a str),
    InRepo(&'a str),
    WithIntent(&'a str),
    InConversation(&'a str),
    Resuming(&'a str),
    ThatMade(&'a str),
    StartingWith(&'a str),
}

/// A session that is being written.
pub(crate) struct Open {
    pub row: u64,
    pub session: Session,
}

impl Store {
    /// The id is the run's, with the session's number in it. It resumes the one before, unless that one was finished.
    pub fn open_run_session(&self, mut about: About) -> Result<String> {
        let run = about.run.clone().unwrap_or_default();
        let earlier = self.sessions(Sessions::OfRun(&run), u32::MAX)?;
        let last = earlier.first().map(|id| self.session(id)).transpose().ok().flatten().flatten();
        about.resumes = last.filter(|last| last.stopped != Some(Boundary::End)).map(|last| last.about.id);
        about.id = format!("{run}.{}", earlier.len() + 1);
        self.write(|db| Open::create(db, about)?.save(db))
    }

    /// All of the events or none, with a checkpoint after them if they end at a boundary.
    pub fn append(&self, id: &str, events: &[Event], boundary: Option<Boundary>, at: Millis) -> Result<()> {
        let segment = (!events.is_empty()).then(|| Segment::pack(events));
        self.write(|db| {
            let mut open = Open::load(db, id)?.ok_or_else(|| Error::Database(format!("there is no session {id}")))?;
            open.extend(db, segment.as_ref(), boundary.or(Boundary::within(events)), at)?;
            open.save(db).map(drop)
        })
    }

    /// Takes in a recorder's batch, once.
    pub fn deliver(&self, batch: Batch, at: Millis) -> Result<()> {
        self.write(|db| {
            let mut open = Open::load(db, &batch.about.id)?.map_or_else(|| Open::create(db, batch.about), Ok)?;
            let Some(skipped) = batch.number.checked_sub(open.session.batches) else { return Ok(()) };
            if skipped > 0 {
                let why = format!("batches {} to {} never arrived", open.session.batches, batch.number - 1);
                open.extend(db, Some(&Segment::pack(&[Event::gap(skipped, &why, at)])), None, at)?;
            }
            let session = &mut open.session;
            (session.batches, session.stopped) = (batch.number + 1, None);
            (session.progress, session.outcome) = (Some(batch.progress), batch.outcome);
            open.extend(db, Some(&batch.segment), batch.boundary, at)?;
            open.save(db).map(drop)
        })
    }

    /// Adds events that follow number `after`, leaving out those that are there. Gives the session's length, which is
    /// below `after` where nothing could be added.
    pub fn receive(
        &self,
        about: About,
        after: Option<u64>,
        events: &[Event],
        ending: Option<(Boundary, String)>,
        at: Millis,
    ) -> Result<u64> {
        self.write(|db| {
            let known = Open::load(db, &about.id)?;
            let length = known.as_ref().map_or(0, |open| open.session.events);
            let Some(repeated) = length.checked_sub(after.unwrap_or(length)) else { return Ok(length) };
            let (events, (boundary, outcome)) = (events.get(repeated as usize..).unwrap_or_default(), ending.unzip());
            if events.is_empty()
                && known.as_ref().is_some_and(|open| boundary.is_none() || open.session.stopped == boundary)
            {
                return Ok(length);
            }
            let mut open = known.map_or_else(|| Open::create(db, about), Ok)?;
            (open.session.stopped, open.session.outcome) = (None, outcome);
            open.extend(db, Some(&Segment::pack(events)), boundary.or(Boundary::within(events)), at)?;
            open.save(db).map(|_| length + events.len() as u64)
        })
    }

    /// Stops a session, if it is still active.
    pub fn stop_session(&self, id: &str, boundary: Boundary, at: Millis) -> Result<()> {
        self.write(|db| match Open::load(db, id)?.filter(|open| open.session.stopped.is_none()) {
            Some(mut open) => open.extend(db, None, Some(boundary), at).and_then(|()| open.save(db).map(drop)),
            None => Ok(()),
        })
    }

    /// Their ids, newest first.
    pub fn sessions(&self, which: Sessions<'_>, limit: u32) -> Result<Vec<String>> {
        let (condition, value) = match which {
            Sessions::All => ("?1 = ''", ""),
            Sessions::ActiveIn(run) => ("active = 1 AND run = ?1", run),
            Sessions::OfRun(run) => ("run = ?1", run),
            Sessions::InRepo(repo) => ("repo = ?1", repo),
            Sessions::WithIntent(intent) => ("intent = ?1", intent),
            Sessions::InConversation(conversation) => ("conversation = ?1", conversation),
            Sessions::Resuming(id) => ("resumes = ?1", id),
            Sessions::ThatMade(commit) => {
                ("number IN (SELECT session FROM session_commits WHERE commit_id = ?1)", commit)
            }
            Sessions::StartingWith(prefix) => ("id >= ?1 AND id < ?1 || '~'", prefix),
        };
        self.strings(
            &format!("SELECT id FROM sessions WHERE {condition} ORDER BY number DESC LIMIT ?2"),
            values![key(value), limit],
        )
    }

    /// As it is stored, with no check of its signature.
    pub fn session(&self, id: &str) -> Result<Option<Session>> {
        let claim = |seal: String| Envelope::parse(seal)?.claim();
        self.seal(id)?.map(claim).transpose().map_err(|error| Error::Seal(id.into(), error))
    }

    pub fn seal(&self, id: &str) -> Result<Option<String>> {
        Ok(self.strings("SELECT seal FROM sessions WHERE id = ?", values![id])?.pop())
    }

    /// Their envelopes, oldest first.
    pub fn checkpoints(&self, id: &str) -> Result<Vec<String>> {
        self.strings("SELECT envelope FROM checkpoints WHERE session = (SELECT number FROM sessions WHERE id = ?) ORDER BY number", values![id])
    }

    pub fn commits_of(&self, id: &str) -> Result<Vec<String>> {
        self.strings(
            "SELECT commit_id FROM session_commits WHERE session = (SELECT number FROM sessions WHERE id = ?)",
            values![id],
        )
    }
}

impl Open {
    fn create(db: &Writing<'_>, about: About) -> Result<Self> {
        let row = db.number("SELECT max(number) FROM sessions", &[])? + 1;
        let [repo, intent, conversation] =
            [&about.repo, &about.intent, &about.conversation].map(|text| text.as_deref().map(key));
        db.run(
            "INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, 1, '')",
            values![row, about.id, about.run, repo, intent, conversation, about.resumes],
        )?;
        let opened = supervisor::Event::Session {
            id: about.id.clone(),
            stage: about.stage.clone().unwrap_or(about.agent.clone()),
        };
        let open = Self { row, session: Session::new(about) };
        open.log(db, opened)?;
        Ok(open)
    }

    pub fn load(db: &Writing<'_>, id: &str) -> Result<Option<Self>> {
        let found: Option<(u64, String)> = db.one("SELECT number, seal FROM sessions WHERE id = ?", values![id])?;
        let Some((row, seal)) = found else { return Ok(None) };
        let unreadable = |error| Error::Seal(id.into(), error);
        let seal = Envelope::parse(seal).map_err(unreadable)?;
        let session = match seal.open::<Session>(&db.keys.ring) {
            Ok(session) if session.about.id == id => session,
            _ => Session { was_altered: true, ..seal.claim().map_err(unreadable)? },
        };
        Ok(Some(Self { row, session }))
    }

    fn extend(
        &mut self,
        db: &Writing<'_>,
        segment: Option<&Segment>,
        boundary: Option<Boundary>,
        at: Millis,
    ) -> Result<()> {
        self.session.updated_at = at;
        segment.map_or(Ok(()), |segment| self.add_segment(db, segment))?;
        let Some(boundary) = boundary else { return Ok(()) };
        if boundary.stops() {
            self.session.stopped = Some(boundary);
            self.merge_tail(db)?;
        }
        self.session.checkpoints += 1;
        let Session { about, checkpoints: number, events, head, .. } = self.session.clone();
        let checkpoint = Checkpoint { session: about.id.clone(), number, boundary, at, events, head };
        db.run(
            "INSERT INTO checkpoints VALUES (?, ?, ?)",
            values![self.row, number, db.keys.signing.sign(&checkpoint).to_json()],
        )?;
        self.log(db, supervisor::Event::Checkpoint { session: about.id, boundary: name_of(boundary), events })
    }

    pub fn log(&self, db: &Writing<'_>, event: supervisor::Event) -> Result<()> {
        let run = self.session.about.run.as_deref();
        let is_own = run.is_some() || matches!(event, supervisor::Event::Swept { .. });
        operations::append(db, run, if is_own { "ostler" } else { "recorder" }, self.session.updated_at, &[event])
    }

    pub fn save(self, db: &Writing<'_>) -> Result<String> {
        let seal = db.keys.signing.sign(&self.session).to_json();
        db.run(
            "UPDATE sessions SET active = ?, seal = ? WHERE number = ?",
            values![self.session.stopped.is_none(), seal, self.row],
        )?;
        Ok(self.session.about.id)
    }
}
