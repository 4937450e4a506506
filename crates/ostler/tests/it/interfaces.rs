//! The HTTP API, the cockpit in a real browser, and the MCP server with the official client.

use ostler_testkit::{Model, Ran, Step, tools, with_loopback_only};
use serde_json::{Value, json};

use crate::attention::{Outsider, next_item};
use crate::*;

fn entrance(world: &World) -> [String; 4] {
    let entrance = world.ostler(&["ui", "--json"]).exits(0).json();
    ["url", "api", "token", "agent_token"].map(|field| entrance[field].as_str().unwrap().into())
}

pub fn client(world: &World, script: &str, arguments: &[&str]) -> Ran {
    let mut node = world.command("node");
    node.arg(format!("{}/tests/clients/{script}", env!("CARGO_MANIFEST_DIR"))).args(arguments);
    node.env("NODE_PATH", tools().join("node/node_modules"))
        .envs(std::env::var("SCREENSHOTS").map(|folder| ("SCREENSHOTS", folder)));
    Ran::of(&mut node).exits(0)
}

#[test]
fn the_description_has_not_drifted() {
    let descriptions = [
        ("", include_str!("../../../../docs/openapi.json")),
        ("--server", include_str!("../../../../docs/openapi-server.json")),
    ];
    for (flag, published) in descriptions {
        let printed = shop().try_sh(&format!("\"$OSTLER\" openapi {flag}")).json();
        assert!(printed == serde_json::from_str::<Value>(published).unwrap(), "put `ostler openapi {flag}` in docs/");
    }
}

#[test]
fn the_listener_wants_a_token_and_its_own_host_and_origin() {
    let world = shop();
    let [url, api, token, _] = entrance(&world);
    let status = |arguments: &str| world.sh(&format!("curl -s -o /dev/null -w '%{{http_code}}' {arguments}"));
    let call = format!("-H 'authorization: Bearer {token}' -d '{{}}' {api}/read_inbox");
    assert_eq!([status(&url), status(&call)], ["200"; 2]);
    for request in [&url, &call] {
        assert_eq!(status(&request.replace(&token, "wrong")), "401");
        assert_eq!(
            ["host: example.com", "origin: http://localhost:1", "origin: null"]
                .map(|header| status(&format!("-H '{header}' {request}"))),
            ["403"; 3]
        );
    }
    assert_eq!([status(&format!("{api}/events")), status(&call.replace("{}", "{\"unknown\": 1}"))], ["401", "400"]);
    assert!(world.sh(&format!("curl -si {url}")).contains("content-security-policy: default-src 'none'"));
}

#[test]
fn an_agents_token_decides_nothing_and_gets_refusals_whole() {
    let world = shop();
    world.configure("[land]\napprovals = 1\n");
    let [_, api, token, agents] = entrance(&world);
    let call = |token: &str, name: &str, input: Value| {
        let mut curl = world.command("curl");
        Ran::of(curl.args([
            "-s",
            "-H",
            &format!("authorization: Bearer {token}"),
            "-d",
            &input.to_string(),
            &format!("{api}/{name}"),
        ]))
    };
    let started = call(
        &agents,
        "start_run",
        json!({"task": "Fix it", "agent_command": FIX, "quick": true, "tier": "ship", "cap": "9999"}),
    );
    assert!(started.json()["caps"]["usd"].as_u64().unwrap() < 9_999_000_000, "{started}");
    let run = json!({"run": started.id()});
    call(&agents, "wait_for_run", run.clone()).has("/decision/kind", "ship");
    for (name, input) in [
        ("ship", &run),
        ("approve", &run),
        ("resume_run", &run),
        ("answer", &json!({"id": run["run"], "answer": "allow"})),
    ] {
        call(&agents, name, input.clone()).says("only a person can decide");
    }
    call(&token, "ship", run.clone());
    call(&agents, "wait_for_run", run.clone()).has("/phase", "done");
    call(&agents, "review_proposal", json!({"run": run["run"], "approves": true, "note": "Fine"}))
        .says("cannot approve its own");
    call(&agents, "land", run.clone()).has("/unmet/0/requirement", "approvals").says("remedy");
    call(&token, "approve", run.clone());
    assert_eq!(call(&agents, "land", run).json()["landed"], world.sh("git rev-parse main"));
}

#[test]
fn a_stream_resumes_from_a_number_and_misses_nothing() {
    let world = shop();
    let [_, api, token, _] = entrance(&world);
    world.sh(r#"for n in $(seq 520); do echo '{"hook_event_name": "StopFailure", "session_id": "s'$n'"}' | "$OSTLER" hook claude; done"#);
    let stream = world
        .try_sh(&format!("curl -sN -m 3 -H 'authorization: Bearer {token}' -H 'last-event-id: 7' {api}/events"))
        .stdout;
    let numbers: Vec<u64> = stream.lines().filter_map(|line| line.strip_prefix("id: ")?.parse().ok()).collect();
    let last = world.ostler(&["ops", "--json", "--limit", "1"]).json()[0]["seq"].as_u64().unwrap();
    assert!(last >= 520 && numbers.into_iter().eq(8..=last));
}

#[test]
fn the_official_mcp_client_drives_a_run_and_a_proposal_to_their_landings() {
    let world = shop();
    client(&world, "mcp.cjs", &[FIX]);
    assert_eq!(world.sh("sh tests/run.sh >/dev/null && cat own.txt"), "Own work");
}

#[test]
fn chromium_starts_a_run_approves_its_tests_comments_lands_and_undoes() {
    with_loopback_only(|| {
        let model = Model::answering(|_| Step::say("Hello"));
        let mut world = shop();
        world.connect("ANTHROPIC", &model);
        let before = world.sh("git rev-parse main");
        let [url, ..] = entrance(&world);
        let paid = ask("ANTHROPIC", json!({"model": "claude-sonnet-5-5", "max_tokens": 100, "messages": []}));
        let build = format!(
            "if grep -q 'price.sh:.*Say why'; then echo '# Percent means of a hundred' >>price.sh; fi; {FIX}; {paid}"
        );
        let mut outsider = Outsider::start(&world);
        client(&world, "cockpit.cjs", &[&url, "run", &staged(&add_test("half", 50, 500), &build, APPROVE)]);
        assert_eq!((world.sh("git rev-parse main"), operations(&world, "landed").len()), (before, 1));

        world.quick(FIX, &[]).exits(0);
        outsider.hook("UserPromptSubmit", json!({"prompt": "Upgrade the build scripts"}));
        outsider.ask("npm install <img src=x onerror=alert(1)>");
        next_item(&world);
        client(&world, "cockpit.cjs", &[&url, "permission"]);
        assert!(outsider.outcome().contains("\"allow\""));
    });
}

#[test]
fn chromium_authorises_a_plan_picks_a_winner_and_starts_a_swarm() {
    with_loopback_only(|| {
        use crate::{bakeoffs::bakeoff, governed, swarms};
        let world = shop();
        let [url, ..] = entrance(&world);
        world.run(&governed::cast(&[]), &["--tier", "governed", "--same-provider", "Scripts have none"]).exits(3);
        client(&world, "cockpit.cjs", &[&url, "governed"]);
        let scripts = [CHEAT, FIX, &format!("{FIX}; echo two >>notes.txt")];
        bakeoff(&world, &scripts, &["--quick", "--pick", "manual", "--score", "wc -l <notes.txt", "--land"]).exits(3);
        client(&world, "cockpit.cjs", &[&url, "bakeoff"]);
        assert_eq!(world.read("notes.txt"), "one\ntwo\n");
        let list = swarms::lanes(&[
            ("schema", "touch schema", &[]),
            ("parser", "exit 1 # <img src=x onerror=alert(1)>", &[]),
            ("api", "touch api", &["schema"]),
            ("a-name-that-is-much-too-long", "touch docs", &["api", "parser"]),
        ]);
        world.write("../wishes.md", "# Add invoices");
        let script =
            format!("if [ $OSTLER_STAGE = split ]; then {}; else {}; fi", governed::write_plan(&list), swarms::OBEY);
        world.ostler(&["swarm", "../wishes.md", "--quick", "--agent-cmd", &script]).exits(3);
        client(&world, "cockpit.cjs", &[&url, "swarm"]);
    });
}
