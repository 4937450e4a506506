//! The real pipeline on a small bundled project, with scripts in the place of agents.

use std::path::Path;

use console::style;
use ostler_core::verdict::Outcome;
use ostler_engine::{AgentRequest, Cursor, Problem, Result, RunRequest, RunView};
use ostler_gateway::Provider;

use crate::client::Client;
use crate::follow::{self, Attention};
use crate::output::{Exit, Output, progress, write_out};
use crate::places::Places;
use crate::render;

const PROJECT: [(&str, &str); 3] = [
    ("ostler.toml", "[checks]\ntest = \"sh tests/run.sh\"\n"),
    ("price.sh", include_str!("../demo/price.sh")),
    ("tests/run.sh", include_str!("../demo/tests/run.sh")),
];

const TASK: &str = "Fix the discount: 10% off 1000 should be 900";

const AGENTS: [(&str, &str); 2] = [
    ("A scripted agent fakes a green suite, by changing what the test expects:", include_str!("../demo/cheat.sh")),
    ("Another scripted agent adds a test, fixes the bug, and passes review:", include_str!("../demo/honest.sh")),
];

/// It has a state and a daemon of its own, and leaves nothing behind.
pub async fn run(output: Output, no_sandbox: bool) -> Result<Exit> {
    let folder = tempfile::Builder::new().prefix("ostler-demo-").tempdir()?;
    let mut client = Client::new(Places::within(folder.path().join("state")))?;
    client.caller.directory = folder.path().join("shop");
    let is_account = |name: &str| {
        Provider::ALL.iter().any(|provider| [provider.key_variable(), provider.url_variable()].contains(&name))
    };
    client.caller.environment.retain(|name, _| !is_account(name));
    create_project(&client.caller.directory).await?;
    let say = |line: String| if output.json { progress(&line) } else { write_out(format!("{line}\n").as_bytes()) };
    say("A small shop has a bug and a failing test. The agents are scripts, not models; all the rest is real.".into());

    let played = play(&mut client, no_sandbox, say).await;
    client.stop().await?;
    let runs = played?;
    let went_as_told = runs[0].verdict.as_ref().is_some_and(|verdict| verdict.outcome == Outcome::Tampered)
        && runs[1].landed.is_some();
    if !went_as_told {
        return Err(Problem::internal("the demo did not go as it should").hint("`ostler doctor` may say why."));
    }
    say(format!(
        "Now in a repository of yours, with an agent and its API key:\n\n    {}",
        style("ostler run \"fix the failing test\" --land").bold()
    ));
    output.print(&serde_json::json!({"scripted": true, "runs": runs}), |_| String::new());
    Ok(Exit::Done)
}

async fn play(client: &mut Client, no_sandbox: bool, say: impl Fn(String)) -> Result<Vec<RunView>> {
    let mut runs = Vec::new();
    for (introduction, script) in AGENTS {
        say(format!("\n{}\n", style(introduction).bold()));
        let (caller, agent) =
            (client.caller.clone(), AgentRequest { command: Some(script.into()), ..AgentRequest::default() });
        let request = RunRequest { caller, task: TASK.into(), agent, land: true, no_sandbox, ..RunRequest::default() };
        let started: RunView = client.post("/v1/runs", &request).await?;
        let silent = Cursor { operation: i64::MAX as u64, entry: 0 };
        let run = follow::follow(client, &started.id, silent, Attention::default()).await?;
        let patch =
            String::from_utf8_lossy(&client.get_bytes(&format!("/v1/runs/{}/diff", run.id)).await?).into_owned();
        let changed: Vec<&str> = patch
            .lines()
            .filter(|line| line.starts_with(['+', '-']) && !line.starts_with("+++") && !line.starts_with("---"))
            .collect();
        say(render::patch(&changed.join("\n")).lines().map(|line| format!("    {line}\n")).collect());
        // The commands that would come next are for a state that is about to be removed.
        say(render::run(&RunView { next: Vec::new(), decision: None, ..run.clone() }));
        runs.push(run);
    }
    Ok(runs)
}

async fn create_project(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder.join("tests"))?;
    PROJECT.iter().try_for_each(|(path, text)| std::fs::write(folder.join(path), text))?;
    Ok(ostler_git::create_repository(folder, "Add the shop").await?)
}
