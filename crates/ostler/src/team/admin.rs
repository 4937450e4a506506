//! Tokens and organisations.

use hyper::Method;
use ostler_engine::{Problem, Result};
use serde_json::{Value, json};

use super::Server;
use super::server::step;
use crate::cli::team::{Org, Token};
use crate::output::{Buffered, Output, progress};
use crate::render::team::{self as render, word};

pub async fn token(mut server: Server, command: Token, output: Output) -> Result<()> {
    match command {
        Token::Create { user, scope, agent, model, expires } => {
            let made = server
                .call(
                    Method::POST,
                    "/tokens",
                    json!({"user": user, "scopes": scope, "agent": agent, "model": model, "lifetime_ms": expires}),
                )
                .await?;
            output.print(&made, |made| word(&made["token"]));
            progress(&format!(
                "That is token {} of {}, until {}. It is not shown again.",
                word(&made["id"]),
                word(&made["user"]),
                word(&made["expires_at"])
            ));
        }
        Token::List => output.print(&server.list("/tokens").await?, |tokens| {
            render::table(tokens, &["id", "user", "agent", "scopes", "expires_at"])
        }),
        Token::Revoke { id } => {
            server.call(Method::DELETE, &format!("/tokens/{}", step(&id)), Value::Null).await?;
            output.print(&json!({"revoked": id}), |_| "It is revoked.".into());
        }
    }
    Ok(())
}

pub async fn org(mut server: Server, command: Org, output: Output) -> Result<()> {
    let (name, change) = match command {
        Org::List => {
            return server
                .list("/user/orgs")
                .await
                .map(|orgs| output.print(&orgs, |orgs| render::table(orgs, &["login", "type", "role"])));
        }
        Org::Audit { name, after } => return audit(server, &name, after).await,
        Org::Create { name, admin } => {
            let made =
                server.call(Method::POST, "/admin/organizations", json!({"login": name, "admin": admin})).await?;
            output.print(&made, render::org);
            return Ok(());
        }
        Org::Show { name } => (name, (Method::GET, String::new(), Value::Null)),
        Org::Member { name, user, remove: true, .. } => {
            (name, (Method::DELETE, format!("/memberships/{}", step(&user)), Value::Null))
        }
        Org::Member { name, user, role, .. } => {
            (name, (Method::PUT, format!("/memberships/{}", step(&user)), json!({"role": role})))
        }
        Org::Stop { name, reason } => (name, (Method::PUT, "/stop".into(), json!({"reason": reason}))),
        Org::Resume { name } => (name, (Method::DELETE, "/stop".into(), Value::Null)),
        Org::Set { keep_days: Some(days), .. } if !days.is_finite() => {
            return Err(Problem::usage("the days to keep must be a number"));
        }
        Org::Set { name, policy, keep_days, max_repos, max_git_mib, max_daily_mib } => {
            let policy = policy.as_deref().map(super::read_text).transpose()?;
            let changes = json!({"policy": policy, "keep_days": keep_days, "max_repos": max_repos, "max_git_mib": max_git_mib, "max_daily_mib": max_daily_mib});
            (name, (Method::PATCH, String::new(), changes))
        }
    };
    match server.call(change.0, &format!("/orgs/{}{}", step(&name), change.1), change.2).await? {
        Value::Null => output.print(&json!({"login": name}), |_| "Done.".into()),
        org => output.print(&org, render::org),
    }
    Ok(())
}

async fn audit(mut server: Server, name: &str, mut after: u64) -> Result<()> {
    let mut buffered = Buffered::default();
    loop {
        let page: Vec<Value> =
            serde_json::from_value(server.get(&format!("/orgs/{}/audit-log?after={after}", step(name))).await?)?;
        page.iter().for_each(|entry| buffered.write(&format!("{entry}\n")));
        let Some(last) = page.last().and_then(|entry| entry["seq"].as_u64()) else { return Ok(()) };
        after = last;
    }
}
