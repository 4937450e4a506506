//! Carries on after the daemon stops, however it stopped.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ostler_core::run::{CapChanges, Reason};
use ostler_core::supervisor::{Command, Input};
use ostler_gateway::Upstream;

use crate::context::Context;
use crate::driver::Driver;
use crate::save::Saver;
use crate::{Caller, Engine, Result, now};

/// How long a stopping daemon waits for its runs to save.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(30);

/// A new folder for sandboxes' private files. Those of earlier daemons are removed in the background.
pub(crate) fn fresh_scratch(home: &Path) -> Result<PathBuf> {
    let parent = home.join("scratch");
    let stale: Vec<PathBuf> =
        std::fs::read_dir(&parent).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    tokio::task::spawn_blocking(move || {
        stale.iter().filter(|folder| ostler_sandbox::remove_tree(folder).is_err()).count()
    });
    Ok(parent.join(now().to_string()))
}

impl Engine {
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        let recover = async |id: String| {
            let driver = self.driver(&id)?;
            self.store.close_sessions(&id)?;
            driver.feed(Input::Restarted { needs_key: self.launch(&id)?.accounts.is_some() })?;
            // A harness salvages as it starts. If this fails the checkout stays claimed, and the next one tries again.
            if driver.run().is_at_rest() {
                let _ = async { driver.salvage(&*driver.context().await?).await }.await;
            }
            Ok(())
        };
        futures_util::future::join_all(self.store.runs_under_way()?.into_iter().map(recover))
            .await
            .into_iter()
            .collect()
    }

    pub fn runs_under_way(&self) -> Result<usize> {
        Ok(self.store.runs_under_way()?.len())
    }

    /// Whether any run waits for its keys.
    pub fn needs_keys(&self) -> Result<bool> {
        Ok(!self.store.runs_paused_for(Reason::NeedsKey)?.is_empty())
    }

    /// Resumes the runs that wait for the very keys that `caller` has.
    pub async fn offer_keys(self: &Arc<Self>, caller: Caller) -> Result<()> {
        let accounts = Upstream::digest(&caller.upstreams().unwrap_or_default());
        for id in self.store.runs_paused_for(Reason::NeedsKey)? {
            if accounts.is_some() && self.launch(&id)?.accounts == accounts {
                let driver = self.driver(&id)?;
                driver.remember(caller.clone());
                driver.tell(Input::Command(Command::Resume { caps: CapChanges::default() }));
            }
        }
        Ok(())
    }

    /// Halts every run that is at work, and gives their ids once their work is saved.
    pub async fn halt_all(self: &Arc<Self>) -> Result<Vec<String>> {
        let drivers: Vec<Arc<Driver>> =
            self.store.runs_under_way()?.iter().map(|id| self.driver(id)).collect::<Result<_>>()?;
        let halted = drivers
            .iter()
            .filter(|driver| !driver.run().is_settled() && driver.feed(Input::Command(Command::Halt)).is_ok());
        let halted = halted.map(|driver| driver.run().order.id).collect();
        let _ = tokio::time::timeout(
            SHUTDOWN_WAIT,
            futures_util::future::join_all(drivers.iter().map(|driver| driver.settled())),
        )
        .await;
        Ok(halted)
    }
}

impl Driver {
    /// Saves the checkout that an earlier harness claimed and never gave back, if there is one.
    pub(crate) async fn salvage(self: &Arc<Self>, context: &Context) -> Result<()> {
        let (run, verifier) = (self.run(), &context.verifier);
        let Some(checkout) = verifier.mirror.reclaim(&run.order.id).await? else { return Ok(()) };
        let (save, _) = Saver { context, run: &run, checkout: &checkout }.save(None).await?;
        self.feed(Input::Saved(save))?;
        Ok(checkout.release()?)
    }
}
