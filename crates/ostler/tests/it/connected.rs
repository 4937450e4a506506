//! The real agents, connected and started by hand, against the scripted model in a namespace with loopback alone.

use std::process::Stdio;

use ostler_testkit::{Model, Step, eventually, tools, with_loopback_only};
use serde_json::json;

use crate::attention::{inbox, next_item, row};
use crate::*;

const REFUSAL: &str = "The made-up account is closed";

/// Asks for two commands, finishes, and then refuses every request.
fn model() -> Model {
    let mut steps = vec![Step::say("Finished."), Step::shell("touch denied"), Step::shell("touch allowed")];
    Model::answering(move |request| match request.body["tools"].as_array().is_some_and(|tools| !tools.is_empty()) {
        true if request.body.to_string().contains("Now fail") => Step::fail(400, REFUSAL),
        true => steps.pop().unwrap_or(Step::say("Finished.")),
        false => Step::say("A title"),
    })
}

fn connected(agent: &str, provider: &str, model: &Model) -> World {
    let mut world = shop();
    world.put_on_path(&tools().join("node/node_modules/.bin"));
    world.connect(provider, model);
    world.ostler(&["connect", agent]).exits(0);
    world
}

fn start(world: &World, line: &str) -> Server {
    let line = format!("exec {line} >>../agent.log 2>&1");
    Server(world.command("sh").args(["-c", &line]).stdin(Stdio::null()).spawn().unwrap())
}

struct ShowLog<'a>(&'a World);

impl Drop for ShowLog<'_> {
    fn drop(&mut self) {
        eprintln!("{}\n{}", self.0.try_sh("tail -c 3000 ../agent.log"), self.0.ostler(&["ops"]));
    }
}

/// `prompt` starts a session, which lasts as long as what it returns.
fn reports_each_state<T>(world: &World, asks: bool, prompt: impl Fn(&str) -> T) {
    let (_log, _session) = (ShowLog(world), prompt("Make two files"));
    for (file, answer) in [("allowed", "allow"), ("denied", "deny")].into_iter().filter(|_| asks) {
        let (id, item) = next_item(world);
        assert!(item["kind"] == "permission" && item["prompt"].as_str().unwrap().contains(file), "{item}");
        assert_eq!(row(world)["state"], "blocked");
        world.ostler(&["answer", &id, answer]).exits(0);
    }
    eventually("it is done", || (row(world)["state"] == "done").then_some(()));
    assert_eq!((world.repo.join("allowed").exists(), world.repo.join("denied").exists()), (true, !asks));
    assert!(operations(world, "attention").iter().any(|operation| operation["state"] == "working"));
    assert!(
        inbox(world).is_empty() && row(world)["title"].as_str().unwrap().contains("Make two files"),
        "{}",
        row(world)
    );
    eventually("it is recorded", || {
        (world.ostler(&["record", "list", "--json"]).json()[0]["tool_calls"] == 2).then_some(())
    });

    let _session = prompt("Now fail");
    let (_, item) = next_item(world);
    // Gemini gives the provider's words neither to a hook nor to its transcript.
    let words = if item["agent"] == "gemini" { "It ended in mid-turn" } else { REFUSAL };
    assert!(row(world)["state"] == "failed" && item["prompt"].as_str().unwrap().contains(words), "{item}");
}

#[test]
fn claude_code() {
    with_loopback_only(|| {
        let model = model();
        let mut world = connected("claude", "ANTHROPIC", &model);
        world.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
        reports_each_state(&world, true, |task| {
            start(&world, &format!("claude -p '{task}' --permission-mode default"))
        });
        assert!(model.received().iter().any(|request| request.body.to_string().contains("mcp__ostler__start_run")));
    });
}

#[test]
fn codex() {
    with_loopback_only(|| {
        let model = model();
        let world = connected("codex", "OPENAI", &model);
        let settings = format!(
            "model_provider = 'mock'\napproval_policy = 'on-request'\napprovals_reviewer = 'user'\nfeatures = {{ plugins = false, apps = false }}\n\
             model_providers.mock = {{ name = 'mock', base_url = '{}/v1', env_key = 'OPENAI_API_KEY', wire_api = 'responses' }}\n\
             projects.'{}'.trust_level = 'trusted'\n",
            model.url,
            world.repo.display()
        );
        world.write("../home/.codex/config.toml", &settings);
        world.write("../home/.codex/rules/ask.rules", "prefix_rule(pattern = [\"touch\"], decision = \"prompt\")\n");
        reports_each_state(&world, true, |task| {
            start(
                &world,
                &format!(
                    "codex exec --model gpt-5.5 --dangerously-bypass-hook-trust --sandbox danger-full-access '{task}'"
                ),
            )
        });
    });
}

#[test]
fn gemini() {
    with_loopback_only(|| {
        let model = model();
        let mut world = connected("gemini", "GEMINI", &model);
        world.set("GEMINI_CLI_TRUST_WORKSPACE", "true");
        let settings = json!({"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": false}});
        world.write("../home/.gemini/settings.json", &settings.to_string());
        reports_each_state(&world, false, |task| {
            start(&world, &format!("gemini --approval-mode yolo --model gemini-2.5-pro -p '{task}'"))
        });
    });
}

/// `opencode run` turns every request down itself, so this talks to its server, as its own interface does.
fn opencode(package: &str, prompt: impl Fn(&dyn Fn(&str, serde_json::Value) -> serde_json::Value, &str)) {
    let model = model();
    let mut world = connected("opencode", "ANTHROPIC", &model);
    world.put_on_path(&tools().join(package).join("node_modules/.bin"));
    for switch in ["DISABLE_MODELS_FETCH", "DISABLE_AUTOUPDATE", "SERVER_PASSWORD"] {
        world.set(&format!("OPENCODE_{switch}"), "1");
    }
    let provider = json!({"options": {"baseURL": format!("{}/v1", model.url)}, "models": {"claude-sonnet-5-5": {}}});
    let settings = json!({"model": "anthropic/claude-sonnet-5-5", "permission": {"bash": "ask"}, "provider": {"anthropic": provider}});
    world.write("../home/.config/opencode/opencode.json", &settings.to_string());
    // With these in place, version 1 does not try to install its plug-in package.
    let dependencies = json!({"dependencies": {"@opencode-ai/plugin": "*"}});
    for folder in ["../home/.config/opencode", ".opencode"] {
        world.write(&format!("{folder}/package.json"), &dependencies.to_string());
        world.write(&format!("{folder}/package-lock.json"), &json!({"packages": {"": dependencies}}).to_string());
        world.write(&format!("{folder}/node_modules/.keep"), "");
    }
    let _server = start(&world, "opencode serve --port 4096");
    eventually("OpenCode listens", || {
        (world.try_sh("curl -sf -m 2 -u opencode:1 127.0.0.1:4096/api/session").code == 0).then_some(())
    });
    let post = |route: &str, body: serde_json::Value| {
        let reply = world.sh(&format!("curl -s --fail-with-body -u opencode:1 --json '{body}' 127.0.0.1:4096/{route}"));
        serde_json::from_str(&reply).unwrap_or_default()
    };
    reports_each_state(&world, true, |task| prompt(&post, task));
}

#[test]
fn opencode_1() {
    with_loopback_only(|| {
        opencode("node", |post, task| {
            let id = post("session", json!({}))["id"].as_str().unwrap().to_owned();
            post(&format!("session/{id}/prompt_async"), json!({"parts": [{"type": "text", "text": task}]}));
        });
    });
}

#[test]
fn opencode_2() {
    with_loopback_only(|| {
        opencode("opencode2", |post, task| {
            let id = post("api/session", json!({}))["data"]["id"].as_str().unwrap().to_owned();
            post(&format!("api/session/{id}/prompt"), json!({"text": task}));
        });
    });
}
