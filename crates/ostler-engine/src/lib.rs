//! The operations that every door calls, and the machinery behind them: the run driver, the built-in harness,
//! recovery and landing.
//!
//! This crate knows neither HTTP nor terminals.

mod admission;
mod agent;
pub mod attention;
mod builtin;
mod check;
mod config;
mod context;
mod cost;
mod doctor;
mod driver;
mod edits;
mod external;
mod governed;
mod group;
pub mod hosting;
mod keys;
mod land;
mod log;
mod login;
mod machine;
mod marks;
mod problem;
pub mod record;
mod recovery;
mod runs;
mod save;
mod secrets;
mod session;
mod space;
mod submit;
mod view;
mod webhook;
pub mod workers;
mod workspace;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::SystemTime;

pub use agent::AgentRequest;
pub use check::CheckRequest;
pub use context::Caller;
pub use cost::{CostLine, CostReport, TrackRecord};
pub use doctor::{Diagnosis, Health};
pub use edits::TestFiles;
pub use external::HarnessState;
pub use governed::{Artifact, ArtifactPage, Exported, GovernedRequest, plan_text};
pub use group::{BakeoffRequest, DiffSize, Entrant, GroupCommand, GroupView, LaneView, SwarmRequest, SwarmSource};
pub use land::{DryRun, ProposeRequest, ReviseRequest, UndoPath, UndoRequest, Undone};
pub use log::{Cursor, LogEntry, LogPage, describe};
pub use login::Login;
pub use machine::own_environment;
pub use marks::Marking;
use ostler_core::Millis;
pub use ostler_record::Keyring;

use ostler_store::Store;
pub use ostler_store::{Filter, Operation};
pub use problem::{Problem, ProblemKind};
pub use runs::CommandRequest;
pub use space::SpaceReport;
pub use submit::{RunRequest, TASK_BYTES_MAX};
pub use view::{Failure, Governed, Question, RunView};
pub use workspace::OwnWorkspace;

pub type Result<T> = std::result::Result<T, Problem>;

pub struct Engine {
    machine: machine::Machine,
    store: Store,
    flushing: Mutex<()>,
    queues: land::Queues,
    asks: attention::Asks,
    /// For each connected agent that is at work, by its row of the board.
    turn_secrets: Mutex<HashMap<String, ostler_record::Redactor>>,
    changed: tokio::sync::watch::Sender<u64>,

    admission: admission::Admission,
    /// A run has a driver for as long as anything holds it.
    drivers: Mutex<HashMap<String, Weak<driver::Driver>>>,
    /// The environment that each unfinished run or group was asked for in. It holds keys, and so is never written down.
    callers: Mutex<HashMap<String, Caller>>,

    /// Until a run has been set going, it must not be taken for one that is adrift.
    creating: Mutex<()>,
    /// The groups that are about to be looked at.
    nudged: Mutex<HashSet<String>>,
    pushes: hosting::Pushes,
    /// Set on a server that has workers.
    postings: Option<workers::Postings>,
}

impl std::ops::Deref for Engine {
    type Target = machine::Machine;

    fn deref(&self) -> &Self::Target {
        &self.machine
    }
}

impl Engine {
    /// Opens the state under `home`, which no other engine may have open, and carries on with whatever was under way.
    pub async fn start(
        home: &Path,
        config_file: &Path,
        program: &Path,
        dispatch: Option<Arc<dyn workers::Dispatch>>,
    ) -> Result<Arc<Self>> {
        let (admission, drivers, callers, creating, flushing, queues, asks, changed, turn_secrets, nudged, pushes) =
            Default::default();
        let (machine, postings) =
            (machine::Machine::new(home, config_file, program)?, dispatch.map(workers::Postings::new));
        hosting::finish_restore(&machine.home)?;
        let store = Store::open(&machine.home)?;
        store.claim()?;
        let engine = Arc::new(Self {
            machine,
            store,
            flushing,
            queues,
            asks,
            turn_secrets,
            changed,
            admission,
            drivers,
            callers,
            creating,
            nudged,
            pushes,
            postings,
        });
        engine.lapse_old_asks()?;
        engine.reconcile().await?;
        tokio::spawn(engine.clone().notice_silences());
        tokio::spawn(engine.clone().send_alerts());
        tokio::spawn(engine.clone().keep_house());
        Ok(engine)
    }

    pub fn archive(&self) -> Result<record::Archive> {
        record::Archive::open(&self.home)
    }
}

const DAY_MS: Millis = 24 * 60 * 60 * 1000;

fn now() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as Millis)
}

/// For work that hashes or writes at length between its awaits.
pub async fn off_the_runtime<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let runtime = tokio::runtime::Handle::current();
    tokio::task::spawn_blocking(move || runtime.block_on(work)).await.map_err(Problem::internal)?
}

/// No vowels, so that it spells no word, and nothing that looks like something else.
fn random_name(length: usize) -> String {
    const LETTERS: &[u8] = b"23456789bcdfghjkmnpqrstvwxz";
    (0..length).map(|_| char::from(LETTERS[fastrand::usize(..LETTERS.len())])).collect()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
