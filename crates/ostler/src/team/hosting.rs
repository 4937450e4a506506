//! What runs on a server's own machine: serving, backups, and git's hook.

use std::path::Path;
use std::time::{Duration, Instant};

use hyper::Method;
use ostler_core::text::count;
use ostler_engine::hosting::{Arrival, Update, back_up, stage_restore};
use ostler_engine::{Engine, Problem, Result};
use ostler_server::Listening;
use rustix::process::{Pid, kill_process};
use serde_json::json;

use crate::client::Client;
use crate::daemon;
use crate::output::{Output, progress};
use crate::places::Places;

/// Longer than a server gives its requests to finish.
const RESTART_WAIT: Duration = Duration::from_secs(120);

/// It takes the place of a daemon that has nothing to do.
async fn stop_if_idle(client: &mut Client) -> Result<()> {
    match &client.status().await {
        Some(status) if let Some(url) = &status.serving => {
            Err(Problem::refused(format!("a server already runs on this state, at {url}")))
        }
        Some(status) if status.runs_under_way > 0 => Err(Problem::refused("the daemon has runs at work")
            .hint("Wait for them, or halt them with `ostler daemon stop`.")),
        _ => client.stop().await.map(drop),
    }
}

pub async fn serve(places: &Places, hosting: daemon::Hosting, store: Option<String>) -> Result<()> {
    // Any command may start a daemon, just as the last one has gone.
    for _ in 0..10 {
        stop_if_idle(&mut Client::new(places.clone())?).await?;
        if let Some(lock) = daemon::try_lock(places)? {
            store.map(|url| ostler_engine::hosting::choose_store(&places.home, &url)).transpose()?;
            return daemon::be(places, lock, Some(hosting)).await;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Err(daemon::taken(places))
}

pub async fn announce(listening: &Listening, engine: &Engine, output: Output) {
    let Listening { url, certificate, .. } = listening;
    let trust = certificate.as_ref().map(|file| {
        let file = shell_words::quote(&file.to_string_lossy()).into_owned();
        format!(
            "\nIts certificate is its own. Copy it to each client, and have that trust it:\n  \
             export SSL_CERT_FILE={file}    # gh\n  \
             git config --global http.{url}/.sslCAInfo {file}\n  \
             git config --global http.{url}/.sslCAPath /dev/null\n  \
             ostler login {url} --ca {file}"
        )
    });
    let host = url.trim_start_matches("https://");
    let port = if !host.ends_with(']') && host.contains(':') {
        "\nOnly on port 443 can gh tell the repository from a checkout's remotes. Here it needs GH_REPO."
    } else {
        ""
    };
    output.print(&json!({"url": url, "certificate": certificate}), |_| {
        format!("Serving at {url}{}\nTo let someone in: ostler token create --user NAME\nFor gh: export GH_HOST={host} GH_ENTERPRISE_TOKEN=…{port}", trust.unwrap_or_default())
    });
    engine
        .readiness()
        .await
        .unwrap_or_else(|problem| progress(&format!("It is not ready to verify anything: {}", problem.message)));
}

pub async fn move_store(places: &Places, url: &str, output: Output) -> Result<()> {
    stop_if_idle(&mut Client::new(places.clone())?).await.map_err(|problem| problem.hint("Stop it for the move."))?;
    let _lock = daemon::try_lock(places)?.ok_or_else(|| daemon::taken(places))?;
    let operations = ostler_engine::hosting::move_store(&places.home, url)?;
    output.print(&json!({"operations": operations}), |_| {
        format!(
            "PostgreSQL holds {}, and the record verifies there. SQLite's file is kept in `replaced`.",
            count(operations as usize, "operation")
        )
    });
    Ok(())
}

pub async fn backup(places: &Places, folder: &Path, output: Output) -> Result<()> {
    output.print(&back_up(&places.home, &places.config_file, folder).await?, |backup| {
        let (repos, operations) =
            (count(backup.repositories, "git folder"), count(backup.operations as usize, "operation"));
        format!(
            "{} holds {operations} and {repos}, and verifies. It has the signing key too, so keep it private.",
            folder.display()
        )
    });
    Ok(())
}

pub async fn restore(places: &Places, folder: &Path, replaces: bool, output: Output) -> Result<()> {
    let mut client = Client::new(places.clone())?;
    let server = client
        .status()
        .await
        .filter(|status| status.serving.is_some())
        .and_then(|status| Pid::from_raw(status.pid as i32));
    if server.is_none() {
        stop_if_idle(&mut client).await?;
    }
    places.create_home()?;
    let backup = stage_restore(folder, &places.home, &places.config_file, replaces).await?;
    if let Some(pid) = server {
        kill_process(pid, daemon::RESTART).map_err(std::io::Error::from)?;
        let deadline = Instant::now() + RESTART_WAIT;
        while ostler_engine::hosting::is_restore_due(&places.home) || client.status().await.is_none() {
            if Instant::now() > deadline {
                return Err(Problem::refused("the server has not come back")
                    .hint("The backup is put in place when it next starts."));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    } else {
        let taken = || {
            Problem::refused("a daemon has started meanwhile").hint("The backup is put in place when it next starts.")
        };
        daemon::try_lock(places)?
            .ok_or_else(taken)
            .and_then(|_lock| ostler_engine::hosting::finish_restore(&places.home))?;
    }
    let at = jiff::Timestamp::from_second((backup.at / 1000) as i64).unwrap_or_default();
    output.print(&backup, |_| format!("The backup of {at} verifies, and is in place."));
    Ok(())
}

pub async fn pre_receive(places: &Places) -> Result<()> {
    let variable = |name: &str| std::env::var(name).ok();
    let lines =
        std::io::read_to_string(std::io::stdin()).map_err(|_| Problem::refused("the name of a ref is not UTF-8"))?;
    let arrival = Arrival {
        updates: lines
            .lines()
            .map(Update::parse)
            .collect::<Option<_>>()
            .ok_or_else(|| Problem::internal("git's list of refs cannot be read"))?,
        quarantine: variable("GIT_QUARANTINE_PATH").map(Into::into),
        options: (0..100).map_while(|number| variable(&format!("GIT_PUSH_OPTION_{number}"))).collect(),
    };
    let (mut client, path) =
        (Client::new(places.clone())?, format!("/v1/pushes/{}", variable("OSTLER_PUSH").unwrap_or_default()));
    client.connect().await;
    client
        .exchange(Method::POST, &path, serde_json::to_vec(&arrival)?)
        .await
        .ok_or_else(|| Problem::refused("the server is stopping"))?
        .map(drop)
}
