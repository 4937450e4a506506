//! Copies a store's rows into another database, of either kind.

use std::path::Path;

use crate::keys::{self, PRIVATE_FILE, PUBLIC_FILE};
use crate::sql::{Db, tables};
use crate::{Error, FILE, Result, Store, URL_FILE};

/// Within either database's limit on parameters, and on a message's size.
const ROWS_AT_ONCE: usize = 200;
const BYTES_AT_ONCE: usize = 4 << 20;

impl Store {
    /// Makes `folder` a state folder, with this view of the store in SQLite, and its keys.
    pub fn copy_into(&self, folder: &Path) -> Result<()> {
        self.copy_rows(&Db::sqlite(&folder.join(FILE), true)?)?;
        self.copy_keys(folder)
    }

    /// Makes `folder` a state folder, with this view of the store in an empty PostgreSQL database, and its keys.
    pub fn copy_to(&self, url: &str, folder: &Path) -> Result<()> {
        self.copy_rows(&Db::postgres(url)?)?;
        self.copy_keys(folder)?;
        keys::replace(folder, URL_FILE, url).map_err(keys::at(folder))
    }

    /// Gives a state folder a new address, or password, for the database that it has.
    pub fn repoint(home: &Path, url: &str) -> Result<()> {
        if keys::read(&home.join(URL_FILE))?.is_some_and(|known| known.trim() == url) {
            return Ok(());
        }
        if !crate::operations::is_sealed_by(&Db::postgres(url)?, &keys::read_ring(home)?)? {
            return Err(Error::Database("that database does not hold this folder's record".into()));
        }
        keys::replace(home, URL_FILE, url).map_err(keys::at(home))
    }

    /// The public keys come last, and so cover whatever the others were signed with.
    fn copy_keys(&self, folder: &Path) -> Result<()> {
        let copy = |name| {
            keys::read(&self.home.join(name))?
                .map_or(Ok(()), |pem| keys::replace(folder, name, &pem).map_err(keys::at(folder)))
        };
        [PRIVATE_FILE, PUBLIC_FILE].into_iter().try_for_each(copy)
    }

    fn copy_rows(&self, into: &Db) -> Result<()> {
        into.transaction(|| {
            for (table, columns) in tables() {
                if into.one::<String>(&format!("SELECT '' FROM {table} LIMIT 1"), &[])?.is_some() {
                    return Err(Error::Database("the database is not empty".into()));
                }
                let (names, row) = (columns.join(", "), format!("({})", vec!["?"; columns.len()].join(", ")));
                let insert = |rows: &mut Vec<Vec<_>>| match rows.len() {
                    0 => Ok(0),
                    count => into.run(
                        &format!("INSERT INTO {table} ({names}) VALUES {}", vec![&*row; count].join(", ")),
                        &Vec::from_iter(rows.drain(..).flatten()),
                    ),
                };
                let (mut rows, mut bytes) = (Vec::new(), 0);

                self.connection().rows(&format!("SELECT {names} FROM {table}"), &[], &mut |row| {
                    bytes += row.iter().map(|value| value.size()).sum::<usize>();
                    rows.push(row);
                    if rows.len() == ROWS_AT_ONCE || bytes > BYTES_AT_ONCE {
                        (_, bytes) = (insert(&mut rows)?, 0);
                    }
                    Ok(())
                })?;
                insert(&mut rows)?;
            }
            Ok(())
        })
    }
}
