//! A server's repositories: their settings, their pull requests' verdicts, outside results, and evidence.

use std::io::IsTerminal;

use hyper::Method;
use ostler_core::hosting::ReportState;
use ostler_engine::{Caller, Problem, Result};
use ostler_verify::{tally_junit, tally_sarif};
use serde_json::{Value, json};

use super::Server;
use crate::cli::team::{Place, Pr, Repo, Report};
use crate::output::{Output, progress};
use crate::render::team::{self as render, word};

pub async fn repo(mut server: Server, place: Place, command: Repo, output: Output) -> Result<()> {
    let path = server.repo(place.repo.as_deref()).await;
    match command {
        Repo::List => output.print(&server.list("/user/repos").await?, |repos| {
            render::table(repos, &["full_name", "default_branch", "mirror_url"])
        }),
        Repo::Show => output.print(&server.get(&path?).await?, render::repo),
        Repo::Sync => output
            .print(&server.call(Method::POST, &format!("{}/mirror/sync", path?), Value::Null).await?, render::repo),
        Repo::Set { check, protect, default_branch } => output.print(
            &server
                .call(
                    Method::PATCH,
                    &path?,
                    json!({"check": check, "protected": protect, "default_branch": default_branch}),
                )
                .await?,
            render::repo,
        ),
        Repo::Bind { revision, issue } => {
            let path = format!("{}/commits/{}/intent", path?, server.commit(&revision).await?);
            output.print(&server.call(Method::PUT, &path, json!({"issue": issue})).await?, |change| {
                format!("{} is bound to #{issue}.", word(&change["commit"]))
            });
        }
    }
    Ok(())
}

pub async fn pull(mut server: Server, place: Place, command: Pr, output: Output) -> Result<()> {
    let (Pr::Show { number } | Pr::Verify { number } | Pr::Accept { number, .. }) = command;
    let path = format!("{}/pulls/{number}", server.repo(place.repo.as_deref()).await?);
    let standing = match command {
        Pr::Show { .. } => server.get(&format!("{path}/verdict")).await?,
        Pr::Verify { .. } => server.call(Method::POST, &format!("{path}/verify"), Value::Null).await?,
        Pr::Accept { head, .. } => {
            let head = match head {
                Some(head) => server.commit(&head).await?,
                None => confirm(&server.get(&format!("{path}/verdict")).await?)?,
            };
            server.call(Method::POST, &format!("{path}/accept"), json!({"sha": head})).await?
        }
    };
    output.print(&standing, render::pull);
    Ok(())
}

/// Gives the head whose findings the person has seen, and agreed to.
fn confirm(standing: &Value) -> Result<String> {
    let (head, mut answer) = (word(&standing["head"]), String::new());
    if standing["run"]["decision"].is_null() {
        return Ok(head);
    }
    progress(&render::pull(standing));
    if std::io::stdin().is_terminal() {
        progress(&format!("{} [y/N]", word(&standing["run"]["decision"]["prompt"])));
        std::io::stdin().read_line(&mut answer)?;
    }
    let unconfirmed = Problem::refused("nothing was accepted")
        .hint(format!("To accept these findings: ostler pr accept {} --head {head}", standing["number"]));
    answer.trim().to_lowercase().starts_with('y').then_some(head).ok_or(unconfirmed)
}

pub async fn report(mut server: Server, report: Report, output: Output) -> Result<()> {
    let path = format!(
        "{}/statuses/{}",
        server.repo(report.place.repo.as_deref()).await?,
        server.commit(&report.commit).await?
    );
    let (kind, tally): (_, fn(&str) -> _) =
        if report.junit.is_some() { ("JUnit", tally_junit) } else { ("SARIF", tally_sarif) };
    let read = |file: std::path::PathBuf| {
        tally(&super::read_text(&file)?)
            .map_err(|why| Problem::usage(format!("{} is not {kind}: {why}", file.display())))
    };
    let tallied = report.junit.or(report.sarif).map(read).transpose();
    // A report that cannot be read must not leave an earlier success standing.
    let (state, summary) = match &tallied {
        Ok(None) => (report.state, None),
        Ok(Some(tally)) => {
            (Some(if tally.passed { ReportState::Success } else { ReportState::Failure }), Some(tally.summary.clone()))
        }
        Err(_) => (Some(ReportState::Error), Some(format!("its {kind} report could not be read"))),
    };
    let status = server.call(Method::POST, &path, json!({"context": report.name, "state": state, "description": report.description.or(summary), "target_url": report.url})).await;
    tallied.map_err(
        |problem| if status.is_ok() { problem.hint("That has been reported as an error.") } else { problem },
    )?;
    output.print(&status?, |status| format!("Reported for {:.8}: {}", word(&status["sha"]), render::result(status)));
    Ok(())
}

/// What the server has on a commit, if the user is logged in to one that knows it.
pub async fn evidence(revision: &str, caller: &Caller) -> Option<Value> {
    let mut server = Server::logged_in(caller).ok()??;
    let path = format!("{}/commits/{}/evidence", server.repo(None).await.ok()?, server.commit(revision).await.ok()?);
    server
        .get(&path)
        .await
        .inspect_err(|problem| {
            progress(&format!("The server gave no evidence: {}", ostler_core::text::plain(&problem.message)))
        })
        .ok()
}
