//! The daemon as a systemd user service.

use std::path::PathBuf;
use std::process::Command;

use ostler_engine::{Problem, Result};
use serde_json::json;

use crate::output::{Exit, Output};
use crate::places::Places;

/// Quoted for a unit file, where `%` starts a specifier.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%").replace('\n', "\\n"))
}

pub fn install(places: &Places, output: Output) -> Result<Exit> {
    let program = quoted(&std::env::current_exe()?.display().to_string()).replace('$', "$$");
    let variables = [
        format!("OSTLER_HOME={}", places.home.display()),
        format!("{}={}", crate::places::CONFIG_VARIABLE, places.config_file.display()),
        format!("PATH={}", std::env::var("PATH").unwrap_or_default()),
    ];
    let environment = variables.map(|variable| quoted(&variable)).join(" ");
    // Only the daemon gets the stop signal. A sandbox that got one too would look like an agent that was killed.
    let unit = format!(
        "[Unit]\nDescription=Ostler\n\n[Service]\nExecStart={program} daemon run\nEnvironment={environment}\nKillMode=mixed\n\
         Restart=on-failure\nRestartSec=30\n\n[Install]\nWantedBy=default.target\n"
    );
    let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = config
        .or(std::env::home_dir().map(|home| home.join(".config")))
        .ok_or_else(|| Problem::usage("there is no home folder"))?
        .join("systemd/user");
    let file = folder.join("ostler.service");
    std::fs::create_dir_all(&folder)?;
    std::fs::write(&file, unit)?;

    let systemctl = |arguments: &[&str]| {
        Command::new("systemctl").arg("--user").args(arguments).output().is_ok_and(|output| output.status.success())
    };
    let enabled = systemctl(&["daemon-reload"]) && systemctl(&["enable", "--now", "ostler.service"]);
    let next = match enabled {
        true => "It is enabled. `loginctl enable-linger` keeps it running while you are logged out.",
        false => "systemd did not answer, so it is not enabled. Run `systemctl --user enable --now ostler`.",
    };
    output.print(&json!({"file": file, "enabled": enabled}), |_| format!("Wrote {}.\n{next}", file.display()));
    Ok(Exit::Done)
}
