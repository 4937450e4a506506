//! Agents that hang, linger, or say too much.

use crate::*;

const RESULT: &str = r#"echo '{"type":"result","subtype":"success","is_error":false,"result":"done"}'"#;

/// A stand-in for Claude Code, for behaviour that the real one shows only by accident.
fn as_claude(script: &str, config: &str) -> (World, ostler_testkit::Model) {
    let (mut world, model) = (checked_by("true"), ostler_testkit::Model::following([ostler_testkit::Step::say("")]));
    world.connect("ANTHROPIC", &model);
    world.write("../bin/claude", &format!("#!/bin/sh\ntest \"$1\" = --version && exit\ntouch work\n{script}\n"));
    world.put_on_path(&world.root.join("bin"));
    world.configure(config);
    (world, model)
}

fn run(world: &World, flags: &[&str]) -> ostler_testkit::Ran {
    world.ostler(&[&["run", "Edit", "--quick", "--json", "--agent", "claude"], flags].concat())
}

#[test]
fn an_agent_that_reports_and_never_exits_is_verified() {
    run(&as_claude(&format!("{RESULT}; sleep 600"), "").0, &[]).exits(0);
}

#[test]
fn a_spurious_error_after_a_good_result_is_recorded_and_costs_nothing() {
    let request = ask("ANTHROPIC", serde_json::json!({"model": "claude-sonnet-5", "max_tokens": 500}));
    let error = r#"echo '{"type":"result","subtype":"error_during_execution","is_error":true,"result":"spurious"}'"#;
    let (world, model) = as_claude(&format!("{request}; {RESULT}; {error}; exit 1"), "");
    run(&world, &[]).exits(0).has("/tokens_in", model.billed().0);
    assert!(world.logs().contains("completed") && world.logs().contains("spurious"));
}

#[test]
fn a_silent_agent_stalls_and_can_be_resumed() {
    let world = checked_by("true");
    world.configure("stall = '2s'");
    world
        .quick("test -e work && exit; touch work; sleep 600", &[])
        .exits(3)
        .has("/failure/cause", "stalled")
        .has("/failure/retryable", true);
    world.ostler(&["resume", "--json"]).exits(0).has("/attempts", 1);
}

#[test]
fn a_quiet_tool_call_is_no_stall_and_the_time_cap_still_applies() {
    let call = r#"echo '{"type":"assistant","message":{"id":"m","content":[{"type":"tool_use","id":"t","name":"Bash","input":{}}]}}'"#;
    run(&as_claude(&format!("{call}; sleep 600"), "stall = '2s'").0, &["--max-time", "5s"])
        .exits(3)
        .has("/reason", "time_cap");
}

#[test]
fn a_person_may_edit_and_approve_long_after_both_clocks_would_have_run_out() {
    let mut world = shop();
    world.configure("stall = '4s'");
    world
        .run(
            &staged(&add_test("a quarter off", 25, 751), FIX, APPROVE),
            &["--tier", "tests", "--max-time", "8s", "--land"],
        )
        .exits(3);
    std::thread::sleep(std::time::Duration::from_secs(9));
    world.set("EDITOR", "sed -i s/751/750/");
    world.ostler(&["approve", "--edit"]);
    world.ostler(&["wait", "--json"]).exits(0).has("/attempts", 1);
    assert!(world.read("tests/run.sh").contains(" 750"));
}

#[test]
fn a_flood_an_enormous_line_and_binary_output_neither_fail_the_run_nor_grow_the_daemon() {
    let world = checked_by("true");
    let script = "seq 300000; head -c 300000000 /dev/zero | tr '\\0' x; head -c 5000000 /dev/urandom; echo; echo last words; touch work";
    world.quick(script, &[]).exits(0);
    let peak_kib: u64 =
        world.sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", world.daemon_pid())).parse().unwrap();
    assert!(peak_kib < 120 << 10, "{peak_kib} KiB");
}
