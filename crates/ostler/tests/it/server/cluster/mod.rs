//! A server on PostgreSQL, a Temporal server, and workers that each have a network and a disk of their own.

mod stories;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ostler_testkit::{Postgres, World, eventually, tools};
use serde_json::Value;

use super::Team;
use crate::Server;

/// The test has a network of its own, so this port is free.
const TEMPORAL: &str = "127.0.0.1:7233";

struct Cluster {
    team: Team,
    temporal: Option<Server>,
    _postgres: Postgres,
}

/// It ends when this is dropped, as by SIGKILL.
struct Worker {
    process: Server,
    is_cut_off: Arc<AtomicBool>,
}

fn start_temporal(world: &World) -> Server {
    let mut command = world.command(tools().join("bin/temporal"));
    command
        .args(["server", "start-dev", "--headless", "--ip", "127.0.0.1"])
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let temporal = Server(command.spawn().unwrap());
    eventually("Temporal is up", || {
        (world.try_sh("temporal operator namespace describe -n default").code == 0).then_some(())
    });
    temporal
}

impl Cluster {
    /// The world's `ostler` commands go to the server's own socket.
    fn start(world: World) -> Self {
        let (world, postgres) = (world.on_sqlite(), Postgres::start());
        let temporal = start_temporal(&world);
        let mut team = Team::hosting(world, &format!("--temporal {TEMPORAL} --store '{}'", postgres.url()));
        team.admit("WORKER", "--user fleet --scope worker");
        team.world.set("OSTLER_HOME", &team.root.join("host").display().to_string());
        Self { team, temporal: Some(temporal), _postgres: postgres }
    }

    /// Its sandboxes have its name in `$WORKER_NAME`.
    fn hire(&self, name: &str, flags: &str) -> Worker {
        let (disk, is_cut_off) = (self.root.join(name), Arc::new(AtomicBool::new(false)));
        self.sh(&format!("rm -rf ../{name}; mkdir ../{name}; cp ../host/tls/certificate.pem ../{name}"));
        self.write(&format!("../{name}/state/config.toml"), "[sandbox]\nenv = ['WORKER_NAME']\n");
        for port in [self.port, 7233] {
            bridge(UnixListener::bind(disk.join(port.to_string())).unwrap(), port, is_cut_off.clone());
        }
        let script = format!(
"for port in {} 7233; do socat TCP-LISTEN:$port,bind=127.0.0.1,fork,nodelay,backlog=128 UNIX-CONNECT:$port & done 2>/dev/null
            for try in 1 2 3 4 5; do \"$OSTLER\" worker --temporal {TEMPORAL} --name {name} {flags} && break; sleep 1; done; touch ended", self.port);
        let mut command = self.command("bwrap");
        command.args(["--dev-bind", "/", "/", "--unshare-net", "--tmpfs"]).arg(&self.root);
        command.arg("--bind").args([&disk, &disk]).arg("--chdir").arg(&disk).args(["sh", "-c", &script]);
        command.env_clear().envs([
            ("PATH", &*self.environment["PATH"]),
            ("WORKER_NAME", name),
            ("OSTLER_URL", &self.url),
            ("OSTLER_TOKEN", &self.environment["WORKER"]),
        ]);
        command.envs([
            ("HOME", disk.join("home")),
            ("OSTLER_HOME", disk.join("state")),
            ("OSTLER_CA", disk.join("certificate.pem")),
            ("OSTLER", self.program.clone()),
        ]);
        Worker { process: Server(command.process_group(0).spawn().unwrap()), is_cut_off }
    }

    /// The workers that have taken a run, in order.
    fn takers(&self, id: &str) -> Vec<String> {
        let notes = self.show(id)["notes"].as_array().unwrap().clone();
        notes
            .iter()
            .filter_map(|note| Some(note.as_str()?.strip_prefix("The worker ")?.split(' ').next()?.into()))
            .collect()
    }

    fn workflows(&self) -> Vec<Value> {
        self.try_sh("temporal workflow list -o json").exits(0).json().as_array().unwrap().clone()
    }
}

impl std::ops::Deref for Cluster {
    type Target = Team;

    fn deref(&self) -> &Team {
        &self.team
    }
}

impl Worker {
    /// Nothing is refused or dropped. It is held, and arrives late.
    fn cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.store(is_cut_off, Ordering::SeqCst);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = Command::new("kill").args(["-KILL", "--", &format!("-{}", self.process.0.id())]).status();
    }
}

fn bridge(listener: UnixListener, port: u16, is_cut_off: Arc<AtomicBool>) {
    fn carry(mut from: impl Read, mut to: impl Write, is_cut_off: &AtomicBool) {
        let mut piece = vec![0; 64 << 10];
        loop {
            let length = from.read(&mut piece).unwrap_or(0);
            while is_cut_off.load(Ordering::SeqCst) {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            if length == 0 || to.write_all(&piece[..length]).is_err() {
                return;
            }
        }
    }
    std::thread::spawn(move || {
        for inside in listener.incoming().flatten() {
            let (Ok(outside), is_cut_off) = (TcpStream::connect(("127.0.0.1", port)), is_cut_off.clone()) else {
                continue;
            };
            outside.set_nodelay(true).unwrap();
            std::thread::spawn(move || {
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        carry(&inside, &outside, &is_cut_off);
                        outside.shutdown(Shutdown::Write)
                    });
                    carry(&outside, &inside, &is_cut_off);
                    inside.shutdown(Shutdown::Write)
                })
            });
        }
    });
}
