//! A checkout with all that it needs to run offline: dependencies, submodules, large files and included files.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ostler_core::text;
use ostler_gateway::{Entrance, Policy};
use ostler_git::{Checkout, Layout};
use ostler_sandbox::{
    Access, Exit, GATEWAY_PORT, Job, Mount, Scratch, open_untrusted, short_socket_path, write_within,
};

use crate::layers::{Layers, is_real_folder};
use crate::setup::Installed;
use crate::{Error, Project, Result, Verifier, file_name, pattern};

const SHARED_OBJECTS: &str = "/ostler/objects";

/// What test runs leave behind in projects that forgot to ignore it.
const LITTER: &str = "__pycache__/\n*.pyc\n.pytest_cache/\n.mypy_cache/\n.ruff_cache/\nnode_modules/\n";

/// Each takes a mount, and the kernel's cost for a mount grows with their number.
const LARGE_FILES_MAX: usize = 1000;

/// How much of a program's last output is kept to explain a failure.
const OUTPUT_BYTES_KEPT: usize = 6000;

/// Which commit a workspace holds, and under which names.
pub struct Placement<'a> {
    pub head: &'a str,
    /// A draft on top of `head`, whose files appear as uncommitted.
    pub draft: Option<&'a str>,
    /// Stashes, side branches and an unfinished merge to put back.
    pub aside: &'a [(String, String)],
    pub branch: &'a str,
    /// A commit of the user's that `head` builds on, and its branch.
    pub base: (&'a str, &'a str),
}

impl<'a> Placement<'a> {
    pub(crate) fn at(head: &'a str, project: &'a Project) -> Self {
        Self { head, draft: None, aside: &[], branch: "candidate", base: (&project.commit, "base") }
    }
}

pub struct Workspace {
    pub checkout: Checkout,
    pub scratch: Scratch,
    socket: PathBuf,
    pub(crate) mounts: Vec<Mount>,
    path_first: Vec<PathBuf>,
}

impl Workspace {
    /// Where to listen for all that `job` sends out. The path holds while the file stays open.
    pub fn way_out<'a>(&'a self, job: &mut Job<'a>) -> std::io::Result<(fs::File, PathBuf)> {
        // An earlier session in this workspace leaves its socket behind.
        let _ = fs::remove_file(&self.socket);
        job.gateway = Some(&self.socket);
        short_socket_path(&self.socket)
    }

    pub fn job(&self, argv: Vec<String>) -> Job<'_> {
        let job = Job::new(self.checkout.path(), &self.scratch, argv);
        Job { mounts: self.mounts.clone(), path_first: self.path_first.clone(), ..job }
    }
}

/// How a job ended, and its last words.
pub struct Finished {
    /// `None` if it ran out of time.
    pub exit: Option<Exit>,
    pub output: String,
    pub timeout: Duration,
}

impl Finished {
    pub fn passed(&self) -> bool {
        self.exit.is_some_and(Exit::success)
    }

    pub fn ending(&self) -> String {
        match self.exit {
            Some(Exit(status)) => format!("exit status {status}"),
            None => format!("timed out after {}", humantime::format_duration(self.timeout)),
        }
    }
}

impl Verifier {
    /// A workspace for an agent. If its change has broken the setup step, it gets the base's dependencies.
    pub async fn workspace(&self, project: &Project, placement: &Placement<'_>) -> Result<Workspace> {
        let installed = match self.install_for(project, placement.head).await {
            Err(Error::Setup { .. }) => self.install(project).await?,
            installed => installed?,
        };
        self.furnish(project, placement, &installed, Access::Read).await
    }

    /// `submodules` is how they may be used. An agent's edits to one could not be saved, so for it they are read-only.
    pub(crate) async fn furnish(
        &self,
        project: &Project,
        placement: &Placement<'_>,
        installed: &Installed,
        submodules: Access,
    ) -> Result<Workspace> {
        let mut workspace = Box::pin(self.bare_workspace(project, placement)).await?;
        workspace
            .mounts
            .iter_mut()
            .filter(|mount| mount.access == Access::Throwaway)
            .for_each(|mount| mount.access = submodules);
        let mut foreign = match installed {
            Installed::Layers(layers) => self.lay(&mut workspace, layers)?,
            Installed::EachTime(command) => {
                let before = workspace.checkout.untracked().await?;
                self.run_setup(&workspace, command).await?;
                workspace.checkout.untracked().await?.into_iter().filter(|path| !before.contains(path)).collect()
            }
            Installed::Nothing | Installed::Failed(_) => {
                workspace.mounts.extend(self.sandbox.user_downloads(&workspace.scratch));
                Vec::new()
            }
        };
        if foreign.iter().any(|path| path == Path::new(".venv")) {
            workspace.path_first.push(self.sandbox.workspace(workspace.checkout.path()).join(".venv/bin"));
        }
        for path in self.included_files(project).await? {
            if place(&self.repo.worktree, workspace.checkout.path(), &path)? {
                foreign.push(path);
            }
        }
        if !foreign.is_empty() {
            workspace.checkout.exclude(&foreign)?;
        }
        Ok(workspace)
    }

    /// What git inside any checkout needs.
    pub fn shared_objects(&self) -> Mount {
        Mount::new(self.mirror.shared_objects(), SHARED_OBJECTS, Access::Read)
    }

    /// The commit alone, with no dependencies and nothing of the user's.
    pub(crate) async fn bare_workspace(&self, project: &Project, placement: &Placement<'_>) -> Result<Workspace> {
        let objects = self.shared_objects();
        let build_folders = project.entry("Cargo.toml").map_or("", |_| "/target/\n");
        let layout = Layout {
            head: placement.head,
            files: placement.draft.unwrap_or(placement.head),
            base: placement.base,
            branch: placement.branch,
            aside: placement.aside,
            identity: &self.identity,
            excludes: &format!("{LITTER}{build_folders}{}\n", self.excludes),
            shared_objects: &self.sandbox.locate(&objects.host, SHARED_OBJECTS),
        };
        let (checkout, scratch) = (self.mirror.checkout(&layout).await?, Scratch::new(&self.shared.scratch)?);
        let inside = self.sandbox.workspace(checkout.path());
        let mut mounts = vec![objects];
        for (path, files) in self.submodules(project).await? {
            mounts.extend(
                checkout.path().join(&path).is_dir().then(|| Mount::new(files, inside.join(path), Access::Throwaway)),
            );
        }
        let large = self.large_files(project, checkout.path()).await?;
        if !large.is_empty() {
            checkout.hide_changes_to(&large.iter().map(|(path, _)| &**path).collect::<Vec<_>>()).await?;
            mounts
                .extend(large.into_iter().map(|(path, content)| Mount::new(content, inside.join(path), Access::Read)));
        }
        Ok(Workspace { checkout, socket: scratch.own("gateway.sock"), scratch, mounts, path_first: Vec::new() })
    }

    /// Gives the paths that it adds to the checkout. What the commit itself holds is never covered.
    fn lay(&self, workspace: &mut Workspace, layers: &Layers) -> Result<Vec<PathBuf>> {
        let (checkout, home) = (workspace.checkout.path().to_owned(), workspace.scratch.home());
        let places = [
            ("tree", &layers.in_tree, &checkout, self.sandbox.workspace(&checkout)),
            ("home", &layers.in_home, &home, self.sandbox.home(&workspace.scratch)),
        ];
        for (part, paths, outside, inside) in places {
            let source = layers.root.join(part);
            for path in paths.iter().filter(|path| outside.join(path).symlink_metadata().is_err()) {
                if is_real_folder(&source, path) {
                    workspace.mounts.push(Mount::new(source.join(path), inside.join(path), Access::Throwaway));
                } else {
                    place(&source, outside, path)?;
                }
            }
        }
        Ok(layers.in_tree.clone())
    }

    /// Each submodule's path, and a folder with its files. Fails if the user does not have one.
    pub async fn submodules(&self, project: &Project) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut found = Vec::new();
        for (path, entry) in project.submodules() {
            match self.mirror.submodule_files(&self.repo, &self.repo.worktree.join(path), &entry.id).await {
                Ok(files) => found.push((path.clone(), files)),
                // A server has no checkout to take one from.
                Err(_) if self.repo.is_hosted || self.is_left_out(path).await? => {}
                Err(_) => return Err(Error::Submodule(path.clone())),
            }
        }
        Ok(found)
    }

    async fn is_left_out(&self, submodule: &Path) -> Result<bool> {
        Ok(self.repo.setting(&format!("submodule.{}.update", submodule.display())).await?.as_deref() == Some("none"))
    }

    /// Git LFS pointers in `checkout` whose content the user has, each with that content's file.
    async fn large_files(&self, project: &Project, checkout: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
        let store = self.repo.git_dir.join("lfs/objects");
        if !store.is_dir() || !self.sandbox.is_isolated() {
            return Ok(Vec::new());
        }
        let content = |path: PathBuf| {
            let pointer = ostler_sandbox::read_untrusted(&checkout.join(&path), 1024).ok()?;
            let id = pattern!(r"^version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")
                .captures(&pointer)?
                .get(1)?
                .as_str();
            Some((path, store.join(&id[..2]).join(&id[2..4]).join(id))).filter(|(_, content)| content.is_file())
        };
        let pointers = self.mirror.files_matching(&project.commit, "^version https://git-lfs", &[]).await?;
        Ok(pointers.into_iter().filter_map(content).take(LARGE_FILES_MAX).collect())
    }

    /// The user's ignored files that the base's `.worktreeinclude` asks for.
    pub async fn included_files(&self, project: &Project) -> Result<BTreeSet<PathBuf>> {
        let Some(entry) =
            project.entry(".worktreeinclude").filter(|_| self.repo.worktree.exists() && !self.repo.is_hosted)
        else {
            return Ok(BTreeSet::new());
        };
        let rules = tempfile::NamedTempFile::new_in(self.mirror.root())?;
        fs::write(&rules, self.mirror.read(&[&entry.id]).await?.remove(0).unwrap_or_default())?;
        let matching = self.repo.ignored_files_matching(rules.path()).await?;
        Ok(matching
            .into_iter()
            .filter(|path| !path.iter().any(|part| part == "node_modules") && file_name(path) != ".git")
            .collect())
    }

    /// Gives `job` a way to the gateway, for as long as the result is kept.
    pub async fn connect<'a>(&self, workspace: &'a Workspace, job: &mut Job<'a>, policy: Policy) -> Result<Entrance> {
        let gateway = &self.shared.gateway;
        let entrance = if self.sandbox.is_isolated() {
            let (_folder, socket) = workspace.way_out(job)?;
            gateway.open_socket(policy, &socket, GATEWAY_PORT)?
        } else {
            gateway.open_loopback(policy).await?
        };
        job.environment.extend(entrance.environment());
        Ok(entrance)
    }

    /// Runs a job with no input, showing `read` each line of its output.
    pub async fn run_to_end(
        &self,
        mut job: Job<'_>,
        timeout: Duration,
        mut read: impl FnMut(&str),
    ) -> Result<Finished> {
        job.merge_output = true;
        let mut process = self.sandbox.spawn(job).await?;
        drop(process.stdin());
        let (mut output, mut sandbox_errors) = process.output();
        let (mut last_lines, mut size) = (VecDeque::new(), 0);
        let run = async {
            while let Some(line) = output.next().await {
                let line = text::plain(&line.text[..line.text.floor_char_boundary(64 << 10)]);
                read(&line);
                size += line.len() + 1;
                last_lines.push_back(line);
                while size > 4 * OUTPUT_BYTES_KEPT && last_lines.len() > 1 {
                    size -= last_lines.pop_front().map_or(0, |line| line.len() + 1);
                }
            }
            process.wait().await
        };
        let exit = tokio::time::timeout(timeout, run).await.ok().transpose()?;
        process.kill();
        process.wait().await?;
        last_lines.extend(sandbox_errors.next().await.map(|line| line.text));
        let output = self.redactor.redact(&Vec::from(last_lines).join("\n"));
        Ok(Finished { exit, output: text::tail(&output, OUTPUT_BYTES_KEPT), timeout })
    }
}

/// Copies a regular file to where there is none yet. False if it did not.
fn place(from: &Path, to: &Path, path: &Path) -> Result<bool> {
    let Some(mut file) = open_untrusted(&from.join(path)).ok().filter(|_| to.join(path).symlink_metadata().is_err())
    else {
        return Ok(false);
    };
    let mode = file.metadata()?.permissions().mode();
    write_within(to, path, &mut file, mode)?;
    Ok(true)
}
