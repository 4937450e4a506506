//! Lets an agent sign in to its subscription, for itself.

use std::process::Command;

use ostler_engine::{Login, Problem, Result};
use ostler_gateway::Provider;
use serde_json::json;

use crate::output::{Exit, Output};
use crate::places::Places;

/// The agent runs unsandboxed, as it needs a browser. So it gets a home that no sandbox has ever written to.
pub fn login(places: &Places, name: &str, arguments: &[String], output: Output) -> Result<Exit> {
    let login = Login::named(&places.home, name)?;
    places.create_home()?;
    let home = tempfile::Builder::new().prefix("login-").tempdir_in(&places.home)?;
    std::fs::create_dir(home.path().join(login.subscription.folder))?;
    let mut command = Command::new(name);
    command
        .args(login.subscription.login_arguments)
        .args(arguments)
        .current_dir(&home)
        .env("HOME", home.path())
        .stdout(std::io::stderr());
    let elsewhere = ["CLAUDE_CONFIG_DIR", "CLAUDE_SECURESTORAGE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME"];
    for variable in
        Provider::ALL.iter().flat_map(|provider| [provider.key_variable(), provider.url_variable()]).chain(elsewhere)
    {
        command.env_remove(variable);
    }
    let status = command.status().map_err(|error| Problem::usage(format!("`{name}` could not be started: {error}")))?;
    if !status.success() {
        return Err(Problem::refused(format!("{name} did not sign in ({status})")));
    }
    login.adopt(home.path())?;
    let told = format!(
        "{name} is signed in, and its runs now use the subscription, under soft caps. `ostler logout --agent {name}` undoes this."
    );
    output.print(&json!({"agent": name, "signed_in": true}), |_| told);
    Ok(Exit::Done)
}

pub fn logout(places: &Places, name: &str, output: Output) -> Result<Exit> {
    ostler_sandbox::remove_tree(&Login::named(&places.home, name)?.folder)?;
    output
        .print(&json!({"agent": name, "signed_in": false}), |_| format!("Ostler no longer holds a login for {name}."));
    Ok(Exit::Done)
}
