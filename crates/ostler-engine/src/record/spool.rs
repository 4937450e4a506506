//! Batches on their way from a recorder to the store: a folder for each session, and a file for each batch.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use ostler_record::Batch;

use crate::space::children;

/// What a file takes on disk at least.
const BLOCK_BYTES: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Spool(PathBuf);

/// One session's folder. Its recorder holds the lock in it for as long as it lives.
pub(crate) struct Slot(PathBuf);

impl Spool {
    pub fn within(home: &Path) -> Self {
        Self(home.join("spool"))
    }

    pub fn slots(&self) -> Vec<Slot> {
        children(&self.0).into_iter().filter(|path| path.is_dir()).map(Slot).collect()
    }

    pub fn bytes(&self) -> u64 {
        let files = self.slots().into_iter().flat_map(|slot| slot.batches());
        files.filter_map(|file| fs::metadata(file).ok()).map(|found| size_on_disk(found.len())).sum()
    }

    /// Keeps a slot from being removed while it is being claimed.
    fn turn(&self) -> io::Result<File> {
        fs::create_dir_all(&self.0)?;
        let lock = File::create(self.0.join("lock"))?;
        lock.lock().map(|()| lock)
    }

    /// The slot, and its lock. `None` if a recorder has it.
    pub fn claim(&self, session: &str) -> io::Result<Option<(Slot, File)>> {
        let (_turn, slot) = (self.turn()?, Slot(self.0.join(session)));
        fs::create_dir_all(&slot.0)?;
        Ok(slot.try_lock()?.map(|lock| (slot, lock)))
    }

    pub fn is_abandoned(&self, slot: &Slot) -> io::Result<bool> {
        let _turn = self.turn()?;
        Ok(slot.try_lock()?.is_some())
    }

    /// Unless it is in use again.
    pub fn remove(&self, slot: &Slot) -> io::Result<()> {
        let _turn = self.turn()?;
        if slot.try_lock()?.is_some() && slot.batches().is_empty() { fs::remove_dir_all(&slot.0) } else { Ok(()) }
    }
}

pub(crate) fn size_on_disk(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK_BYTES)
}

impl Slot {
    pub fn session(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into()
    }

    fn try_lock(&self) -> io::Result<Option<File>> {
        let lock = File::create(self.0.join("lock"))?;
        Ok(lock.try_lock().ok().map(|()| lock))
    }

    /// Oldest first.
    pub fn batches(&self) -> Vec<PathBuf> {
        let mut files = children(&self.0);
        files.retain(|file| file.extension().is_some_and(|extension| extension == "batch1"));
        files.sort();
        files
    }

    pub fn last(&self) -> Option<Batch> {
        Batch::decode(&fs::read(self.batches().pop()?).ok()?).ok()
    }

    /// All of it or nothing.
    pub fn write(&self, number: u64, batch: &[u8]) -> io::Result<()> {
        let staged = self.0.join("staged");
        fs::write(&staged, batch)?;
        fs::rename(staged, self.0.join(format!("{number:012}.batch1")))
    }
}
