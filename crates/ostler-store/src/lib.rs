//! Ostler's state in SQLite. This crate keeps what it is given, and knows none of the rules.

mod charges;
mod groups;
mod keys;
mod operations;
mod records;
mod runs;
mod segments;
mod sessions;
mod watches;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use charges::CostRow;
pub use operations::{Filter, Operation, Scope};
use ostler_record::Keyring;
pub use records::{Amendment, Select};
pub use runs::Intent;
use rusqlite::{Connection, OpenFlags};
pub use sessions::Sessions;
pub use watches::Watches;

use crate::keys::Keys;

const FILE: &str = "ostler.db";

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
    #[error("the record of session {0} cannot be read: {1}")]
    Seal(String, ostler_record::SignatureError),
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, String),
    #[error("the store has format {0}, which is newer than this Ostler knows; upgrade Ostler")]
    Newer(u32),
}

pub type Result<T> = std::result::Result<T, Error>;

pub struct Store {
    home: PathBuf,
    connection: Mutex<Connection>,
    /// `None` in a store that is only read.
    keys: Mutex<Option<Keys>>,
}

/// A transaction, and the keys that sign what it writes.
struct Writing<'a> {
    db: &'a Connection,
    keys: &'a Keys,
}

impl std::ops::Deref for Writing<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.db
    }
}

impl Store {
    /// For the one process that writes. The signing key is made on first use.
    pub fn open(home: &Path) -> Result<Self> {
        let mut connection = Connection::open(home.join(FILE))?;
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON")?;
        // What has aged out or been redacted must not linger in free pages.
        connection.pragma_update(None, "secure_delete", true)?;
        migrate(&mut connection)?;
        Ok(Self { home: home.into(), connection: Mutex::new(connection), keys: Mutex::new(Some(Keys::open(home)?)) })
    }

    /// One unchanging view, beside any writer. Where there is no store, it is an empty one.
    pub fn read(home: &Path) -> Result<Self> {
        let mut connection = match home.join(FILE) {
            file if file.exists() => Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?,
            _ => Connection::open_in_memory()?,
        };
        migrate(&mut connection)?;
        connection.execute_batch("BEGIN")?;
        Ok(Self { home: home.into(), connection: Mutex::new(connection), keys: Mutex::default() })
    }

    pub fn exists(&self) -> bool {
        self.home.join(FILE).exists()
    }

    /// What SQLite finds wrong with the file.
    pub fn damage(&self) -> Result<Vec<String>> {
        let pages = self.strings("PRAGMA integrity_check(20)", [])?.into_iter().filter(|line| line != "ok");
        let orphans = self.strings(
            "SELECT 'a row of ' || \"table\" || ' has lost its ' || parent FROM pragma_foreign_key_check LIMIT 20",
            [],
        )?;
        Ok(pages.chain(orphans).collect())
    }

    /// Every public key that this store has signed with.
    pub fn keyring(&self) -> Result<Keyring> {
        keys::read_ring(&self.home)
    }

    /// Makes all that was committed survive a power cut.
    pub fn sync(&self) -> Result<()> {
        self.connection().pragma_update(None, "wal_checkpoint", "PASSIVE")?;
        // A reader can hold the checkpoint back, and the log then has the only copy.
        let log = self.home.join(format!("{FILE}-wal"));
        std::fs::File::open(&log).and_then(|file| file.sync_data()).map_err(|error| Error::File(log, error.to_string()))
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        // A panic rolls its transaction back, so the connection stays sound.
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write<T>(&self, change: impl FnOnce(&Writing<'_>) -> Result<T>) -> Result<T> {
        self.write_or(change)
    }

    fn write_or<T, E: From<Error>>(
        &self,
        change: impl FnOnce(&Writing<'_>) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let (mut connection, keys) = (self.connection(), self.keys());
        let transaction = connection.transaction().map_err(Error::from)?;
        let value = change(&Writing {
            db: &transaction,
            keys: keys.as_ref().ok_or(Error::from(rusqlite::Error::InvalidQuery))?,
        })?;
        transaction.commit().map_err(Error::from)?;
        Ok(value)
    }

    /// Copies one moment of the store at `home`, with its keys, beside any writer.
    pub fn copy(home: &Path, into: &Path) -> Result<()> {
        let source = Connection::open_with_flags(home.join(FILE), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        source.execute("VACUUM INTO ?", [into.join(FILE).to_string_lossy()])?;
        // The public keys come last, and so cover whatever the others were signed with.
        let copy = |name| {
            std::fs::copy(home.join(name), into.join(name))
                .map_err(|error| Error::File(home.join(name), error.to_string()))
        };
        [keys::PRIVATE_FILE, keys::PUBLIC_FILE].into_iter().try_for_each(|name| copy(name).map(drop))
    }

    fn keys(&self) -> MutexGuard<'_, Option<Keys>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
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
        let path = folder.path().to_owned();
        let (store, mut run) = with_run(&path);
        let step = run.handle(5, Input::Admitted).unwrap();
        store.commit(&run, &step, "ostler", 5, true).unwrap();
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
        let path = folder.path().to_owned();
        Store::open(&path).unwrap().connection().pragma_update(None, "user_version", 99).unwrap();
        assert!(matches!(Store::open(&path), Err(Error::Newer(99))));
    }
}
