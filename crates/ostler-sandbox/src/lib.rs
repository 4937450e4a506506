//! Runs a program where it can see one checkout, the system and the user's toolchains, and nothing else.
//!
//! This crate does not know what it runs.

mod backend;
mod bubblewrap;
mod container;
mod environment;
mod files;
pub mod init;
mod limits;
mod mount;
mod process;
mod system;
mod toolchains;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use backend::{Backend, Image, Starting, Unconfined};
pub use bubblewrap::Bubblewrap;
pub use container::Container;
pub use files::{Scratch, copy_tree, open_untrusted, read_untrusted, remove_tree, short_socket_path, write_within};
pub use limits::Limits;
pub use mount::{Access, Mount};
pub use process::{Exit, Line, Lines, Process};

pub type Environment = BTreeMap<String, String>;

/// The loopback port inside a sandbox that leads to the gateway. It lies below the ports that the kernel hands out.
pub const GATEWAY_PORT: u16 = 28_711;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no sandbox can start: {cause}")]
    Unavailable { cause: String, fix: String },
    #[error("the sandbox failed: {0}")]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// What the host contributes to a sandbox.
pub struct Host<'a> {
    /// Ostler's own binary, which is the first process inside.
    pub init: &'a Path,
    /// From [`allowed_environment`].
    pub environment: &'a Environment,
    /// The user's own checkout, which stays hidden.
    pub repository: &'a Path,
    /// Ostler's own folders, which stay hidden.
    pub private: &'a [PathBuf],
    /// Further paths that the user lets sandboxes read.
    pub readable: &'a [PathBuf],
    pub limits: Limits,
}

pub use environment::allowed_environment;

/// One user's view of the machine, from which any number of sandboxes start.
#[derive(Debug, Clone)]
pub struct Sandbox {
    backend: Arc<dyn Backend>,
    init: PathBuf,
    environment: Environment,
    home: PathBuf,
    workspace: PathBuf,
    toolchains: toolchains::Toolchains,
    limits: Limits,
}

/// One program to run.
pub struct Job<'a> {
    pub checkout: &'a Path,
    pub scratch: &'a Scratch,
    pub argv: Vec<String>,
    pub environment: Environment,
    /// Folders to put before the user's PATH.
    pub path_first: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    /// The gateway's socket. Without it there is no network at all.
    pub gateway: Option<&'a Path>,
    /// Send standard error to standard output, keeping their order.
    pub merge_output: bool,
    /// Leave out toolchains that lie inside the user's repository, because the job installs its own there.
    pub installs_toolchains: bool,
}

impl<'a> Job<'a> {
    pub fn new(checkout: &'a Path, scratch: &'a Scratch, argv: Vec<String>) -> Self {
        let (environment, path_first, mounts, gateway, merge_output, installs_toolchains) = Default::default();
        Self { checkout, scratch, argv, environment, path_first, mounts, gateway, merge_output, installs_toolchains }
    }
}

/// The arguments that run `script` with the system's shell.
pub fn shell(script: &str) -> Vec<String> {
    vec!["/bin/sh".into(), "-c".into(), script.into()]
}

impl Sandbox {
    pub fn new(host: &Host<'_>, backend: Arc<dyn Backend>) -> Self {
        let (mut toolchains, mut environment) = (toolchains::Toolchains::find(host), host.environment.clone());
        let mut home = host
            .environment
            .get("HOME")
            .map(PathBuf::from)
            .filter(|home| home.is_absolute() && home.parent().is_some());
        if let Some(image) = backend.image() {
            // The image's own programs come first, and nothing covers them. The host's are there for the agents.
            let covers = |folder: &PathBuf| image.programs.iter().any(|program| program.starts_with(folder));
            toolchains.folders.retain(|folder| !covers(folder));
            toolchains.fingerprint += &image.id;
            home.take_if(|home| covers(home));
            let path = format!("{}:{}", image.environment["PATH"], environment.remove("PATH").unwrap_or_default());
            environment.retain(|name, _| !toolchains::is_selector(name));
            environment.extend(image.environment.clone().into_iter().chain([("PATH".into(), path)]));
        }
        Self {
            backend,
            init: host.init.into(),
            environment,
            home: home.unwrap_or_else(|| "/home/user".into()),
            workspace: if toolchains.refer_to_repository { host.repository.into() } else { "/workspace".into() },
            toolchains,
            limits: host.limits,
        }
    }

    pub fn is_isolated(&self) -> bool {
        self.backend.is_isolated()
    }

    pub fn image(&self) -> Option<&Image> {
        self.backend.image()
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// Where a program finds something that a [`Mount`] puts at `inside`.
    pub fn locate(&self, host: &Path, inside: &str) -> PathBuf {
        if self.is_isolated() { inside.into() } else { host.into() }
    }

    /// Where a program finds Ostler's own binary.
    pub fn ostler(&self) -> PathBuf {
        self.locate(&self.init, init::PROGRAM)
    }

    /// Where a program finds its checkout.
    pub fn workspace(&self, checkout: &Path) -> PathBuf {
        if self.is_isolated() { self.workspace.clone() } else { checkout.into() }
    }

    /// Where a program finds its private home. It has the path of the user's own, so that toolchains stay in place.
    pub fn home(&self, scratch: &Scratch) -> PathBuf {
        if self.is_isolated() { self.home.clone() } else { scratch.home() }
    }

    /// Where a program finds [`Scratch::exchange`].
    pub fn exchange(&self, scratch: &Scratch) -> PathBuf {
        self.locate(&scratch.exchange(), "/ostler/exchange")
    }

    /// The packages that the user has already downloaded, for a job that has none of its own.
    pub fn user_downloads(&self, scratch: &Scratch) -> Vec<Mount> {
        let cached = self.toolchains.downloads.iter();
        cached.map(|(host, in_home)| Mount::new(host, self.home(scratch).join(in_home), Access::Read)).collect()
    }

    /// Changes when a program on PATH is installed, removed or replaced.
    pub fn fingerprint(&self) -> &str {
        &self.toolchains.fingerprint
    }

    /// Finds a program as a job would.
    pub fn which(&self, program: &str) -> Option<PathBuf> {
        let mut on_host = which::which_in_all(program, self.environment.get("PATH"), "/").into_iter().flatten();
        match self.backend.image() {
            Some(image) => image
                .programs
                .iter()
                .find(|found| found.ends_with(program))
                .cloned()
                .or_else(|| on_host.find(|found| self.toolchains.holds(found))),
            None => on_host.next(),
        }
    }

    /// Must be called from a thread that outlives the process: the kernel ends a sandbox with the thread that started it.
    pub async fn spawn(&self, job: Job<'_>) -> Result<Process> {
        let mut environment = self.environment.clone();
        let path = job.path_first.iter().map(|folder| folder.display().to_string());
        let path: Vec<String> = path.chain(environment.remove("PATH")).collect();
        let text = |path: PathBuf| path.display().to_string();
        environment.extend([
            ("PATH".into(), path.join(":")),
            ("HOME".into(), text(self.home(job.scratch))),
            ("TMPDIR".into(), text(self.locate(&job.scratch.temp(), "/tmp"))),
            ("PWD".into(), text(self.workspace(job.checkout))),
            ("TERM".into(), "dumb".into()),
        ]);
        environment.extend(job.environment.clone());
        self.backend.start(self, job, environment).await
    }
}
