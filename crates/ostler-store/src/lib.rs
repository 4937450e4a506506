//! Ostler's state in SQLite. This crate keeps what it is given, and knows none of the rules.

mod charges;
mod operations;
mod runs;
mod sessions;

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use charges::CostRow;
pub use operations::Operation;
pub use runs::Intent;
use rusqlite::Connection;
pub use sessions::SessionPage;

/// `PRAGMA user_version` counts how many of these a database has had.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/001_runs.sql")];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the store failed: {0}")]
    Sqlite(#[from] rusqlite::Error),
    #[error("a stored row does not parse: {0}")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Corrupt(#[from] ostler_record::Corrupt),
    #[error("the store has format {0}, which is newer than this Ostler knows; upgrade Ostler")]
    Newer(u32),
}

pub type Result<T> = std::result::Result<T, Error>;

pub struct Store {
    connection: Mutex<Connection>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let mut connection = Connection::open(path)?;
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON")?;
        migrate(&mut connection)?;
        Ok(Self { connection: Mutex::new(connection) })
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        // A panic rolls its transaction back, so the connection stays sound.
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let mut connection = self.connection();
        let transaction = connection.transaction()?;
        let value = change(&transaction)?;
        transaction.commit()?;
        Ok(value)
    }

    fn strings(&self, query: &str, parameters: impl rusqlite::Params) -> Result<Vec<String>> {
        let connection = self.connection();
        let mut statement = connection.prepare_cached(query)?;
        Ok(statement.query_map(parameters, |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
    }
}

fn migrate(connection: &mut Connection) -> Result<()> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let pending = MIGRATIONS.get(version as usize..).ok_or(Error::Newer(version))?;
    for (migration, reached) in pending.iter().zip(version + 1..) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", reached)?;
        transaction.commit()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ostler_core::run::{Caps, Order, Run};
    use ostler_core::supervisor::{Event as RunEvent, Input};
    use ostler_record::{Event, Kind, Status};

    use super::*;

    fn with_run(path: &Path) -> (Store, Run) {
        let store = Store::open(path).unwrap();
        let run = Run::new(Order { id: "ab12".into(), repo: "/r".into(), ..Order::default() }, Caps::default());
        assert!(store.create_run(&run, &Intent { request: None, task: "task".into(), launch: "{}".into() }).unwrap());
        (store, run)
    }

    #[test]
    fn a_run_and_its_operations_survive_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("db");
        let (store, mut run) = with_run(&path);
        let step = run.handle(5, Input::Admitted).unwrap();
        store.commit(&run, &step, "ostler", 5).unwrap();
        drop(store);

        let store = Store::open(&path).unwrap();
        assert_eq!(store.run("ab12").unwrap().as_ref(), Some(&run));
        assert_eq!(store.runs_under_way().unwrap(), ["ab12"]);
        assert_eq!(store.ids_starting_with("ab").unwrap(), ["ab12"]);
        assert!(store.ids_starting_with("a%").unwrap().is_empty());
        assert!(
            !store.create_run(&run, &Intent { request: None, task: "other".into(), launch: "{}".into() }).unwrap(),
            "the id is taken"
        );
        assert_eq!(store.task("ab12").unwrap(), "task");
        let events: Vec<_> = store.operations("ab12", 0).unwrap().into_iter().map(|row| row.event).collect();
        assert!(matches!(events[..], [RunEvent::Created { .. }, RunEvent::Phase { .. }]));
    }

    #[test]
    fn a_newer_store_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("db");
        Store::open(&path).unwrap().connection().pragma_update(None, "user_version", 99).unwrap();
        assert!(matches!(Store::open(&path), Err(Error::Newer(99))));
    }

    #[test]
    fn events_read_back_in_order_across_segments_and_tail() {
        let folder = tempfile::tempdir().unwrap();
        let (store, _) = with_run(&folder.path().join("db"));
        let session = store.open_session("ab12", "build", 1).unwrap();
        let event = |n: usize| Event::new(Kind::Message, Status::Success, "assistant", format!("{n} ").repeat(300));
        let written: Vec<Event> = (0..1000).map(event).collect();
        written.chunks(7).for_each(|batch| store.append(&session, batch).unwrap());
        let read_from = |from: usize| {
            let mut read = Vec::new();
            loop {
                let page = store.session_page(&session, (from + read.len()) as u64).unwrap();
                if page.events.is_empty() {
                    return (read, page.open);
                }
                read.extend(page.events);
            }
        };
        assert_eq!(read_from(0), (written.clone(), true));
        store.close_sessions("ab12").unwrap();
        assert_eq!(read_from(333), (written[333..].to_vec(), false));
        let count = |table| store.strings(&format!("SELECT CAST(count(*) AS TEXT) FROM {table}"), []).unwrap();
        assert_eq!((count("tails"), count("segments")), (vec!["0".to_owned()], vec!["5".to_owned()]));
    }
}
