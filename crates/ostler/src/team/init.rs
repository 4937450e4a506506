//! Puts the repository that the user is in on a team server, or has the server follow its forge.

use hyper::Method;
use ostler_core::name_of;
use ostler_engine::{Problem, ProblemKind, Result};
use ostler_forge::{Location, Login};
use ostler_git::UserRepo;
use serde_json::{Value, json};

use super::Server;
use super::server::step;
use crate::output::{Exit, Output};
use crate::places::Places;
use crate::render::team::word;

const REMOTE: &str = "ostler";

pub async fn init(
    places: &Places,
    named: Option<String>,
    mirrors: bool,
    check: Option<String>,
    output: Output,
) -> Result<Exit> {
    let mut server = Server::find(places)?;
    let login = server
        .login()
        .cloned()
        .ok_or_else(|| Problem::usage("you are not logged in to the server").hint("Use `ostler login URL`."))?;
    let checkout = server.checkout().await?;
    let (remotes, mut mirror, mut named) = (checkout.remotes().await?, Value::Null, named.unwrap_or_default());
    if mirrors {
        let (_, origin) = remotes
            .iter()
            .find(|(name, _)| name == "origin")
            .ok_or_else(|| Problem::usage("this repository has no remote called `origin` to follow"))?;
        let place = Location::parse(origin)?;
        // The server keeps it, so it is never one that gh holds for all of the user's work.
        let (kind, token) = place.credential(&Default::default(), &server.caller.environment, false).await.map_err(|error| match error {
            ostler_forge::Error::NoToken { variable, .. } => Problem::usage(error).hint(format!("Export {variable}, with a token that reads this repository and writes its statuses. The server keeps it.")),
            error => error.into(),
        })?;
        mirror = json!({"url": format!("{}/{}/{}.git", place.site, place.owner, place.name), "kind": name_of(kind), "token": token});
        named = if named.is_empty() { place.name } else { named };
    }
    if !named.contains('/') {
        named = format!("{}/{named}", word(&server.get("/user").await?["login"]));
    }
    let (path, (owner, name)) = (server.repo(Some(&named)).await?, named.split_once('/').unwrap_or_default());
    let mut repo = match server.get(&path).await {
        Err(problem) if problem.kind == ProblemKind::NotFound => {
            let created = server
                .call(
                    Method::POST,
                    &format!("/orgs/{}/repos", step(owner)),
                    json!({"name": name, "check": check, "mirror": mirror}),
                )
                .await;
            created.map_err(|problem| Problem {
                message: format!("{named} cannot be created: {}", problem.message),
                ..problem
            })?
        }
        Ok(repo) if mirrors && repo["mirror_url"] != mirror["url"] => {
            return Err(Problem::refused(format!("{named} exists, and is no mirror of origin"))
                .hint("Name another with `--repo`."));
        }
        Ok(mut repo) => {
            if check.is_some() {
                repo = server.call(Method::PATCH, &path, json!({"check": check})).await?;
            }
            if mirrors {
                match server.call(Method::PUT, &format!("{path}/mirror/token"), json!({"token": mirror["token"]})).await
                {
                    Err(problem) if problem.kind == ProblemKind::Forbidden => {
                        crate::output::progress("The mirror keeps the token that it has. An admin can replace it.")
                    }
                    renewed => repo["webhook_secret"] = renewed?["webhook_secret"].take(),
                }
            }
            repo
        }
        Err(problem) => return Err(problem),
    };
    let remote = add_remote(&checkout, &remotes, &word(&repo["clone_url"]), &login).await?;
    // The first branch to be pushed becomes the default one.
    let mut next = format!(
        "Next: git push {remote} {}",
        checkout.default_branch().await?.map_or("HEAD".into(), |name| name.trim_start_matches("origin/").to_owned())
    );
    if mirrors {
        repo["webhook_url"] = format!("{}/mirror/events", word(&repo["url"])).into();
        let hook = repo["webhook_secret"].as_str().map(|secret| {
            format!(
                "\nFor no delay, add a webhook there for pushes and pull requests:\n  {}\n  secret: {secret}",
                word(&repo["webhook_url"])
            )
        });
        next = format!(
            "The server follows origin, and posts its verdicts there as the status `ostler`.{}",
            hook.unwrap_or_default()
        );
    }
    repo["remote"] = remote.into();
    output.print(&repo, |repo| {
        format!(
            "{} is at {}, as the remote `{}`.\n{next}",
            word(&repo["full_name"]),
            word(&repo["html_url"]),
            word(&repo["remote"])
        )
    });
    Ok(Exit::Done)
}

/// Gives its name. No remote is ever repointed.
async fn add_remote(checkout: &UserRepo, remotes: &[(String, String)], url: &str, login: &Login) -> Result<String> {
    let known = remotes
        .iter()
        .find(|(_, known)| known.trim_end_matches(".git") == url.trim_end_matches(".git"))
        .map(|(name, _)| name.clone());
    let mut names = [REMOTE.into()].into_iter().chain((2..).map(|number| format!("{REMOTE}{number}")));
    let name =
        known.clone().or_else(|| names.find(|name| remotes.iter().all(|(taken, _)| taken != name))).unwrap_or_default();
    if known.is_none() {
        checkout.add_remote(&name, url).await?;
    }
    let helper = format!("!{} credential", shell_words::quote(&std::env::current_exe()?.to_string_lossy()));
    checkout.configure(&format!("credential.{}.helper", login.url), &["", &helper]).await?;
    checkout
        .configure(&format!("http.{}/.sslCAInfo", login.url), &Vec::from_iter(login.certificates.as_deref()))
        .await?;
    // Git would otherwise read all of the system's certificates too, which takes as long as a push.
    checkout
        .configure(
            &format!("http.{}/.sslCAPath", login.url),
            &Vec::from_iter(login.certificates.iter().map(|_| "/dev/null")),
        )
        .await?;
    Ok(name)
}
