//! Where Ostler keeps its state and finds its settings.

use std::path::PathBuf;

use ostler_engine::{Caller, Problem, Result};

/// Tells the daemon where `config.toml` is, since it is always given `OSTLER_HOME`.
pub const CONFIG_VARIABLE: &str = "OSTLER_DAEMON_CONFIG";

#[derive(Clone)]
pub struct Places {
    pub home: PathBuf,
    pub config_file: PathBuf,
}

impl Places {
    pub fn find() -> Result<Self> {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        if let Some(home) = variable("OSTLER_HOME") {
            let places = Self::within(std::path::absolute(home)?);
            return Ok(Self { config_file: variable(CONFIG_VARIABLE).unwrap_or(places.config_file), ..places });
        }
        let xdg = |name: &str, usual: &str| {
            let folder = variable(name)
                .filter(|folder| folder.is_absolute())
                .or_else(|| Some(std::env::home_dir()?.join(usual)));
            folder
                .map(|folder| folder.join("ostler"))
                .ok_or_else(|| Problem::usage("there is no home folder").hint("Set OSTLER_HOME."))
        };
        Ok(Self {
            home: xdg("XDG_STATE_HOME", ".local/state")?,
            config_file: xdg("XDG_CONFIG_HOME", ".config")?.join("config.toml"),
        })
    }

    pub fn within(home: PathBuf) -> Self {
        Self { config_file: home.join("config.toml"), home }
    }

    pub fn socket(&self) -> PathBuf {
        self.home.join("daemon.sock")
    }

    /// Holds the token of `ostler login URL`.
    pub fn login(&self) -> PathBuf {
        self.home.join("server.json")
    }

    pub fn log(&self) -> PathBuf {
        self.home.join("daemon.log")
    }

    /// Only the user may enter it, since it holds their code and the socket that commands their agents.
    pub fn create_home(&self) -> Result<()> {
        use std::os::unix::fs::PermissionsExt;
        let created = std::fs::create_dir_all(&self.home)
            .and_then(|()| std::fs::set_permissions(&self.home, std::fs::Permissions::from_mode(0o700)));
        created.map_err(|error| {
            Problem::usage(format!("{} cannot be created: {error}", self.home.display()))
                .hint("Set OSTLER_HOME to a folder of yours.")
        })
    }

    pub fn caller(&self) -> Result<Caller> {
        let mut environment = ostler_engine::own_environment();
        let login =
            std::fs::read(self.login()).ok().and_then(|file| serde_json::from_slice::<ostler_forge::Login>(&file).ok());
        login.into_iter().for_each(|login| login.add_to(&mut environment));
        Ok(Caller {
            directory: std::env::current_dir()?,
            environment,
            config_file: self.config_file.clone(),
            pid: Some(std::process::id()),
            agent: None,
        })
    }
}
