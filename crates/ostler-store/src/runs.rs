//! Runs, and what each was asked to do.

use ostler_core::Millis;
use ostler_core::run::{Reason, Run};
use ostler_core::supervisor::{Command, Event, Step};
use ostler_core::verdict::FindingKind;
use rusqlite::params;

use crate::{Result, Store, charges, operations, watches};

pub struct Intent {
    /// The id of the request that created the run.
    pub request: Option<String>,
    pub task: String,
    /// How to start the run's agent and checks, as the engine's JSON. It holds no credential.
    pub launch: String,
}

impl Store {
    /// False if the id is taken.
    pub fn create_run(&self, run: &Run, intent: &Intent) -> Result<bool> {
        let order = &run.order;
        self.write(|db| {
            let insert =
                "INSERT OR IGNORE INTO runs (id, repo, created_at, in_group, at_rest, state) VALUES (?, ?, ?, ?, 0, ?)";
            let group = order.group.as_ref().map(|place| &place.group);
            if db.execute(
                insert,
                params![order.id, order.repo, order.created_at as i64, group, serde_json::to_string(run)?],
            )? == 0
            {
                return Ok(false);
            }
            db.execute(
                "INSERT INTO intents VALUES (?, ?, ?, ?)",
                params![order.id, intent.request, intent.launch, intent.task],
            )?;
            let created = Event::Created { title: order.title.clone() };
            operations::append(
                db,
                Some(&order.id),
                if order.started_by.is_some() { "agent" } else { "person" },
                order.created_at,
                &[created],
            )?;
            // A pull request's run needs its own people, and not the server's operator.
            if order.hosted.is_none() {
                watches::change(db, &order.id, order.created_at, |watch| watch.follow(order.created_at, run))?;
            }
            Ok(true)
        })
    }

    /// Writes a run's new state with the events and charges that led to it, or none of them.
    pub fn commit(&self, run: &Run, step: &Step, actor: &str, at: Millis, moves_board: bool) -> Result<()> {
        let order = &run.order;
        self.write(|db| {
            db.prepare_cached(
                "UPDATE runs SET at_rest = ?, reason = ?, agent = ?, delivered = coalesce(?, delivered), state = ? WHERE id = ?",
            )?
            .execute(params![
                run.is_at_rest(),
                run.reason.map(ostler_core::name_of),
                order.agent,
                run.has_delivered(),
                serde_json::to_string(run)?,
                order.id
            ])?;
            let is_approval = step.events.contains(&Event::Command { command: Command::Approve });
            for (kind, subject) in
                run.exception.iter().filter(|_| is_approval).flat_map(|exception| &exception.findings)
            {
                if *kind == FindingKind::AlreadyFailing {
                    db.execute("INSERT OR IGNORE INTO known_failures VALUES (?, ?)", params![order.repo, subject])?;
                }
            }
            step.charges.iter().try_for_each(|charge| charges::append(db, &order.id, at, charge))?;
            operations::append(db, Some(&order.id), actor, at, &step.events)?;
            if moves_board && order.hosted.is_none() {
                watches::change(db, &order.id, at, |watch| watch.follow(at, run))?;
                if let Some(place) = &order.group {
                    db.prepare_cached("UPDATE groups SET at_rest = 0 WHERE id = ? AND at_rest")?
                        .execute([&place.group])?;
                }
                if let Some(original) = &order.reverts {
                    watches::change(db, original, at, |watch| watch.follow_revert(at, run))?;
                }
            }
            Ok(())
        })
    }

    pub fn run(&self, id: &str) -> Result<Option<Run>> {
        Ok(parse(self.strings("SELECT state FROM runs WHERE id = ?", [id])?)?.pop())
    }

    /// Newest first, in one repository or in all.
    pub fn runs(&self, repo: Option<&str>, limit: u32) -> Result<Vec<Run>> {
        parse(match repo {
            Some(repo) => {
                self.strings("SELECT state FROM runs WHERE repo = ? ORDER BY number DESC LIMIT ?", params![repo, limit])
            }
            None => self.strings("SELECT state FROM runs ORDER BY number DESC LIMIT ?", [limit]),
        }?)
    }

    pub fn run_created_by(&self, request: &str) -> Result<Option<String>> {
        Ok(self.strings("SELECT run FROM intents WHERE request = ?", [request])?.pop())
    }

    pub fn task(&self, id: &str) -> Result<String> {
        Ok(self.strings("SELECT task FROM intents WHERE run = ?", [id])?.concat())
    }

    pub fn launch(&self, id: &str) -> Result<String> {
        Ok(self.strings("SELECT launch FROM intents WHERE run = ?", [id])?.concat())
    }

    pub fn set_task(&self, id: &str, task: &str) -> Result<()> {
        self.write(|db| Ok(db.execute("UPDATE intents SET task = ? WHERE run = ?", [task, id]).map(drop)?))
    }

    /// Empties the write-ahead log, where text that was replaced would linger. A reader can hold that back.
    pub fn forget_old_pages(&self) -> Result<()> {
        Ok(self.connection().pragma_update(None, "wal_checkpoint", "TRUNCATE")?)
    }

    pub fn set_launch(&self, id: &str, launch: &str) -> Result<()> {
        self.write(|db| Ok(db.execute("UPDATE intents SET launch = ? WHERE run = ?", [launch, id]).map(drop)?))
    }

    pub fn runs_paused_for(&self, reason: Reason) -> Result<Vec<String>> {
        self.strings("SELECT id FROM runs WHERE reason = ? ORDER BY number", [ostler_core::name_of(reason)])
    }

    pub fn ids_starting_with(&self, prefix: &str) -> Result<Vec<String>> {
        self.strings("SELECT id FROM runs WHERE id >= ?1 AND id < ?1 || '~' ORDER BY id LIMIT 10", [prefix])
    }

    pub fn runs_under_way(&self) -> Result<Vec<String>> {
        self.strings("SELECT id FROM runs WHERE NOT at_rest ORDER BY number", [])
    }

    /// Those that are for no pull request of a server's.
    pub fn own_runs_under_way(&self) -> Result<Vec<String>> {
        self.strings("SELECT id FROM runs WHERE NOT at_rest AND repo NOT LIKE 'hosted/%' ORDER BY number", [])
    }

    pub fn run_ids(&self) -> Result<Vec<String>> {
        self.strings("SELECT id FROM runs ORDER BY number", [])
    }

    /// For each agent: how many of its runs were judged, and how many of those were verified.
    pub fn deliveries(&self, repo: &str, since: Millis) -> Result<Vec<(String, u32, u32)>> {
        let query = "SELECT agent, count(*), sum(delivered) FROM runs
            WHERE repo = ? AND created_at >= ? AND delivered IS NOT NULL GROUP BY agent";
        let db = self.connection();
        let mut query = db.prepare_cached(query)?;
        Ok(query.query_map(params![repo, since as i64], |row| row.try_into())?.collect::<rusqlite::Result<_>>()?)
    }

    pub fn note_pass(&self, repo: &str, check: &str, tree: &str, is_flaky: bool) -> Result<()> {
        let insert = "INSERT OR IGNORE INTO passes VALUES (?, ?, ?, ?)";
        self.write(|db| Ok(db.prepare_cached(insert)?.execute(params![repo, check, tree, is_flaky]).map(drop)?))
    }

    /// Of a check's latest passes on other trees than this: how many were flaky, and how many there are.
    pub fn flakes(&self, repo: &str, check: &str, tree: &str, limit: u32) -> Result<(u32, u32)> {
        let query = "SELECT coalesce(sum(flaky), 0), count(*)
                     FROM (SELECT flaky FROM passes WHERE repo = ? AND name = ? AND tree != ? ORDER BY rowid DESC LIMIT ?)";
        Ok(self
            .connection()
            .prepare_cached(query)?
            .query_row(params![repo, check, tree, limit], |row| row.try_into())?)
    }

    pub fn forget_failures(&self, repo: &str) -> Result<Vec<String>> {
        self.strings("DELETE FROM known_failures WHERE repo = ? RETURNING subject", [repo])
    }

    pub fn known_failures(&self, repo: &str) -> Result<Vec<String>> {
        self.strings("SELECT subject FROM known_failures WHERE repo = ?", [repo])
    }
}

pub(crate) fn parse<T: serde::de::DeserializeOwned>(states: Vec<String>) -> Result<Vec<T>> {
    states.iter().map(|state| Ok(serde_json::from_str(state)?)).collect()
}
