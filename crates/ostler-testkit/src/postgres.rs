//! A PostgreSQL server of a test's own, on a socket.

use std::process::{Child, Command, Stdio};

use crate::namespace::as_ordinary_user;
use crate::{Ran, eventually, tools};

pub struct Postgres {
    folder: tempfile::TempDir,
    server: Child,
}

fn program(name: &str) -> Command {
    let mut command = Command::new(as_ordinary_user()[0]);
    command.args(&as_ordinary_user()[1..]).arg(tools().join("lib/postgresql/bin").join(name)).stdin(Stdio::null());
    command
}

impl Postgres {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Ran::of(
            program("initdb")
                .args(["--no-sync", "--auth=trust", "--username=ostler", "--encoding=UTF8", "--no-locale"])
                .arg(folder.path()),
        )
        .exits(0);
        let started = Self { server: Self::serve(folder.path()), folder };
        started.await_readiness();
        started
    }

    fn serve(folder: &std::path::Path) -> Child {
        let mut server = program("postgres");
        server
            .arg("-D")
            .arg(folder)
            .arg("-k")
            .arg(folder)
            .args(["-F", "-c", "listen_addresses="])
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    }

    fn await_readiness(&self) {
        eventually("PostgreSQL is up", || {
            (Ran::of(program("pg_isready").arg("-d").arg(self.url())).code == 0).then_some(())
        });
    }

    pub fn url(&self) -> String {
        format!("postgres://ostler@/postgres?host={}", self.folder.path().display())
    }

    #[track_caller]
    pub fn sql(&self, statement: &str) -> String {
        Ran::of(program("psql").args(["-XAtq", "-c", statement]).arg(self.url())).exits(0).stdout.trim_end().into()
    }

    /// As a crash would.
    pub fn stop(&mut self) {
        let _ = Command::new("kill").args(["-QUIT", &self.server.id().to_string()]).status();
        let _ = self.server.wait();
    }

    pub fn start_again(&mut self) {
        self.server = Self::serve(self.folder.path());
        self.await_readiness();
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Ok(None) = self.server.try_wait() {
            self.stop();
        }
    }
}
