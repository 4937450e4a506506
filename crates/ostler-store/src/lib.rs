//! Ostler's state, in SQLite or PostgreSQL. This crate keeps what it is given, and knows none of the rules.

mod charges;
mod groups;
mod keys;
mod moving;
mod operations;
mod records;
mod runs;
mod segments;
mod sessions;
mod sql;
mod watches;

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use charges::CostRow;
pub use operations::{Filter, Operation, Scope};
use ostler_record::Keyring;
pub use records::{Amendment, Select};
pub use runs::Intent;
pub use sessions::Sessions;
pub use watches::Watches;

use crate::keys::Keys;
use crate::sql::{Db, Value};

const FILE: &str = "ostler.db";
/// Where it exists, it names the PostgreSQL database that stands in for `FILE`.
pub const URL_FILE: &str = "store-url";
/// Well within what PostgreSQL can index.
const KEY_BYTES_MAX: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the store failed: {0}")]
    Database(String),
    #[error("another writer has changed the run since it was read")]
    Stale,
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
    connection: Mutex<Db>,
    /// `None` in a store that is only read.
    keys: Mutex<Option<Keys>>,
}

/// A transaction, and the keys that sign what it writes.
struct Writing<'a> {
    db: &'a Db,
    keys: &'a Keys,
}

impl std::ops::Deref for Writing<'_> {
    type Target = Db;

    fn deref(&self) -> &Db {
        self.db
    }
}

fn connect(home: &Path, writes: bool) -> Result<Db> {
    keys::read(&home.join(URL_FILE))?
        .map_or_else(|| Db::sqlite(&home.join(FILE), writes), |url| Db::postgres(url.trim()))
}

impl Store {
    /// For a process that writes. The signing key is made on first use.
    pub fn open(home: &Path) -> Result<Self> {
        Ok(Self {
            home: home.into(),
            connection: connect(home, true)?.into(),
            keys: Mutex::new(Some(Keys::open(home)?)),
        })
    }

    /// One unchanging view, beside any writer. Where there is no store, it is an empty one.
    pub fn read(home: &Path) -> Result<Self> {
        let connection = connect(home, false)?;
        connection.begin_reading()?;
        Ok(Self { home: home.into(), connection: connection.into(), keys: Mutex::default() })
    }

    /// Keeps daemons of other state folders out of the database, for as long as this one is open.
    pub fn claim(&self) -> Result<()> {
        self.connection().claim()
    }

    pub fn exists(&self) -> bool {
        [FILE, URL_FILE].iter().any(|name| self.home.join(name).exists())
    }

    /// What SQLite finds wrong with its file.
    pub fn damage(&self) -> Result<Vec<String>> {
        self.connection().damage()
    }

    /// Every public key that this store has signed with.
    pub fn keyring(&self) -> Result<Keyring> {
        keys::read_ring(&self.home)
    }

    /// Makes all that was committed survive a power cut.
    pub fn sync(&self) -> Result<()> {
        self.connection().sync()
    }

    /// Empties SQLite's write-ahead log, where text that was replaced would linger. A reader can hold that back.
    pub fn forget_old_pages(&self) -> Result<()> {
        self.connection().forget_old_pages()
    }

    fn connection(&self) -> MutexGuard<'_, Db> {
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
        let (db, keys) = (self.connection(), self.keys());
        let keys = keys.as_ref().ok_or_else(|| Error::Database("it is open for reading only".into()))?;
        db.transaction(|| change(&Writing { db: &db, keys }))
    }

    fn keys(&self) -> MutexGuard<'_, Option<Keys>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn strings(&self, query: &str, values: &[Value<'_>]) -> Result<Vec<String>> {
        self.connection().all(query, values)
    }
}

/// Text of any length, as a column that is only looked up by.
fn key(text: &str) -> Cow<'_, str> {
    if text.len() <= KEY_BYTES_MAX { text.into() } else { ostler_core::sha256(text).into() }
}
