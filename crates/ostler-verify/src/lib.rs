//! Judges a change by running it: the base's checks, on the merged tree, in fresh sandboxes with no network.
//!
//! It also lays out the workspaces that agents use, so that an agent and its verifier find the same dependencies.
//! This crate knows neither runs nor the store.

mod dependencies;
mod detect;
mod frozen;
mod guards;
mod holdout;
mod hooks;
mod inventory;
mod judge;
mod layers;
mod leaks;
mod measure;
mod planned;
mod project;
mod sbom;
mod settings;
mod setup;
mod startup;
mod suite;
mod verify;
mod workspace;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

pub use frozen::SpecReview;
pub use inventory::{Tally, tally_junit, tally_sarif};
pub use leaks::{Leak, LeakScan};
use ostler_gateway::Gateway;
use ostler_git::{Identity, Mirror, UserRepo};
use ostler_record::Redactor;
use ostler_sandbox::Sandbox;
pub use project::Project;
pub use settings::{Check, Limits, Payloads, RecordSettings, Span, Venue, compile_globs, parse_toml};
pub use verify::{Oracle, Request};
pub use workspace::{Finished, Placement, Workspace};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Git(#[from] ostler_git::Error),
    #[error(transparent)]
    Sandbox(#[from] ostler_sandbox::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Settings(String),
    #[error("no check was found in this repository")]
    NoChecks,
    #[error("the submodule {} is not checked out at the commit that the base names", .0.display())]
    Submodule(PathBuf),
    #[error("the setup step `{command}` failed ({ending})\n{output}")]
    Setup { command: String, ending: String, output: String },
}

pub type Result<T> = std::result::Result<T, Error>;

/// Everything that stays the same while one user's changes to one repository are built and judged.
pub struct Verifier {
    pub repo: UserRepo,
    pub mirror: Mirror,
    pub sandbox: Sandbox,
    pub identity: Identity,
    /// The user's ignore rules from outside the tree.
    pub excludes: String,
    /// The command from `--check`.
    pub check: Option<String>,
    /// Hosts that a setup step may reach, beyond the public registries.
    pub registries: Vec<String>,
    pub redactor: Redactor,
    /// On a worker, which is never told the user's secrets: what its server found of them in the change.
    pub secrets_found: Vec<ostler_core::verdict::Finding>,
    pub shared: Arc<Shared>,
}

/// What all verifiers in a process share.
pub struct Shared {
    /// Where sandboxes keep their private folders.
    pub scratch: PathBuf,
    pub gateway: Arc<Gateway>,
    /// Suites that compete for a core fail their timing tests.
    suites: tokio::sync::Semaphore,
    in_progress: Mutex<HashMap<PathBuf, Arc<tokio::sync::Mutex<()>>>>,
    projects: project::Cache,
}

impl Shared {
    pub fn new(scratch: PathBuf) -> Self {
        let cores = std::thread::available_parallelism().map_or(2, usize::from).max(2);
        let (gateway, in_progress, projects) = Default::default();
        Self { scratch, gateway, suites: tokio::sync::Semaphore::new(cores), in_progress, projects }
    }

    /// Held while `result` is made, so that whoever else wants it waits and then finds it.
    pub async fn turn_at(&self, result: PathBuf) -> tokio::sync::OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.in_progress.lock().unwrap_or_else(PoisonError::into_inner);
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(result).or_default().clone()
        };
        lock.lock_owned().await
    }
}

impl Verifier {
    /// The text of files at a commit. A file that is not there reads as `None`.
    async fn texts(&self, ids: &[impl AsRef<str>]) -> Result<Vec<Option<String>>> {
        let blobs = self.mirror.read(ids).await?;
        Ok(blobs.into_iter().map(|blob| Some(String::from_utf8_lossy(&blob?).into_owned())).collect())
    }
}

fn file_name(path: &std::path::Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn extension(path: &std::path::Path) -> &str {
    path.extension().and_then(|extension| extension.to_str()).unwrap_or_default()
}

fn is_code(path: &std::path::Path) -> bool {
    matches!(extension(path), "py" | "rs" | "go" | "js" | "cjs" | "mjs" | "jsx" | "ts" | "tsx")
}

/// Compiles a pattern on first use.
macro_rules! pattern {
    ($source:expr) => {{
        static PATTERN: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($source).expect("the pattern is valid"));
        &*PATTERN
    }};
}
pub(crate) use pattern;
