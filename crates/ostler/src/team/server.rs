//! Calls a team server: the one that the user has logged in to, or on its own machine, through the daemon's socket.

use std::time::Duration;

use hyper::Method;
use ostler_core::hosting::Repo;
use ostler_engine::{Caller, Problem, Result};
use ostler_forge::{Location, Login};
use ostler_git::UserRepo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::client::{Client, problem_in};
use crate::places::Places;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);
/// A merge runs the checks before it answers.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(60 * 60);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Server {
    pub caller: Caller,
    way: Way,
}

enum Way {
    Socket(Box<Client>),
    Https(Login, reqwest::Client),
}

/// As one step of a path, or as a value in a query.
pub fn step(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

impl Server {
    pub fn at(login: Login, caller: Caller) -> Result<Self> {
        let client = login
            .route()
            .client()
            .and_then(|client| client.connect_timeout(CONNECT_TIME_MAX).timeout(ANSWER_TIME_MAX).build());
        Ok(Self {
            caller,
            way: Way::Https(
                login,
                client.map_err(|error| Problem::usage(format!("the server's certificate cannot be used: {error}")))?,
            ),
        })
    }

    pub fn logged_in(caller: &Caller) -> Result<Option<Self>> {
        Login::of(&caller.environment).map(|login| Self::at(login, caller.clone())).transpose()
    }

    fn local(places: &Places) -> Result<Self> {
        Ok(Self { caller: places.caller()?, way: Way::Socket(Client::new(places.clone())?.into()) })
    }

    pub fn find(places: &Places) -> Result<Self> {
        match Self::logged_in(&places.caller()?)? {
            Some(server) => Ok(server),
            None if places.home.join(Repo::FOLDER).exists() => Self::local(places),
            None => Err(Problem::usage("you are not logged in to a server")
                .hint("Use `ostler login URL`, or set OSTLER_TOKEN, and OSTLER_URL to https://HOST.")),
        }
    }

    /// On a server's own machine, its operator goes first.
    pub fn to_administer(places: &Places) -> Result<Self> {
        let is_own = places.home.join(Repo::FOLDER).exists() || !places.login().exists();
        match std::env::var_os("OSTLER_URL") {
            None if is_own => return Self::local(places),
            Some(_) if places.home.join(Repo::FOLDER).exists() => crate::output::progress(
                "OSTLER_URL is set, so this goes by your token. Unset it to act as the operator.",
            ),
            _ => {}
        }
        Self::find(places)
    }

    pub fn login(&self) -> Option<&Login> {
        if let Way::Https(login, _) = &self.way { Some(login) } else { None }
    }

    pub async fn call(&mut self, method: Method, path: &str, body: Value) -> Result<Value> {
        let (path, body) =
            (format!("/api/v3{path}"), if body.is_null() { Vec::new() } else { body.to_string().into_bytes() });
        let reply = match &mut self.way {
            Way::Socket(client) => client.send(method, &path, body).await?,
            Way::Https(login, client) => {
                let request =
                    client.request(method, format!("{}{path}", login.url)).bearer_auth(&login.token).body(body);
                let request =
                    self.caller.agent.iter().fold(request, |request, agent| request.header("x-ostler-agent", agent));
                let response = request.send().await.map_err(|error| unreachable(&login.url, &error))?;
                let (status, reply) =
                    (response.status(), response.bytes().await.map_err(|error| unreachable(&login.url, &error))?);
                status.is_success().then_some(reply.clone()).ok_or_else(|| problem_in(status, &reply))?
            }
        };
        Ok(if reply.is_empty() { Value::Null } else { serde_json::from_slice(&reply)? })
    }

    pub async fn get(&mut self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, Value::Null).await
    }

    pub async fn list(&mut self, path: &str) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        for page in 1.. {
            all.extend(serde_json::from_value::<Vec<Value>>(
                self.get(&format!("{path}?per_page=100&page={page}")).await?,
            )?);
            if all.len() < page * 100 {
                break;
            }
        }
        Ok(all)
    }

    pub async fn checkout(&self) -> Result<UserRepo> {
        Ok(UserRepo::discover(&self.caller.directory, &self.caller.environment).await?)
    }

    /// The path of the repository that is named, or that a remote here points to.
    pub async fn repo(&self, named: Option<&str>) -> Result<String> {
        if let Some(named) = named {
            let (owner, name) =
                named.split_once('/').ok_or_else(|| Problem::usage("a repository is named as OWNER/NAME"))?;
            return Ok(format!("/repos/{}/{}", step(owner), step(name)));
        }
        let mut remotes = async { Result::Ok(self.checkout().await?.remotes().await?) }.await.unwrap_or_default();
        remotes.sort_by_key(|(name, _)| name != "ostler");
        let is_there = |name: &str, place: &Location| {
            self.login().map_or(name == "ostler", |login| login.url.eq_ignore_ascii_case(&place.site))
        };
        let place =
            remotes.iter().find_map(|(name, url)| Location::parse(url).ok().filter(|place| is_there(name, place)));
        let none = || {
            Problem::usage("no remote here points to the server")
                .hint("Give `--repo OWNER/NAME`, or add one with `ostler init --repo OWNER/NAME`.")
        };
        place.map(|place| format!("/repos/{}/{}", step(&place.owner), step(&place.name))).ok_or_else(none)
    }

    /// The commit's id, where the repository here knows it.
    pub async fn commit(&self, revision: &str) -> Result<String> {
        match async { self.checkout().await.ok()?.resolve(revision).await.ok()? }.await {
            Some(commit) => Ok(commit),
            // The server's HEAD is another commit.
            None if ["HEAD", "@"].contains(&revision) => {
                Err(Problem::usage("git finds no HEAD here").hint("Name the commit by its id."))
            }
            None => Ok(step(revision)),
        }
    }
}

fn unreachable(url: &str, error: &(dyn std::error::Error + 'static)) -> Problem {
    let cause = ostler_forge::root_cause(error);
    let hint = cause
        .contains("certificate")
        .then(|| "Give the server's certificate to `ostler login --ca FILE`, or in OSTLER_CA.".into());
    Problem { hint, ..Problem::refused(format!("{url} cannot be reached: {cause}")) }
}
