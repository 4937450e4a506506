//! A scratch home, state and repository, and the real program run inside them with nothing inherited but toolchains.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::Model;

/// Far longer than any command takes, so that a deadlock fails its test.
const COMMAND_TIME_MAX: Duration = Duration::from_secs(240);

/// What `scripts/install-tools` installs.
pub fn tools() -> PathBuf {
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.tools");
    tools.canonicalize().expect("the test tools are missing; `make test` installs them")
}

/// Polls until `probe` gives something, and fails the test after a minute.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened: {what}");
        std::thread::sleep(Duration::from_millis(15));
    }
}

pub struct World {
    _folder: tempfile::TempDir,
    pub root: PathBuf,
    pub repo: PathBuf,
    pub program: PathBuf,
    pub environment: BTreeMap<String, String>,
    /// Set where `TEST_STORE=postgres` runs the suite on that store.
    pub postgres: Option<crate::Postgres>,
}

/// A finished command.
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl World {
    /// The repository holds `files` in one commit on `main`.
    pub fn new(program: &str, files: &[(&str, &str)]) -> Self {
        let folder = tempfile::Builder::new().prefix("ostler-test-").tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let text = |path: PathBuf| path.display().to_string();
        let variable = |name: &str| std::env::var(name).ok();
        let toolchains = ["cargo", "cargo-nextest", "node", "go"].into_iter().filter_map(|program| {
            std::env::split_paths(&variable("PATH")?).find(|folder| folder.join(program).exists())
        });
        let path = [tools().join("venv/bin"), tools().join("bin")].into_iter().chain(toolchains).map(text);
        let environment = BTreeMap::from([
            ("PATH".into(), path.chain(["/usr/local/bin:/usr/bin:/bin".into()]).collect::<Vec<_>>().join(":")),
            ("HOME".into(), text(root.join("home"))),
            ("OSTLER_HOME".into(), text(root.join("state"))),
            (
                "RUSTUP_HOME".into(),
                variable("RUSTUP_HOME").unwrap_or(text(std::env::home_dir().unwrap().join(".rustup"))),
            ),
            ("GIT_CONFIG_NOSYSTEM".into(), "1".into()),
            ("LANG".into(), "C.UTF-8".into()),
        ]);
        let postgres = (variable("TEST_STORE").as_deref() == Some("postgres")).then(crate::Postgres::start);
        let mut world =
            Self { postgres, _folder: folder, repo: root.join("my repo"), root, program: program.into(), environment };
        world.write(
            "../home/.gitconfig",
            "[user]\nname = Test\nemail = test@example.com\n[protocol \"file\"]\nallow = always\n",
        );
        fs::create_dir_all(&world.repo).unwrap();
        world.sh("git init -q -b main");
        world.commit(files);
        world.keep_store_in("state");
        if crate::containers::is_wanted() {
            crate::containers::furnish(&mut world);
        }
        world
    }

    /// Gives the suite's PostgreSQL, if it has one, to this state folder and no other.
    pub fn keep_store_in(&self, folder: &str) {
        let _ =
            fs::remove_file(self.root.join("state/store-url")).and_then(|()| fs::remove_dir(self.root.join("state")));
        self.postgres.iter().for_each(|postgres| self.write(&format!("../{folder}/store-url"), &postgres.url()));
    }

    /// For a test that opens SQLite's file itself.
    pub fn on_sqlite(mut self) -> Self {
        self.postgres = None;
        self.keep_store_in("state");
        self
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.environment.insert(name.into(), value.into());
    }

    pub fn put_on_path(&mut self, folder: &Path) {
        self.set("PATH", &format!("{}:{}", folder.display(), self.environment["PATH"]));
    }

    /// Gives the user a made-up key for one provider, whose base URL is `model`.
    pub fn connect(&mut self, provider: &str, model: &Model) {
        let url_variable =
            if provider == "GEMINI" { "GOOGLE_GEMINI_BASE_URL".into() } else { format!("{provider}_BASE_URL") };
        self.set(&format!("{provider}_API_KEY"), Self::KEY);
        self.set(&url_variable, &format!("{}{}", model.url, if provider == "OPENAI" { "/v1" } else { "" }));
    }

    pub const KEY: &str = "made-up-key-for-tests";

    pub fn configure(&self, config: &str) {
        self.write("../state/config.toml", config);
    }

    /// `path` is relative to the repository. A file that starts with `#!` is made executable.
    pub fn write(&self, path: &str, text: &str) {
        let file = path.strip_prefix("../").map_or_else(|| self.repo.join(path), |outside| self.root.join(outside));
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, text).unwrap();
        if text.starts_with("#!") {
            fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
        }
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.repo.join(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn commit(&self, files: &[(&str, &str)]) {
        files.iter().for_each(|(path, text)| self.write(path, text));
        if !files.is_empty() {
            self.sh("git add -A && git commit -qm 'Change the project'");
        }
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(&self.environment)
            .env("OSTLER", &self.program)
            .current_dir(&self.repo)
            .stdin(Stdio::null());
        command
    }

    /// Runs a script on the host, in the repository. `$OSTLER` is the program.
    pub fn try_sh(&self, script: &str) -> Ran {
        Ran::of(self.command("sh").args(["-c", script]))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).exits(0).stdout.trim_end().into()
    }

    pub fn ostler(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.command(&self.program).args(arguments))
    }

    /// A whole run with `script` as the agent of every stage.
    pub fn run(&self, script: &str, flags: &[&str]) -> Ran {
        self.ostler(&[&["run", "Fix the discount", "--json", "--agent-cmd", script], flags].concat())
    }

    pub fn quick(&self, script: &str, flags: &[&str]) -> Ran {
        self.run(script, &[&["--quick"], flags].concat())
    }

    /// Starts a quick run in the background, and gives its id.
    pub fn start(&self, script: &str, flags: &[&str]) -> String {
        self.quick(script, &[&["--detach"], flags].concat()).exits(0).id()
    }

    pub fn show(&self, id: &str) -> Value {
        self.ostler(&["show", id, "--json"]).exits(0).json()
    }

    pub fn logs(&self) -> String {
        self.ostler(&["logs", "--full"]).exits(0).stdout
    }

    /// Waits until the run's agent has printed `line`.
    #[track_caller]
    pub fn await_line(&self, id: &str, line: &str) {
        eventually(line, || (self.show(id)["step"] == line).then_some(()));
    }

    pub fn daemon_pid(&self) -> u64 {
        self.ostler(&["daemon", "status", "--json"]).exits(0).json()["pid"].as_u64().unwrap()
    }

    pub fn kill_daemon(&self) {
        let pid = self.daemon_pid();
        self.sh(&format!("kill -KILL {pid}"));
        eventually("the daemon is gone", || {
            fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty().then_some(())
        });
    }

    /// Whether any file of Ostler's state holds `text` as it is.
    pub fn state_holds(&self, text: &str) -> bool {
        Ran::of(self.command("grep").args(["-rqaF", "-D", "skip", text]).arg(self.root.join("state"))).code == 0
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let _ = self.command(&self.program).current_dir("/").args(["daemon", "stop"]).output();
        if crate::containers::is_wanted() {
            crate::containers::clear(self);
        }
        let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(&self.root).output();
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (pid, (sender, ended)) = (child.id(), std::sync::mpsc::channel());
        std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
        let output = ended.recv_timeout(COMMAND_TIME_MAX).unwrap_or_else(|_| {
            let _ = Command::new("kill").args(["-KILL", &pid.to_string()]).status();
            panic!("it never ended: {command:?}")
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self}");
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "expected {text:?}\n{self}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("standard output is not one JSON document\n{self}"))
    }

    /// Asserts the value at a JSON pointer.
    #[track_caller]
    pub fn has(self, pointer: &str, value: impl Into<Value>) -> Self {
        assert_eq!(self.json().pointer(pointer), Some(&value.into()), "at {pointer}\n{self}");
        self
    }

    pub fn id(&self) -> String {
        self.json()["id"].as_str().unwrap().into()
    }
}

impl std::fmt::Display for Ran {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let compact = serde_json::from_str::<Value>(&self.stdout).map_or(self.stdout.clone(), |json| json.to_string());
        write!(f, "exit status {}\n--- stdout\n{compact}\n--- stderr\n{}", self.code, self.stderr)
    }
}
