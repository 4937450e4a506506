//! Signing in to a team server, and lending that token to git.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use ostler_engine::{Problem, Result};
use ostler_forge::Login;
use serde_json::json;

use super::Server;
use crate::output::{Exit, Output, write_out};
use crate::places::Places;
use crate::render::team::word;

const CERTIFICATE: &str = "server-certificate.pem";

fn ask_for_token() -> std::io::Result<String> {
    if !std::io::stdin().is_terminal() {
        return std::io::read_to_string(std::io::stdin());
    }
    let terminal = console::Term::stderr();
    terminal.write_str("Token: ").and_then(|()| terminal.read_secure_line())
}

pub async fn sign_in(
    places: &Places,
    url: &str,
    token: Option<String>,
    ca: Option<PathBuf>,
    output: Output,
) -> Result<Exit> {
    let url = reqwest::Url::parse(&if url.contains("://") { url.into() } else { format!("https://{url}") })
        .ok()
        .filter(|url| url.scheme() == "https");
    let url = url
        .ok_or_else(|| Problem::usage("the server's address must be https://HOST or https://HOST:PORT"))?
        .origin()
        .ascii_serialization();
    let token = token
        .or(std::env::var("OSTLER_TOKEN").ok())
        .map_or_else(ask_for_token, Ok)?
        .trim()
        .trim_start_matches('\u{feff}')
        .to_owned();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Problem::usage("no token was given")
            .hint("The server's operator makes one with `ostler token create --user NAME`."));
    }
    let ca = ca.or(std::env::var_os("OSTLER_CA").map(Into::into));
    let (pem, caller) = (ca.as_deref().map(super::read_text).transpose()?, places.caller()?);
    let login = Login { url, token, certificates: ca.map(|file| file.display().to_string()) };
    let me = Server::at(login.clone(), caller)?.get("/user").await?;
    places.create_home()?;
    let kept = places.home.join(CERTIFICATE);
    let certificates = pem.map(|pem| std::fs::write(&kept, pem).map(|()| kept.display().to_string())).transpose()?;
    let mut file = tempfile::NamedTempFile::new_in(&places.home)?;
    file.write_all(&serde_json::to_vec(&Login { certificates, ..login.clone() })?)?;
    file.persist(places.login()).map_err(Problem::internal)?;
    output.print(&json!({"url": login.url, "user": me["login"], "token": me["token"]}), |_| {
        format!("Logged in to {} as {}.", login.url, word(&me["login"]))
    });
    Ok(Exit::Done)
}

pub fn sign_out(places: &Places, output: Output) -> Result<Exit> {
    let was_in = places.login().exists();
    was_in.then(|| std::fs::remove_file(places.login())).transpose()?;
    output.print(&json!({"logged_out": was_in}), |_| {
        if was_in { "The token is forgotten here. It is not revoked." } else { "You were not logged in to a server." }
            .into()
    });
    Ok(Exit::Done)
}

/// Git's protocol for credential helpers. The token goes to its own server alone.
pub fn credential(places: &Places, action: &str) -> Result<()> {
    let asked = std::io::read_to_string(std::io::stdin())?;
    let field =
        |name: &str| asked.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default();
    let site = format!("{}://{}", field("protocol"), field("host").trim_end_matches(":443"));
    if let Some(login) = Login::of(&places.caller()?.environment)
        .filter(|login| action == "get" && login.url.eq_ignore_ascii_case(&site))
    {
        write_out(format!("username=token\npassword={}\n", login.token).as_bytes());
    }
    Ok(())
}
