//! The chained audit log.

use std::collections::{BTreeMap, BTreeSet};

use ostler_core::Millis;
use ostler_core::supervisor::Event;
use ostler_record::audit::{FaultKind, Findings};
use ostler_record::{Envelope, Keyring, Link, Predicate, SignatureError, Subject};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::{Result, Store, Writing};

const CHAIN: &str = "operations";

/// Bounds the memory of one read.
const PAGE_ROWS_MAX: u32 = 500;

#[derive(Debug, Clone, Serialize)]
pub struct Operation {
    pub seq: u64,
    pub at: Millis,
    pub actor: String,
    pub run: Option<String>,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub actor: Option<String>,
    pub verb: Option<String>,
    pub run: Option<String>,
    /// A file or a folder, from the top of its repository.
    pub path: Option<String>,
    pub since: Option<Millis>,
    pub until: Option<Millis>,
    /// Only operations with a lower number. Rows never move, so a page stays the same whatever is added.
    pub before: Option<u64>,
    pub limit: u32,
}

/// Whose operations a check of the log is about. It starts at their first.
#[derive(Debug, Clone, Copy)]
pub enum Scope<'a> {
    All,
    Run(&'a str),
    Session(&'a str),
}

/// Signed again at every write, like a session's seal.
#[derive(Serialize, Deserialize)]
struct LogHead {
    operations: u64,
    at: Millis,
    head: Link,
}

impl Predicate for LogHead {
    const TYPE: &'static str = "urn:ostler:operations:1";

    fn subject(&self) -> Subject {
        Subject::of_chain(CHAIN, self.head)
    }
}

fn sealed(db: &Connection, keys: &Keyring) -> Result<Option<std::result::Result<LogHead, SignatureError>>> {
    let seal: Option<String> =
        db.prepare_cached("SELECT seal FROM log_seal")?.query_row([], |row| row.get(0)).optional()?;
    Ok(seal.map(|seal| Envelope::parse(seal)?.open(keys)))
}

fn link_after(previous: Link, at: i64, actor: &str, run: Option<&str>, body: &[u8]) -> Link {
    previous.then(format!("{at}\0{actor}\0{}", run.unwrap_or_default()).as_bytes(), body)
}

pub(crate) fn append(db: &Writing<'_>, run: Option<&str>, actor: &str, at: Millis, events: &[Event]) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let stored: i64 =
        db.prepare_cached("SELECT coalesce(max(seq), 0) FROM operations")?.query_row([], |row| row.get(0))?;
    // The log goes on from what was signed, so that a new signature never covers up an edit.
    let mut log = match sealed(db, &db.keys.ring)? {
        Some(Ok(log)) => LogHead { operations: log.operations.max(stored as u64), at: log.at.max(at), ..log },
        None if stored == 0 => LogHead { operations: 0, at, head: Link::genesis(CHAIN) },
        _ => LogHead { operations: stored as u64, at, head: Link::genesis("\0broken") },
    };
    for event in events {
        let body = serde_json::to_string(event)?;
        log.operations += 1;
        log.head = link_after(log.head, log.at as i64, actor, run, body.as_bytes());
        db.prepare_cached("INSERT INTO operations VALUES (?, ?, ?, ?, ?, ?)")?.execute(params![
            log.operations as i64,
            log.at as i64,
            actor,
            run,
            body,
            log.head.0
        ])?;
        let ends =
            |path: &'_ String| path.match_indices('/').map(|(end, _)| end).chain([path.len()]).collect::<Vec<_>>();
        let paths: BTreeSet<&str> =
            event.paths().iter().flat_map(|path| ends(path).into_iter().map(move |end| &path[..end])).collect();
        for path in paths {
            db.prepare_cached("INSERT INTO operation_paths VALUES (?, ?)")?
                .execute(params![path, log.operations as i64])?;
        }
    }
    db.prepare_cached("REPLACE INTO log_seal VALUES (1, ?)")?.execute([db.keys.signing.sign(&log).to_json()])?;
    Ok(())
}

impl Store {
    pub fn log(&self, run: Option<&str>, actor: &str, at: Millis, event: Event) -> Result<()> {
        self.write(|db| append(db, run, actor, at, &[event]))
    }

    /// One page of a run's operations, oldest first.
    pub fn operations(&self, run: &str, after: u64) -> Result<Vec<Operation>> {
        let rest = "operations WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?";
        self.select(rest, params![run, after as i64, PAGE_ROWS_MAX])
    }

    /// One page, oldest first.
    pub fn operations_after(&self, seq: u64, verb: Option<&str>) -> Result<Vec<Operation>> {
        let rest = format!(
            "operations WHERE {} AND seq > ?2 ORDER BY seq LIMIT ?3",
            if verb.is_some() { "verb = ?1" } else { "?1 IS NULL" }
        );
        self.select(&rest, params![verb, seq.min(1 << 62) as i64, PAGE_ROWS_MAX])
    }

    /// One page of what happened in an organisation, or in one repository of it, oldest first.
    pub fn happenings(&self, org: &str, repo: Option<&str>, after: u64) -> Result<Vec<Operation>> {
        let rest = "operations INDEXED BY operations_by_org WHERE verb = 'hosted' AND body ->> 'org' = ?1 AND seq > ?2
                    AND (?3 IS NULL OR body ->> 'repo' = ?3) ORDER BY seq LIMIT ?4";
        self.select(rest, params![org, after.min(1 << 62) as i64, repo, PAGE_ROWS_MAX])
    }

    pub fn last_operation(&self) -> Result<u64> {
        Ok(self
            .connection()
            .query_row("SELECT coalesce(max(seq), 0) FROM operations", [], |row| row.get::<_, i64>(0))?
            as u64)
    }

    /// The sum of the counts that the log gives for one kind of happening.
    pub fn counted_in_log(&self, what: &str) -> Result<u64> {
        let query = "SELECT coalesce(sum(body ->> '$.detail.count'), 0) FROM operations WHERE verb = 'hosted' AND body ->> 'what' = ?";
        Ok(self.connection().query_row(query, [what], |row| row.get::<_, i64>(0))? as u64)
    }

    /// Whether the log says that there has been such a session.
    pub fn was_opened(&self, session: &str) -> Result<bool> {
        Ok(!self
            .strings("SELECT '' FROM operations WHERE verb = 'session' AND body ->> 'id' = ? LIMIT 1", [session])?
            .is_empty())
    }

    /// The run that last landed as this commit.
    pub fn run_landed_as(&self, commit: &str) -> Result<Option<String>> {
        let query =
            "SELECT run FROM operations WHERE verb = 'landed' AND body ->> 'commit' = ? ORDER BY seq DESC LIMIT 1";
        Ok(self.strings(query, [commit])?.pop())
    }

    /// Newest first.
    pub fn find_operations(&self, filter: &Filter) -> Result<Vec<Operation>> {
        // Only Ostler's attestations name paths. Knowing so saves a walk through every row of a busy folder.
        let differs = |wanted: &Option<String>, only: &str| wanted.as_ref().is_some_and(|wanted| wanted != only);
        if filter.path.is_some() && (differs(&filter.verb, "attested") || differs(&filter.actor, "ostler")) {
            return Ok(Vec::new());
        }
        // The narrowest index is named, since SQLite keeps no statistics to choose by.
        let source = match filter {
            Filter { run: Some(_), path: None, .. } => "operations INDEXED BY operations_by_run",
            Filter { path: Some(_), .. } => "operation_paths CROSS JOIN operations USING (seq)",
            _ => "operations",
        };
        let first_at = "coalesce((SELECT seq FROM operations WHERE at >= ? ORDER BY at LIMIT 1), 1e18)";
        let (text, number) = (
            |text: &Option<String>| text.clone().map(Value::Text),
            |n: Option<u64>| n.map(|n| Value::Integer(n.min(1 << 62) as i64)),
        );
        let terms = [
            ("actor = ?".to_owned(), text(&filter.actor)),
            ("verb = ?".into(), text(&filter.verb)),
            ("run = ?".into(), text(&filter.run)),
            ("path = ?".into(), text(&filter.path)),
            (format!("seq >= {first_at}"), number(filter.since)),
            (format!("seq < min(?, {first_at})"), number(filter.before.or(Some(u64::MAX)))),
        ];
        let (terms, mut values): (Vec<_>, Vec<_>) =
            terms.into_iter().filter_map(|(term, value)| Some((term, value?))).unzip();
        values.extend([filter.until.or(Some(u64::MAX)), Some(filter.limit.into())].into_iter().filter_map(number));
        let rest = format!("{source} WHERE {} ORDER BY seq DESC LIMIT ?", terms.join(" AND "));
        self.select(&rest, rusqlite::params_from_iter(values))
    }

    fn select(&self, rest: &str, parameters: impl rusqlite::Params) -> Result<Vec<Operation>> {
        let db = self.connection();
        let mut query = db.prepare_cached(&format!("SELECT seq, at, actor, run, body FROM {rest}"))?;
        let rows = query.query_and_then(parameters, |row| {
            let (seq, at, actor, run, body): (i64, i64, _, _, String) = row.try_into()?;
            Ok(Operation { seq: seq as u64, at: at as u64, actor, run, event: serde_json::from_str(&body)? })
        })?;
        rows.collect()
    }

    /// Checks the log up to its signed head. Also gives the sessions in `scope` that it says were opened, each with its
    /// number of checkpoints.
    pub fn audit_operations(&self, keys: &Keyring, scope: Scope<'_>) -> Result<(Findings, BTreeMap<String, u64>)> {
        let (db, mut findings, mut sessions) = (self.connection(), Findings::default(), BTreeMap::new());
        let find = |condition: &str, id: &str| {
            db.query_row(&format!("SELECT seq FROM operations WHERE {condition} LIMIT 1"), [id], |row| row.get(0))
                .optional()
        };
        let first: Option<i64> = match scope {
            Scope::All => Some(1),
            Scope::Run(id) => find("run = ? AND +verb = 'created'", id)?,
            Scope::Session(id) => find("verb = 'session' AND body ->> 'id' = ?", id)?,
        };
        if first.is_none() {
            findings.fault(FaultKind::Removed, CHAIN, None, "the operation that it began with is gone");
        }
        let before = first.unwrap_or(1).max(1) - 1;
        let stored_link =
            db.query_row("SELECT hash FROM operations WHERE seq = ?", [before], |row| row.get(0).map(Link));
        let (mut link, mut reached) =
            (stored_link.ok().filter(|_| before > 0).unwrap_or(Link::genesis(CHAIN)), before as u64);
        let mut query =
            db.prepare("SELECT seq, at, actor, run, body, hash FROM operations WHERE seq > ? ORDER BY seq")?;
        let mut rows = query.query([if before > 0 { before } else { i64::MIN }])?;
        while let Some(row) = rows.next()? {
            let text = |column: usize| row.get_ref_unwrap(column).as_str().ok();
            let (seq, body) = (row.get::<_, i64>(0)?.max(1) as u64, text(4).unwrap_or_default());
            let hash = Link(row.get(5).unwrap_or_default());
            if seq > reached + 1 {
                findings.fault(FaultKind::Removed, CHAIN, Some(reached..seq - 1), "deleted");
            } else if link_after(link, row.get(1)?, text(2).unwrap_or_default(), text(3), body.as_bytes()) != hash {
                findings.fault(FaultKind::Edited, CHAIN, Some(seq - 1..seq), "edited or moved");
            }
            let is_wanted = |id: &str| match scope {
                Scope::All => true,
                Scope::Run(run) => text(3) == Some(run),
                Scope::Session(session) => id == session,
            };
            let is_about_a_session =
                [r#"{"verb":"session""#, r#"{"verb":"checkpoint""#].iter().any(|start| body.starts_with(start));
            match is_about_a_session.then(|| serde_json::from_str(body).ok()).flatten() {
                Some(Event::Session { id, .. }) if is_wanted(&id) => drop(sessions.insert(id, 0)),
                Some(Event::Checkpoint { session, .. }) => {
                    sessions.get_mut(&session).into_iter().for_each(|count| *count += 1)
                }
                _ => {}
            }
            (link, reached, findings.events) = (hash, seq, findings.events + 1);
        }
        match sealed(&db, keys)? {
            None if reached == 0 && db.query_row("SELECT 1 FROM sessions LIMIT 1", [], |_| Ok(())).is_err() => {}
            None => findings.fault(FaultKind::Removed, CHAIN, None, "its signed head is gone"),
            Some(Err(error)) => findings.fault(FaultKind::Edited, CHAIN, None, format!("its signed head: {error}")),
            Some(Ok(log)) if log.operations > reached => {
                findings.fault(FaultKind::Removed, CHAIN, Some(reached..log.operations), "cut off")
            }
            Some(Ok(log)) if log.operations < reached => {
                findings.fault(FaultKind::Edited, CHAIN, Some(log.operations..reached), "added, and never signed");
            }
            Some(Ok(log)) if log.head != link && findings.faults.is_empty() => {
                let detail = "rewritten: the hashes agree with each other, and not with the signed head";
                findings.fault(FaultKind::Edited, CHAIN, Some(before as u64..reached), detail);
            }
            Some(Ok(_)) => findings.signed_heads += 1,
        }
        Ok((findings, sessions))
    }
}
