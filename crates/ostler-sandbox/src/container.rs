//! The container back end, on Podman or Docker. The image stands in for the host's system, and all else is as with
//! bubblewrap.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::fs::{FileType, Mode};
use tokio::process::Command;

use crate::backend::{Backend, Image, Starting, mount_points, view};
use crate::process::Switch;
use crate::{Access, Environment, Error, Job, Mount, Process, Result, Sandbox, init, write_within};

const ISOLATION: [&str; 16] = [
    "--rm",
    "--interactive",
    "--pull=never",
    "--network=none",
    "--ipc=private",
    "--cap-drop=ALL",
    "--read-only",
    "--tmpfs=/var/tmp:exec",
    "--shm-size=2g",
    "--security-opt=no-new-privileges",
    "--security-opt=label=disable",
    "--hostname=sandbox",
    "--no-healthcheck",
    "--init=false",
    "--sig-proxy=false",
    // Output is redacted before it is kept anywhere.
    "--log-driver=none",
];
const ROOT: &str = "0:0";
const BINARY: &str = "/ostler/program";
/// Ostler's binary brings its own loader and libraries, so that it runs in any image.
const LIBRARIES: &str = "/ostler/lib";
const PATH_DEFAULT: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An image that this machine has.
#[derive(Debug, Clone)]
pub struct Container {
    engine: PathBuf,
    name: String,
    image: Image,
    /// Who, inside, is the host's user.
    user: String,
    /// The loader comes last.
    libraries: Vec<PathBuf>,
}

fn unavailable(cause: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::Unavailable { cause: cause.into(), fix: fix.into() }
}

/// Its output, or its complaint.
async fn ask(command: &mut Command) -> Result<std::result::Result<String, String>> {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    Ok(if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) })
}

impl Container {
    pub fn engine(caller: &Environment) -> Option<PathBuf> {
        let path = crate::allowed_environment(caller, &[]).remove("PATH");
        ["podman", "docker"].into_iter().find_map(|name| which::which_in(name, path.as_ref(), "/").ok())
    }

    /// Finds what `name` stands for now. Nothing is ever pulled.
    pub async fn find(name: &str, caller: &Environment) -> Result<Self> {
        let engine = Self::engine(caller).ok_or_else(|| {
            unavailable(
                format!("the image `{name}` needs Podman or Docker, and neither is on PATH"),
                "install one, for example with `sudo apt-get install podman`",
            )
        })?;
        let mut found =
            Self { engine, name: name.into(), image: Image::default(), user: String::new(), libraries: Vec::new() };
        let format = "--format={{.ID}}{{range .Config.Env}}{{println}}{{.}}{{end}}";
        let listed =
            ask(found.command().args(["image", "inspect", format, "--", name])).await?.map_err(|complaint| {
                unavailable(
                    format!("the image `{name}` is not here: {}", complaint.lines().last().unwrap_or_default()),
                    format!("build it or pull it with {}", found.engine.display()),
                )
            })?;
        let variables = listed.lines().skip(1).filter_map(|line| line.split_once('='));
        found.image.id = listed.lines().next().unwrap_or_default().into();
        found.image.environment = [("PATH", PATH_DEFAULT)]
            .into_iter()
            .chain(variables)
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Ok(found)
    }

    /// Starts one container, and sees what the image holds. `init` is Ostler's own binary.
    pub async fn probe(mut self, init: &Path) -> Result<Self> {
        let is_rootless = self.engine.ends_with("podman")
            || ask(self.command().args(["info", "--format={{.SecurityOptions}}"]))
                .await?
                .is_ok_and(|options| options.contains("rootless"));
        self.user = match is_rootless {
            true => ROOT.into(),
            false => format!("{}:{}", rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw()),
        };

        let loaded = ask(Command::new(init).env("LD_TRACE_LOADED_OBJECTS", "1")).await?.unwrap_or_default();
        let (named, loader): (Vec<_>, Vec<_>) = loaded.lines().partition(|line| line.contains(" => "));
        let file = |line: &str| Some(line[line.find('/')?..line.rfind(" (")?].into());
        self.libraries = named.into_iter().chain(loader).filter_map(file).collect();

        let list = r#"IFS=:; for folder in $1; do printf '%s\n' "$folder"/*; done"#;
        let listed = ask(self.run().args([
            "--entrypoint=/bin/sh",
            &self.image.id,
            "-c",
            list,
            "sh",
            &self.image.environment["PATH"],
        ]))
        .await?;
        let listed = listed.map_err(|complaint| {
            unavailable(
                format!("the image `{}` does not start: {complaint}", self.name),
                "use an image that has /bin/sh, and that this user can run",
            )
        })?;
        self.image.programs = listed.lines().filter(|line| !line.ends_with("/*")).map(Into::into).collect();
        if !self.image.programs.iter().any(|program| program.ends_with("git")) {
            return Err(unavailable(format!("the image `{}` has no git", self.name), "add git to it"));
        }
        Ok(self)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.engine);
        command.current_dir("/").process_group(0).arg("--log-level=error");
        command
    }

    fn run(&self) -> Command {
        let mut command = self.command();
        command.arg("run").args(ISOLATION).args(["--user", &self.user]);
        command
    }

    /// The mounts that Ostler's binary needs, and the words that start it.
    fn own_program(&self, sandbox: &Sandbox) -> (Vec<Mount>, Vec<String>) {
        let inside = |library: &PathBuf| Path::new(LIBRARIES).join(library.file_name().unwrap_or_default());
        let libraries = self.libraries.iter().map(|library| Mount::new(library, inside(library), Access::Read));
        let loader = self
            .libraries
            .last()
            .map(|loader| [inside(loader).display().to_string(), "--library-path".into(), LIBRARIES.into()]);
        (
            libraries.chain([Mount::new(&sandbox.init, BINARY, Access::Read)]).collect(),
            loader.into_iter().flatten().chain([BINARY.into()]).collect(),
        )
    }
}

impl Backend for Container {
    fn start<'a>(&'a self, sandbox: &'a Sandbox, job: Job<'a>, environment: Environment) -> Starting<'a> {
        Box::pin(async move {
            let (folder, (mut system, words)) = (job.scratch.fresh_folder("container-")?, self.own_program(sandbox));
            // On the engine's command line, every user of the machine could read them.
            let variables = String::from_iter(environment.iter().map(|(name, value)| format!("{name}={value}\0")));
            let launcher = format!("#!/bin/sh\nexec {} \"$@\"\n", words.join(" "));
            for (name, text, mode, inside) in
                [("variables", variables, 0o400, init::VARIABLES), ("launcher", launcher, 0o500, init::PROGRAM)]
            {
                write_within(&folder, name.as_ref(), &mut text.as_bytes(), mode)?;
                system.push(Mount::new(folder.join(name), inside, Access::Read));
            }
            if self.user != ROOT {
                let account =
                    format!("root:x:0:0::/root:/bin/sh\nuser:x:{}::{}:/bin/sh\n", self.user, environment["HOME"]);
                write_within(&folder, "passwd".as_ref(), &mut account.as_bytes(), 0o444)?;
                system.push(Mount::new(folder.join("passwd"), "/etc/passwd", Access::Read));
            }
            let lifeline = open_lifeline(&folder.join("lifeline"))?;
            system.push(Mount::new(folder.join("lifeline"), init::LIFELINE, Access::Read));

            let (mut command, mut mounts) = (self.run(), view(sandbox, &job, system)?);
            // Of two at one place the last wins, as with bubblewrap.
            let last = std::collections::HashMap::<_, _>::from_iter(
                mounts.iter().map(|mount| (mount.inside.clone(), mount.clone())),
            );
            let mut seen = std::collections::HashSet::new();
            mounts.retain(|mount| last[&mount.inside] == *mount && seen.insert(mount.inside.clone()));
            for mount in mounts.iter_mut().filter(|mount| mount.access == Access::Throwaway) {
                mount.host = job.scratch.copy_of(&mount.host).await?;
            }
            // An engine that runs as root would make folders that the user cannot empty.
            for (root, relative, mount) in mount_points(&mounts) {
                fs::create_dir_all(root.join(if mount.host.is_dir() {
                    relative
                } else {
                    relative.parent().unwrap_or(relative)
                }))?;
            }
            // With the older cgroups a user cannot set this, and asking draws a warning.
            let can_limit = self.user != ROOT || Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
            command.args(can_limit.then(|| format!("--pids-limit={}", sandbox.limits.tasks())));
            command.args(mounts.iter().map(bind)).arg("--workdir").arg(&sandbox.workspace);
            command
                .args(["--env", &format!("HOME={}", environment["HOME"]), "--entrypoint", &words[0], &self.image.id])
                .args(&words[1..]);
            command.args(init::Options { is_contained: true, ..init::Options::of(&job, sandbox) }.before(&job.argv));
            Process::spawn(&mut command, Switch::Lifeline(Some(lifeline)))
        })
    }

    fn describe(&self) -> String {
        format!(
            "{}, on the image {} ({:.12})",
            self.engine.display(),
            self.name,
            self.image.id.trim_start_matches("sha256:")
        )
    }

    fn image(&self) -> Option<&Image> {
        Some(&self.image)
    }
}

/// A container is no child of Ostler's. So its init process reads this pipe, and ends when the one writer has gone.
fn open_lifeline(path: &Path) -> std::io::Result<File> {
    rustix::fs::mknodat(rustix::fs::CWD, path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    let writer = File::options().read(true).write(true).open(path)?;
    // Nothing inside can then become a second writer.
    writer.set_permissions(fs::Permissions::from_mode(0o400)).map(|()| writer)
}

/// The option is one line of CSV.
fn bind(mount: &Mount) -> OsString {
    let quoted =
        |path: &Path| Vec::from_iter(path.as_os_str().as_bytes().split(|byte| *byte == b'"')).join(&b"\"\""[..]);
    let access = if mount.access == Access::Read { &b",readonly"[..] } else { b"" };
    let option =
        [b"--mount=type=bind,\"source=", &*quoted(&mount.host), b"\",\"target=", &quoted(&mount.inside), b"\"", access]
            .concat();
    std::ffi::OsStr::from_bytes(&option).into()
}
