//! One connection, to SQLite or to PostgreSQL. Queries are written once, in SQLite's spelling.

#[cfg(feature = "postgres")]
mod postgres;
mod sqlite;
mod value;

use std::path::Path;

pub(crate) use value::{Bind, FromRow, Value, values};

use crate::{Error, Result};

/// The version of a database counts how many of these it has had.
const MIGRATIONS: [&str; 1] = [include_str!("../migrations/001_runs.sql")];

/// What differs between the two.
pub(crate) trait Backend: Send {
    fn script(&self, sql: &str) -> Result<()>;
    /// Gives how many rows it changed.
    fn run(&self, sql: &str, values: &[Value<'_>]) -> Result<u64>;
    fn rows(
        &self,
        sql: &str,
        values: &[Value<'_>],
        visit: &mut dyn FnMut(Vec<Value<'static>>) -> Result<()>,
    ) -> Result<()>;
    /// Waits for every other writer, of any process. So rows are numbered in the order of their commits.
    fn begin_writing(&self) -> Result<()>;
    fn begin_reading(&self) -> Result<()>;
    fn version(&self) -> Result<u32>;
    fn set_version(&self, version: u32) -> Result<()>;
    /// Refuses where another daemon has done so.
    fn claim(&self) -> Result<()> {
        Ok(())
    }
    /// Makes all that was committed survive a power cut.
    fn sync(&self) -> Result<()> {
        Ok(())
    }
    /// Drops copies of what has been replaced, as far as it can.
    fn forget_old_pages(&self) -> Result<()> {
        Ok(())
    }
    fn damage(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

pub(crate) struct Db(Box<dyn Backend>);

/// Rolls back, unless it is told not to.
struct Undo<'a>(Option<&'a Db>);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        self.0.map(|db| db.script("ROLLBACK"));
    }
}

impl std::ops::Deref for Db {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Db {
    pub fn sqlite(file: &Path, writes: bool) -> Result<Self> {
        Self(Box::new(sqlite::Sqlite::open(file, writes)?)).migrated()
    }

    #[cfg(feature = "postgres")]
    pub fn postgres(url: &str) -> Result<Self> {
        Self(Box::new(postgres::Postgres::open(url)?)).migrated()
    }

    #[cfg(not(feature = "postgres"))]
    pub fn postgres(_: &str) -> Result<Self> {
        Err(Error::Database("this Ostler was built without PostgreSQL; build it with `--features postgres`".into()))
    }

    fn migrated(self) -> Result<Self> {
        let pending = |version: u32| MIGRATIONS.get(version as usize..).ok_or(Error::Newer(version));
        if !pending(self.version()?)?.is_empty() {
            self.transaction(|| {
                pending(self.version()?)?.iter().try_for_each(|migration| self.script(migration))?;
                self.set_version(MIGRATIONS.len() as u32)
            })?;
        }
        Ok(self)
    }

    pub fn transaction<T, E: From<Error>>(
        &self,
        change: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        self.begin_writing()?;
        let mut undo = Undo(Some(self));
        let value = change()?;
        self.script("COMMIT")?;
        undo.0 = None;
        Ok(value)
    }

    /// `visit` must not use this connection.
    pub fn each<T: FromRow>(
        &self,
        sql: &str,
        values: &[Value<'_>],
        mut visit: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        self.rows(sql, values, &mut |row| visit(T::from_row(row)))
    }

    pub fn all<T: FromRow>(&self, sql: &str, values: &[Value<'_>]) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.each(sql, values, |row| {
            rows.push(row);
            Ok(())
        })?;
        Ok(rows)
    }

    pub fn one<T: FromRow>(&self, sql: &str, values: &[Value<'_>]) -> Result<Option<T>> {
        Ok(self.all(sql, values)?.pop())
    }

    /// With no row, or a null, it is 0.
    pub fn number(&self, sql: &str, values: &[Value<'_>]) -> Result<u64> {
        Ok(self.one(sql, values)?.unwrap_or(0))
    }
}

/// The tables, each after those that it refers to, with the columns that are not computed.
pub(crate) fn tables() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    MIGRATIONS.iter().flat_map(|migration| migration.split("CREATE TABLE ").skip(1)).filter_map(|table| {
        let (name, columns) = table.split_once("\n)")?.0.split_once(" (")?;
        let names =
            columns.lines().filter(|line| !line.contains(" AS (")).filter_map(|line| line.split_whitespace().next());
        Some((name, names.filter(|name| name.starts_with(char::is_lowercase)).collect()))
    })
}
