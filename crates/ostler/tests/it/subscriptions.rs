//! Logins and agents' reports. A vendor's sign-in cannot be had offline, so here a script stands in for Claude Code,
//! with its credential file, its stream and its transcript.

use ostler_testkit::{Model, Step, eventually};

use crate::*;

const PRELUDE: &str = r#"#!/bin/sh
login=~/.claude/.credentials.json
[ "$1" != auth ] || { echo token-0 >$login; exit; }
reply() {
    mkdir -p ~/.claude/projects/p
    echo "{\"message\":{\"id\":\"$1\",\"model\":\"dear\",\"usage\":{\"input_tokens\":10,\"output_tokens\":$2}}}" >>~/.claude/projects/p/s.jsonl
}
result() { echo "{\"type\":\"result\",\"subtype\":\"success\",\"is_error\":${2:-false},\"result\":\"$1\"}"; }
"#;

fn signed_in(behaviour: &str) -> World {
    let mut world = checked_by("test ! -e ~/.claude");
    world.write("../agents/claude", &format!("{PRELUDE}{behaviour}"));
    world.put_on_path(&world.root.join("agents"));
    world.configure("stall = \"2s\"\n[prices.dear]\ninput = 0\noutput = 1000\n");
    world.ostler(&["login", "--agent", "claude"]).exits(0);
    world
}

const RUN: [&str; 4] = ["run", "fix", "--quick", "--json"];

#[test]
fn parallel_runs_do_not_spend_one_refresh_token_twice() {
    let refresh = "test ! -e ~/.claude/left || exit 1; old=$(cut -d- -f2 $login); sleep 0.3; echo token-$((old + 1)) >$login.new; mv $login.new $login";
    let world = signed_in(&format!("{refresh}; touch a ~/.claude/left; result done"));
    let ids = [(); 4].map(|()| world.ostler(&[&RUN[..], &["--detach"]].concat()).exits(0).id());
    ids.iter().for_each(|id| drop(world.ostler(&["wait", id, "--json"]).exits(0).has("/caps_soft", true)));
    assert_eq!(world.read("../state/logins/claude/.credentials.json"), "token-4\n");
    world.ostler(&["logout", "--agent", "claude"]).exits(0);
    world.ostler(&RUN).exits(2).says("ostler login --agent claude");
}

#[test]
fn a_login_wins_over_a_key_which_the_agent_then_never_gets() {
    let (mut world, model) = (
        signed_in("test -z \"$ANTHROPIC_API_KEY$ANTHROPIC_BASE_URL\" && touch a && result done"),
        Model::following([Step::say("")]),
    );
    world.connect("ANTHROPIC", &model);
    world.ostler(&RUN).exits(0);
}

#[test]
fn a_repeated_message_counts_once() {
    let world = signed_in("reply a 1; reply a 1; sleep 0.4; reply a 50; touch a; result done");
    world.ostler(&RUN).exits(0).has("/tokens_in", 10).has("/tokens_out", 50).has("/cost_micro_usd", 50_000);
}

#[test]
fn a_soft_cap_stops_an_agent_that_then_hangs_as_over_budget() {
    let world = signed_in("reply a 600; reply b 600; sleep 600");
    world
        .ostler(&[&RUN[..], &["--max-usd", "1"]].concat())
        .exits(3)
        .has("/reason", "usd_cap")
        .has("/cost_estimated", true);
    world.ostler(&["show"]).says("about $1.20 of $1.00 (soft cap)");
}

#[test]
fn a_usage_limit_that_calls_itself_a_success_is_waited_out_and_prose_about_one_is_not() {
    let limited = "touch begun; result \"Claude AI usage limit reached|$(($(date +%s) + 3))\"";
    let world = signed_in(&format!(
        "if [ -e begun ]; then result 'I handled: usage limit reached|4102444800'; else {limited}; fi"
    ));
    let id = world.ostler(&[&RUN[..], &["--detach"]].concat()).exits(0).id();
    eventually("the run waits", || (world.show(&id)["reason"] == "rate_limited").then_some(()));
    world.ostler(&["wait", "--json"]).exits(0).has("/attempts", 1).has("/sessions/1", format!("{id}.2"));
}

#[test]
fn an_agent_that_reports_and_never_exits_is_verified() {
    let world = signed_in("touch a; result done; result 'a spurious error' true; sleep 600");
    world.configure("");
    world.ostler(&RUN).exits(0);
    assert!(world.logs().contains("result completed") && world.logs().contains("a spurious error"));
}

#[test]
fn silence_is_a_stall_unless_a_tool_is_at_work() {
    let call =
        r#"echo '{"type":"assistant","message":{"content":[{"type":"tool_use","id":"t","name":"Bash","input":{}}]}}'"#;
    let world = signed_in(&format!("if [ -e begun ]; then {call}; fi; touch begun; sleep 600"));
    world.ostler(&[&RUN[..], &["--max-time", "7s"]].concat()).exits(3).has("/reason", "stalled");
    world.ostler(&["resume", "--json"]).exits(3).has("/reason", "time_cap");
    assert!(world.logs().contains("Bash (unresolved)"));
}
