//! What the daemon does for the record: it empties the spool, ages payloads out, and holds the key.

use std::sync::Arc;

use ostler_record::{Batch, Boundary};
use serde::{Deserialize, Serialize};

use super::spool::{Slot, Spool};
use crate::config::Config;
use crate::{DAY_MS, Engine, Problem, Result, lock, now};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PublicKey {
    pub id: String,
    pub pem: String,
    /// Every key that there has been.
    pub all: String,
}

impl Engine {
    /// Takes all that is in the spool into the store, for good. Gives the number of batches.
    pub async fn flush(self: &Arc<Self>) -> Result<usize> {
        let engine = self.clone();
        let drain = move || {
            let (_turn, spool) = (lock(&engine.flushing), Spool::within(&engine.home));
            // One session's trouble does not hold up the others.
            let drained: Vec<_> = spool.slots().iter().map(|slot| engine.drain(&spool, slot)).collect();
            drained.into_iter().sum()
        };
        let drained: Result<usize> = tokio::task::spawn_blocking(drain).await.map_err(Problem::internal)?;
        if drained != Ok(0) {
            self.announce();
        }
        drained
    }

    fn drain(&self, spool: &Spool, slot: &Slot) -> Result<usize> {
        let (is_abandoned, files) = (spool.is_abandoned(slot)?, slot.batches());
        for file in &files {
            // A damaged batch shows as a gap when the next one comes.
            if let Ok(batch) = Batch::decode(&std::fs::read(file)?) {
                self.store.deliver(batch, now())?;
            }
        }
        if is_abandoned {
            self.store.stop_session(&slot.session(), Boundary::Lost, now())?;
        }
        if !files.is_empty() {
            self.store.sync()?;
        }
        files.iter().try_for_each(std::fs::remove_file)?;
        is_abandoned.then(|| spool.remove(slot)).transpose()?;
        Ok(files.len())
    }

    /// Gives the number of payloads that went. With a config that does not parse, none go.
    pub(crate) async fn age_payloads(self: &Arc<Self>) -> Result<u64> {
        let (engine, days) = (self.clone(), Config::load(&self.config_file)?.record.keep_days());
        let windows = self.retention_windows(days)?.into_iter().chain(days.map(|days| (None, days)));
        let age = move |(hosted, days): (Option<String>, f64)| {
            engine.store.age_out(hosted.as_deref(), now().saturating_sub((days * DAY_MS as f64) as u64), now())
        };
        Ok(tokio::task::spawn_blocking(move || windows.map(age).sum::<ostler_store::Result<u64>>())
            .await
            .map_err(Problem::internal)??)
    }

    pub fn public_key(&self) -> Result<PublicKey> {
        let (id, pem) = self.store.public_key()?;
        Ok(PublicKey { id, pem, all: self.store.keyring()?.to_pem() })
    }

    pub fn rotate_key(&self) -> Result<PublicKey> {
        self.store.rotate_key(now())?;
        self.public_key()
    }
}
