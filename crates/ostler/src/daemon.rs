//! The daemon's process: starting one, and being one.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ostler_engine::{Engine, Problem, Result};
use ostler_sandbox::short_socket_path;
use ostler_server::Serving;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::output::Output;
use crate::places::{CONFIG_VARIABLE, Places};

/// All that the daemon takes from the shell that happens to start it. Each run brings its own environment.
const INHERITED: [&str; 10] = [
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "DOCKER_HOST",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "PATH",
    "HOME",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "RUST_BACKTRACE",
];

/// Has a server finish its requests, and start again.
pub const RESTART: rustix::process::Signal = rustix::process::Signal::USR1;
const LOOK_AROUND_EVERY: Duration = Duration::from_secs(30);

/// What makes a daemon a team's server.
pub struct Hosting {
    pub serving: Serving,
    pub dispatch: Option<std::sync::Arc<dyn ostler_engine::workers::Dispatch>>,
    pub output: Output,
}

/// Identifies this very binary.
pub fn build() -> Result<String> {
    let binary = std::fs::metadata("/proc/self/exe")?;
    Ok(format!("{:x}-{:x}", binary.len(), binary.mtime()))
}

/// Held by a daemon for as long as it lives. `None` if another process holds it.
pub fn try_lock(places: &Places) -> Result<Option<File>> {
    places.create_home()?;
    let lock = File::create(places.home.join("daemon.lock"))?;
    Ok(lock.try_lock().ok().map(|()| lock))
}

pub fn spawn(places: &Places) -> Result<Child> {
    places.create_home()?;
    // A pipe of the caller's that the daemon held open would make the caller wait for ever.
    close_fds::set_fds_cloexec_threadsafe(3, &[]);
    let log = File::options().create(true).append(true).open(places.log())?;
    let inherited = INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["daemon", "run"]).env_clear().envs(inherited).env("OSTLER_HOME", &places.home).current_dir("/");
    command.env(CONFIG_VARIABLE, &places.config_file);
    Ok(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()?)
}

pub fn taken(places: &Places) -> Problem {
    Problem::refused(format!("a daemon already runs on {}", places.home.display()))
        .hint("`ostler daemon stop` stops it.")
}

pub async fn run(places: &Places) -> Result<()> {
    be(places, try_lock(places)?.ok_or_else(|| taken(places))?, None).await
}

pub fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum.map(|most| most.min(1 << 16)).max(files.current), ..files },
    );
}

pub async fn be(places: &Places, _lock: File, serving: Option<Hosting>) -> Result<()> {
    // This fails for a process that a shell started itself, and such a one is meant to stay in the foreground.
    let _ = serving.is_none().then(rustix::process::setsid);
    raise_file_limit();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut restart, program) = (signal(SignalKind::from_raw(RESTART.as_raw()))?, std::env::current_exe()?);
    let _ = std::fs::remove_file(places.socket());
    let engine =
        Engine::start(&places.home, &places.config_file, &program, serving.as_ref().and_then(|it| it.dispatch.clone()))
            .await?;
    let mut public = None;
    if let Some(Hosting { serving, output, .. }) = serving {
        let listening = serving.bind(&places.home).await?;
        engine.host().await?;
        crate::team::announce(public.insert(listening), &engine, output).await;
    }
    let (_folder, socket) = short_socket_path(&places.socket())?;
    let listener = UnixListener::bind(socket)?;
    let state_removed = async {
        while places.socket().exists() {
            tokio::time::sleep(LOOK_AROUND_EVERY).await;
        }
    };
    // A signal is handled like a crash: sandboxes end with the daemon, and the next start resumes their runs.
    let mut starts_again = false;
    let signal = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = restart.recv() => starts_again = true,
            () = state_removed => {}
        }
    };
    ostler_server::serve(listener, engine, build()?, public, signal).await?;
    if starts_again {
        return Err(Command::new(program).args(std::env::args_os().skip(1)).exec().into());
    }
    // At once, so that no task takes the end of its sandbox for the agent's own failure.
    std::process::exit(0)
}
