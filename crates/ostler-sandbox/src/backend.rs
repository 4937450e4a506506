//! The ways to isolate a job. What is particular to one system's way of doing that stays behind [`Backend`].

use std::path::{Path, PathBuf};
use std::pin::Pin;

use tokio::process::Command;

use crate::{Access, Environment, Job, Mount, Process, Result, Sandbox, copy_tree, init, process, system};

pub type Starting<'a> = Pin<Box<dyn Future<Output = Result<Process>> + Send + 'a>>;

pub trait Backend: std::fmt::Debug + Send + Sync {
    /// Starts the job under Ostler's init process, with exactly these variables.
    fn start<'a>(&'a self, sandbox: &'a Sandbox, job: Job<'a>, environment: Environment) -> Starting<'a>;

    /// For `doctor`.
    fn describe(&self) -> String;

    fn is_isolated(&self) -> bool {
        true
    }

    /// What stands in for the host's own system, if anything does.
    fn image(&self) -> Option<&Image> {
        None
    }
}

#[derive(Debug, Clone, Default)]
pub struct Image {
    pub id: String,
    pub environment: Environment,
    /// Those on its PATH, in that order.
    pub programs: Vec<PathBuf>,
}

/// For a user who chose to go without a sandbox.
#[derive(Debug)]
pub struct Unconfined;

impl Backend for Unconfined {
    /// Links and copies stand in for mounts, so that the private home still works.
    fn start<'a>(&'a self, sandbox: &'a Sandbox, job: Job<'a>, environment: Environment) -> Starting<'a> {
        Box::pin(async move {
            let in_home = sandbox.toolchains.folders.iter().filter_map(|folder| {
                Some(Mount::new(
                    folder,
                    job.scratch.home().join(folder.strip_prefix(&sandbox.home).ok()?),
                    Access::Read,
                ))
            });
            for mount in Vec::from_iter(job.mounts.iter().cloned().chain(in_home)) {
                if mount.inside.starts_with(job.checkout) && mount.host.is_dir() {
                    copy_tree(&mount.host, &mount.inside).await?;
                } else if mount.inside.starts_with(job.scratch.home()) && !mount.inside.exists() {
                    std::fs::create_dir_all(mount.inside.parent().unwrap_or(&mount.inside))?;
                    std::os::unix::fs::symlink(&mount.host, &mount.inside)?;
                }
            }
            let mut command = Command::new(&sandbox.init);
            command.current_dir(job.checkout).process_group(0).args(init::Options::of(&job, sandbox).before(&job.argv));
            Process::spawn(command.env_clear().envs(environment), process::Switch::Itself)
        })
    }

    fn describe(&self) -> String {
        "none".into()
    }

    fn is_isolated(&self) -> bool {
        false
    }
}

/// All of the host that an isolated job sees beside its `system`, with each mount after the one that it lies in.
pub(crate) fn view(sandbox: &Sandbox, job: &Job<'_>, system: Vec<Mount>) -> Result<Vec<Mount>> {
    let is_in_view = |path: &&PathBuf| sandbox.backend.image().is_none() || sandbox.toolchains.holds(path);
    let (hidden_folders, hidden_files): (Vec<_>, Vec<_>) =
        sandbox.toolchains.masks.iter().filter(is_in_view).partition(|path| path.is_dir());
    let (hosts, empty) = (job.scratch.own("hosts"), job.scratch.own("empty"));
    std::fs::write(&hosts, system::HOSTS)?;
    std::fs::write(&empty, "")?;

    let mut mounts = Vec::new();
    for (number, folder) in hidden_folders.into_iter().enumerate() {
        let cover = job.scratch.own(&format!("cover-{number}"));
        std::fs::create_dir_all(&cover)?;
        mounts.push(Mount::new(cover, folder, Access::Write));
    }
    mounts.extend([
        Mount::new(job.scratch.temp(), "/tmp", Access::Write),
        Mount::new(job.scratch.home(), &sandbox.home, Access::Write),
        Mount::new(job.checkout, &sandbox.workspace, Access::Write),
        Mount::new(job.scratch.exchange(), sandbox.exchange(job.scratch), Access::Write),
        Mount::new(hosts, "/etc/hosts", Access::Read),
    ]);
    mounts.extend(job.gateway.map(|socket| Mount::new(socket, init::GATEWAY_SOCKET, Access::Read)));
    mounts.extend(job.mounts.iter().cloned().chain(system));
    let is_replaced = |folder: &&PathBuf| {
        folder.starts_with(&sandbox.workspace)
            && (job.installs_toolchains || job.mounts.iter().any(|own| folder.starts_with(&own.inside)))
    };
    mounts.extend(
        sandbox
            .toolchains
            .folders
            .iter()
            .filter(|folder| !is_replaced(folder))
            .map(|path| Mount::new(path, path, Access::Read)),
    );
    mounts.extend(hidden_files.into_iter().map(|file| Mount::new(&empty, file, Access::Read)));
    mounts.sort_by_key(|mount| mount.inside.components().count());
    mount_points(&mounts).try_for_each(|(root, relative, _)| clear_links(root, relative))?;
    Ok(mounts)
}

/// The mounts that lie in a writable one: that one's folder on the host, the path from there, and the mount.
pub(crate) fn mount_points(mounts: &[Mount]) -> impl Iterator<Item = (&Path, &Path, &Mount)> {
    mounts.iter().enumerate().filter_map(|(number, mount)| {
        let parent = mounts[..number]
            .iter()
            .rev()
            .find(|parent| mount.inside.starts_with(&parent.inside))
            .filter(|parent| parent.access != Access::Read)?;
        Some((&*parent.host, mount.inside.strip_prefix(&parent.inside).ok()?, mount))
    })
}

/// Mount points are created while the host can still be reached, so that must not meet a link that a sandbox made.
fn clear_links(root: &Path, relative: &Path) -> std::io::Result<()> {
    let mut path = root.to_owned();
    for name in relative {
        path.push(name);
        if path.is_symlink() {
            return std::fs::remove_file(path);
        }
    }
    Ok(())
}
