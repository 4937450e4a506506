//! The setup step: the one sandbox that can reach package registries. What it leaves is laid under later sandboxes.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ostler_core::money::{MicroUsd, Spend};
use ostler_gateway::{Budget, Call, Ledger, Limits, Notice, Policy};
use ostler_sandbox::{copy_tree, remove_tree};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::dependencies::is_dependency_file;
use crate::project::Files;
use crate::workspace::Placement;
use crate::{Error, Project, Result, Verifier, Workspace, detect, extension, file_name, frozen};

const REGISTRIES: &str = include_str!("registries.txt");
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How long a detected step that failed is not tried again.
const FAILURE_REMEMBERED: Duration = Duration::from_secs(10 * 60);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum Installed {
    #[default]
    Nothing,
    /// A detected step failed for this reason, so the user's own packages are all there is.
    Failed(String),
    /// With no sandbox, paths differ between checkouts, so the step runs in each.
    EachTime(String),
    Layers(Layers),
}

/// What a setup step left, under `root/tree` and `root/home`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layers {
    pub root: PathBuf,
    pub in_tree: Vec<PathBuf>,
    pub in_home: Vec<PathBuf>,
    /// They hold something built from the source, and so suit one tree only.
    built_from: Option<String>,
}

impl Verifier {
    /// The base's dependencies.
    pub(crate) async fn install(&self, project: &Project) -> Result<Installed> {
        let Some(command) = &project.setup else { return Ok(Installed::Nothing) };
        let key = self.setup_key(command, &project.files);
        let failure = self.mirror.root().join("setup").join(format!("{key}.failed"));
        if project.setup_detected && crate::suite::is_younger(&failure, FAILURE_REMEMBERED) {
            return Ok(Installed::Failed(fs::read_to_string(failure)?));
        }
        match self.install_as(project, command, &project.commit, &key, true).await {
            Err(error @ Error::Setup { .. }) if project.setup_detected => {
                fs::write(failure, error.to_string())?;
                Ok(Installed::Failed(error.to_string()))
            }
            Ok(Installed::Layers(layers))
                if layers.built_from.as_ref().is_some_and(|built| *built != project.commit) =>
            {
                self.install_as(project, command, &project.commit, &format!("{key}-{}", project.commit), true).await
            }
            installed => installed,
        }
    }

    /// The dependencies of a commit that an agent wrote. They are the base's, unless it changes them.
    pub(crate) async fn install_for(&self, project: &Project, commit: &str) -> Result<Installed> {
        let base = self.install(project).await?;
        if commit == project.commit || project.setup.is_none() && !project.setup_detected {
            return Ok(base);
        }
        let files = self.files(commit).await?;
        let command = project.setup.as_deref().unwrap_or_default();
        let is_built = matches!(&base, Installed::Layers(layers) if layers.built_from.is_some());
        if self.setup_key(command, &files) == self.setup_key(command, &project.files) && !is_built
            || matches!(base, Installed::Failed(_))
        {
            return Ok(base);
        }
        let redetected = if project.setup_detected { detect::detect(self, &files).await?.setup } else { None };
        let Some(command) = redetected.or(project.setup.clone()) else { return Ok(base) };
        // Keyed by the whole tree, so that nothing but this very change ever uses what its code installed.
        let key = format!("change-{}-{}", self.setup_key(&command, &files), self.mirror.tree_of(commit).await?);
        self.install_as(project, &command, commit, &key, false).await
    }

    fn setup_key(&self, command: &str, files: &Files) -> String {
        let scripts = frozen::programs_run_by(command, files);
        let inputs = files.iter().filter(|(path, _)| is_dependency_file(path) || scripts.contains(*path));
        let inputs: Vec<_> = inputs.map(|(path, entry)| (path, &entry.id)).collect();
        let workspace = self.sandbox.workspace(Path::new(""));
        ostler_git::digest(format!(
            "{:?}",
            (command, inputs, self.sandbox.fingerprint(), self.sandbox.environment(), workspace)
        ))
    }

    async fn install_as(
        &self,
        project: &Project,
        command: &str,
        commit: &str,
        key: &str,
        trusted: bool,
    ) -> Result<Installed> {
        if !self.sandbox.is_isolated() {
            return Ok(Installed::EachTime(command.into()));
        }
        let (parent, root) = (self.mirror.root().join("setup"), self.mirror.root().join("setup").join(key));
        let _turn = self.shared.turn_at(root.clone()).await;
        if let Some(layers) = Layers::load(&root) {
            return Ok(Installed::Layers(layers));
        }
        fs::create_dir_all(&parent)?;
        let workspace = self.bare_workspace(project, &Placement::at(commit, project)).await?;
        // Downloads are shared by copy, and only from a step that ran the user's own code.
        let latest = parent.join("latest");
        if let Some(earlier) = fs::read_to_string(&latest).ok().and_then(|key| Layers::load(&parent.join(key))) {
            for cache in
                DOWNLOAD_CACHES.iter().filter(|cache| is_real_folder(&earlier.root.join("home"), Path::new(cache)))
            {
                copy_tree(&earlier.root.join("home").join(cache), &workspace.scratch.home().join(cache)).await?;
            }
        }
        self.run_setup(&workspace, command).await?;
        let layers = Layers::take(&workspace, &root, commit).await?;
        if trusted {
            fs::write(latest, key)?;
        }
        Ok(Installed::Layers(layers))
    }

    pub(crate) async fn run_setup(&self, workspace: &Workspace, command: &str) -> Result<()> {
        let refused = Arc::new(RefusedHosts::default());
        let policy = Policy {
            upstreams: Vec::new(),
            prices: Arc::default(),
            budget: Arc::new(Budget::new(Limits { usd: MicroUsd(0), tokens: Some(0) }, Spend::default())),
            hosts: REGISTRIES.lines().map(Into::into).chain(self.registries.iter().cloned()).collect(),
            provider_tools: false,
            ledger: refused.clone(),
        };
        let mut job = workspace.job(ostler_sandbox::shell(command));
        let _entrance = self.connect(workspace, &mut job, policy).await?;
        job.installs_toolchains = true;
        job.environment.extend(
            [("CI", "true"), ("VIRTUAL_ENV", ""), ("npm_config_audit", "false")]
                .map(|(name, value)| (name.into(), value.into())),
        );
        let finished = self.run_to_end(job, TIMEOUT, |_| {}).await?;
        if finished.passed() {
            return Ok(());
        }
        let hosts = refused.0.lock().unwrap_or_else(PoisonError::into_inner);
        let hint = (!hosts.is_empty()).then(|| {
            format!("\nIt was refused some hosts. To allow them, put this in config.toml: registries = {hosts:?}")
        });
        Err(Error::Setup {
            command: command.into(),
            ending: finished.ending(),
            output: finished.output + &hint.unwrap_or_default(),
        })
    }
}

/// Folders in the home that hold downloads alone.
const DOWNLOAD_CACHES: [&str; 8] = [
    ".cargo/registry/index",
    ".cargo/registry/cache",
    ".npm/_cacache",
    ".cache/pip",
    ".cache/uv",
    ".cache/yarn",
    "go/pkg/mod/cache",
    ".m2/repository",
];

pub(crate) fn is_real_folder(root: &Path, relative: &Path) -> bool {
    relative.ancestors().all(|folder| root.join(folder).symlink_metadata().is_ok_and(|found| found.is_dir()))
}

impl Layers {
    fn load(root: &Path) -> Option<Self> {
        Some(Self { root: root.into(), ..serde_json::from_slice(&fs::read(root.join("layers.json")).ok()?).ok()? })
    }

    /// Moves what the step left out of its workspace. The index is written last, so a cut-short move is never used.
    async fn take(workspace: &Workspace, root: &Path, commit: &str) -> Result<Self> {
        remove_tree(root)?;
        let (tree, home) = (root.join("tree"), root.join("home"));
        fs::create_dir_all(&tree)?;
        fs::rename(workspace.scratch.home(), &home)?;
        let mut in_tree = workspace.checkout.untracked().await?;
        in_tree
            .retain(|path| file_name(path) != "__pycache__" && holds_anything(&workspace.checkout.path().join(path)));
        for path in &in_tree {
            fs::create_dir_all(tree.join(path).parent().unwrap_or(&tree))?;
            fs::rename(workspace.checkout.path().join(path), tree.join(path))?;
        }
        let entries = fs::read_dir(&home)?.flatten().filter(|entry| holds_anything(&entry.path()));
        let in_home = entries.map(|entry| entry.file_name().into()).collect();
        let is_built = in_tree.iter().any(|path| is_build_output(&tree.join(path)));
        let layers = Self { root: root.into(), in_tree, in_home, built_from: is_built.then(|| commit.into()) };
        fs::write(root.join("layers.json"), serde_json::to_vec(&layers).map_err(std::io::Error::other)?)?;
        Ok(layers)
    }
}

/// False for the bare mount points that a sandbox leaves behind.
fn holds_anything(path: &Path) -> bool {
    WalkDir::new(path).follow_root_links(false).into_iter().flatten().any(|entry| !entry.file_type().is_dir())
}

fn is_build_output(path: &Path) -> bool {
    let is_copy_of_project = |entry: walkdir::DirEntry| {
        entry.file_name() == "direct_url.json"
            && ostler_sandbox::read_untrusted(entry.path(), 4096)
                .is_ok_and(|origin| origin.contains("dir_info") && !origin.contains("\"editable\": true"))
    };
    matches!(file_name(path), "build" | "dist" | "lib" | "out" | "target" | "bin")
        || matches!(extension(path), "so" | "o" | "a" | "node" | "js")
        || path.join("pyvenv.cfg").exists()
            && WalkDir::new(path).max_depth(5).into_iter().flatten().any(is_copy_of_project)
}

#[derive(Default)]
struct RefusedHosts(Mutex<Vec<String>>);

impl Ledger for RefusedHosts {
    fn reserve(&self, _: Spend) -> bool {
        false
    }

    fn settle(&self, _: Call) {}

    fn notice(&self, notice: Notice) {
        let mut hosts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Notice::HostRefused(host) = notice
            && hosts.len() < 10
            && !hosts.contains(&host)
        {
            hosts.push(host);
        }
    }
}
