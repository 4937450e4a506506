//! What an agent's hooks, and git's, run. Nothing here may fail or hold up its caller, except to wait for a person.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use ostler_agents::hooks;
use ostler_core::attention::Signal;
use ostler_engine::attention::{Answer, AskFile, HookReply, HookRequest, agent_process};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::ask;
use crate::client::Client;
use crate::output::write_out;

/// For the payload, and then for a daemon that is starting or stuck.
const PATIENCE: Duration = Duration::from_millis(700);
const PAYLOAD_BYTES_MAX: u64 = 32 << 20;

pub(super) async fn hook(client: &mut Client, agent: &str, arguments: &[String]) -> Option<()> {
    if agent == "git" {
        return add_trailers(client, arguments.first()?).await;
    }
    let mut bytes = Vec::new();
    timeout(PATIENCE, tokio::io::stdin().take(PAYLOAD_BYTES_MAX).read_to_end(&mut bytes)).await.ok()?.ok()?;
    let mut payload: Value = serde_json::from_slice(&bytes).ok()?;
    payload.as_object_mut()?.remove("tool_response");
    let prompt = if let Signal::Asked { prompt, .. } = hooks::read(&payload)?.signal { Some(prompt) } else { None };
    if let Some(folder) = ask::folder() {
        return ask::exchange(&folder, &AskFile { prompt: prompt?, is_permission: true }).await.ok()?.map(say);
    }
    let request = HookRequest { caller: client.caller.clone(), agent: agent.into(), payload, process: agent_process() };
    let report = async {
        // With no daemon, nobody is looking at an inbox, so a request is left to the agent's own prompt.
        if client.connect().await.is_none() && prompt.is_none() {
            client.ensure_daemon().await.ok()?;
        }
        client.try_post::<HookReply>("/v1/hooks", &request).await
    };
    let reply = timeout(PATIENCE, report).await.ok()??;
    reply.echo.inspect(|word| write_out(word.as_bytes()));
    if let Some((transcript, (pid, _))) = reply.record.zip(request.process) {
        close_fds::set_fds_cloexec_threadsafe(3, &[]);
        let mut tail = Command::new(std::env::current_exe().ok()?);
        tail.args(["record", "tail", "--agent", agent, "--pid", &pid.to_string(), "--", &transcript]);
        let _ = tail.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    }
    let (id, wait) = reply.ask?;
    let route = format!("/v1/asks/{id}/wait/{wait}");
    say(timeout(Duration::from_millis(wait) + PATIENCE, client.try_post::<Option<Answer>>(&route, &()))
        .await
        .ok()???);
    // OpenCode's plug-in has yet to pass the answer on. Its next event confirms that.
    if agent != "opencode" {
        timeout(PATIENCE, client.try_post::<()>(&format!("/v1/asks/{id}/delivered"), &())).await.ok()?;
    }
    Some(())
}

fn say(answer: Answer) {
    write_out(format!("{}\n", hooks::reply(answer == Answer::Allow)).as_bytes());
}

async fn add_trailers(client: &mut Client, message_file: &str) -> Option<()> {
    client.connect().await?;
    let trailers: Vec<String> =
        timeout(PATIENCE, client.try_post("/v1/trailers", &client.caller.clone())).await.ok()??;
    let flags: Vec<_> = trailers.iter().map(|trailer| format!("--trailer={trailer}")).collect();
    // An empty message must still abort the commit.
    let has_words = std::fs::read(message_file)
        .ok()?
        .split(|byte| *byte == b'\n')
        .any(|line| !line.trim_ascii().is_empty() && line[0] != b'#');
    let mut git = Command::new("git");
    git.args(["interpret-trailers", "--in-place", "--no-divider", "--if-exists=doNothing"])
        .args(&flags)
        .args(["--", message_file]);
    (has_words && !flags.is_empty()).then(|| drop(git.status()))
}
