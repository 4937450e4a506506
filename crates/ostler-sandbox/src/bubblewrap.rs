//! The bubblewrap back end.

use std::fs;
use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::{Access, Environment, Error, Job, Mount, Result, Sandbox, Scratch, copy_tree, init, system};

pub(crate) const INIT: &str = "/ostler/init";

/// `--die-with-parent` reaches a detached grandchild only together with the pid namespace.
const ISOLATION: [&str; 8] =
    ["--unshare-all", "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL", "--hostname", "sandbox"];

/// What this machine's bubblewrap was seen to do.
#[derive(Debug, Clone)]
pub struct Support {
    program: PathBuf,
    pub overlays: bool,
}

impl Support {
    /// Starts an empty sandbox. `scratch_parent` is where sandboxes will keep their writable folders.
    pub async fn probe(caller: &Environment, scratch_parent: &Path) -> Result<Self> {
        let program = Self::find(caller)?;
        let scratch = Scratch::new(scratch_parent)?;
        let attempt = async |extra: &[&Path]| {
            let mut command = Command::new(&program);
            command.env_clear().args(ISOLATION).args(["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]);
            command.args(extra).args(["/bin/sh", "-c", ":"]).stdin(std::process::Stdio::null()).output().await
        };
        let (lower, upper, work) = (scratch.home(), scratch.temp(), scratch.exchange());
        let overlay = ["--overlay-src".as_ref(), &*lower, "--overlay".as_ref(), &upper, &work, &lower];
        if attempt(&overlay).await?.status.success() {
            return Ok(Self { program, overlays: true });
        }
        let plain = attempt(&[]).await?;
        if plain.status.success() {
            return Ok(Self { program, overlays: false });
        }
        let cause = String::from_utf8_lossy(&plain.stderr).trim().to_owned();
        Err(Error::Unavailable { cause, fix: fix_for_blocked_namespaces().into() })
    }

    pub fn find(caller: &Environment) -> Result<PathBuf> {
        let path = crate::allowed_environment(caller, &[]).remove("PATH");
        which::which_in("bwrap", path, "/").map_err(|_| Error::Unavailable {
            cause: "bubblewrap (bwrap) is not on PATH".into(),
            fix: "install it, for example with `sudo apt-get install bubblewrap`".into(),
        })
    }

    pub fn program(&self) -> &Path {
        &self.program
    }
}

fn fix_for_blocked_namespaces() -> &'static str {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|found| found.trim() == value)
    };
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor blocks user namespaces here. Put `profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }` in \
         /etc/apparmor.d/bwrap, and run `sudo apparmor_parser -r /etc/apparmor.d/bwrap`"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "allow user namespaces with `sudo sysctl kernel.unprivileged_userns_clone=1`"
    } else if is("user/max_user_namespaces", "0") {
        "allow user namespaces with `sudo sysctl user.max_user_namespaces=15000`"
    } else {
        "allow user namespaces on this host; a container must be started with seccomp and AppArmor unconfined"
    }
}

pub(crate) async fn command(sandbox: &Sandbox, support: &Support, job: &Job<'_>) -> Result<Command> {
    let mut command = Command::new(&support.program);
    command.current_dir("/").args(ISOLATION).args(["--proc", "/proc", "--dev", "/dev", "--dir", "/var/tmp"]);
    for folder in system::FOLDERS {
        match fs::read_link(folder) {
            Ok(target) => command.arg("--symlink").arg(target).arg(folder),
            Err(_) => command.args(["--ro-bind-try", folder, folder]),
        };
    }
    let (hidden_folders, hidden_files): (Vec<_>, Vec<_>) =
        sandbox.toolchains.masks.iter().partition(|path| path.is_dir());
    let (hosts, empty) = (job.scratch.own("hosts"), job.scratch.own("empty"));
    fs::write(&hosts, system::HOSTS)?;
    fs::write(&empty, "")?;

    let mut mounts = Vec::new();
    for (number, folder) in hidden_folders.into_iter().enumerate() {
        let cover = job.scratch.own(&format!("cover-{number}"));
        fs::create_dir_all(&cover)?;
        mounts.push(Mount::new(cover, folder, Access::Write));
    }
    mounts.extend([
        Mount::new(job.scratch.temp(), "/tmp", Access::Write),
        Mount::new(job.scratch.home(), &sandbox.home, Access::Write),
        Mount::new(job.checkout, &sandbox.workspace, Access::Write),
        Mount::new(job.scratch.exchange(), sandbox.exchange(job.scratch), Access::Write),
        Mount::new(&sandbox.init, INIT, Access::Read),
        Mount::new(hosts, "/etc/hosts", Access::Read),
    ]);
    mounts.extend(job.gateway.map(|socket| Mount::new(socket, init::GATEWAY_SOCKET, Access::Read)));
    mounts.extend(job.mounts.iter().cloned());
    let is_replaced = |folder: &PathBuf| {
        folder.starts_with(&sandbox.workspace)
            && (job.installs_toolchains || job.mounts.iter().any(|own| folder.starts_with(&own.inside)))
    };
    let toolchains = sandbox.toolchains.folders.iter().filter(|folder| !is_replaced(folder)).cloned();
    let shared = system::etc_entries().into_iter().chain(toolchains);
    mounts.extend(shared.map(|path| Mount::new(&path, &path, Access::Read)));
    mounts.extend(hidden_files.into_iter().map(|file| Mount::new(&empty, file, Access::Read)));
    mounts.sort_by_key(|mount| mount.inside.components().count());

    for (number, mount) in mounts.iter().enumerate() {
        let parent = mounts[..number].iter().rev().find(|parent| mount.inside.starts_with(&parent.inside));
        if let Some(parent) = parent.filter(|parent| parent.access != Access::Read) {
            clear_mount_point(parent, mount)?;
        }
    }
    for (number, mount) in mounts.iter().enumerate() {
        let private = |role: &str| job.scratch.fresh_folder(&format!("{role}-{number}-"));
        match mount.access {
            Access::Read => command.arg("--ro-bind").arg(&mount.host),
            Access::Write => command.arg("--bind").arg(&mount.host),
            Access::Throwaway if support.overlays => command
                .arg("--overlay-src")
                .arg(&mount.host)
                .arg("--overlay")
                .arg(private("upper")?)
                .arg(private("work")?),
            Access::Throwaway => {
                let copy = private("copy")?;
                copy_tree(&mount.host, &copy).await?;
                command.arg("--bind").arg(copy)
            }
        }
        .arg(&mount.inside);
    }
    command.arg("--chdir").arg(&sandbox.workspace).args(["--", INIT]);
    Ok(command)
}

/// Bubblewrap creates mount points while it can still reach the host, so it must not meet a link that a sandbox made.
fn clear_mount_point(parent: &Mount, mount: &Mount) -> std::io::Result<()> {
    let mut path = parent.host.clone();
    for name in mount.inside.components().skip(parent.inside.components().count()) {
        path.push(name);
        if path.is_symlink() {
            return fs::remove_file(path);
        }
    }
    Ok(())
}
