//! Has a state folder use PostgreSQL. Both are for whoever holds the daemon's lock.

use std::fs;
use std::path::Path;

use ostler_store::{Store, URL_FILE};

use super::backup::{SQLITE_FILES, verify_copy};
use crate::{Problem, Result, now};

/// It changes nothing where that is the folder's database already.
pub fn choose_store(home: &Path, url: &str) -> Result<()> {
    super::finish_restore(home)?;
    if home.join(URL_FILE).exists() {
        return Store::repoint(home, url).map_err(Problem::refused);
    }
    if Store::read(home)?.last_operation()? > 0 {
        let problem = Problem::refused(format!("{} has its state in SQLite", home.display()));
        return Err(problem.hint("Move it with `ostler store move URL`."));
    }
    move_store(home, url).map(drop)
}

/// Gives how many operations it moved. The folder uses the new database only once the record verifies there.
pub fn move_store(home: &Path, url: &str) -> Result<u64> {
    super::finish_restore(home)?;
    if home.join(URL_FILE).exists() {
        return Err(Problem::refused(format!("{} has its state in PostgreSQL already", home.display())));
    }
    let trial = tempfile::tempdir_in(home)?;
    drop(Store::open(home)?);
    verify_copy(home)?;
    Store::read(home)?.copy_to(url, trial.path()).map_err(Problem::refused)?;
    let operations =
        verify_copy(trial.path()).map_err(|problem| problem.hint("Empty the database before trying again."))?;
    fs::rename(trial.path().join(URL_FILE), home.join(URL_FILE))?;

    let aside = home.join("replaced").join(now().to_string());
    fs::create_dir_all(&aside)?;
    SQLITE_FILES
        .iter()
        .filter(|name| home.join(name).exists())
        .try_for_each(|name| fs::rename(home.join(name), aside.join(name)))?;
    Ok(operations)
}
