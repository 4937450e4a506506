//! Whatever dies, the work, the decisions and the truth remain.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use ostler_testkit::{Model, Step, eventually};
use serde_json::json;

use crate::*;

#[test]
fn a_killed_daemon_leaves_no_process_and_its_run_resumes_with_unsaved_files() {
    let world = checked_by("true");
    let id =
        world.start("test -e unsaved && exit; echo kept >unsaved; echo ready; exec sleep $((6000+171))", &["--land"]);
    world.await_line(&id, "ready");
    eventually("the agent's child", || is_running("sleep\x006171").then_some(()));
    world.ostler(&["daemon", "run"]).says("already runs");
    world.kill_daemon();
    eventually("no stray process", || (!is_running("sleep\x006171")).then_some(()));
    world.ostler(&["wait", "--json"]).exits(0).has("/attempts", 1);
    assert_eq!(world.read("unsaved"), "kept\n");
}

#[test]
fn an_attached_client_restarts_the_daemon() {
    let world = checked_by("true");
    let script = "test -e unsaved && exit; touch unsaved; echo ready; sleep 600";
    let mut client = world.command(OSTLER);
    let mut client = client
        .args(["run", "Edit", "--quick", "--land", "--agent-cmd", script])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually("the agent", || world.ostler(&["show", "--json"]).stdout.contains("\"ready\"").then_some(()));
    world.kill_daemon();
    assert!(client.wait().unwrap().success() && world.repo.join("unsaved").exists());
}

#[test]
fn pending_decisions_outlive_the_daemon() {
    let world = shop();
    let script = staged(&add_test("a quarter off", 25, 750), FIX, APPROVE);
    world.run(&script, &["--tier", "ship", "--land"]).exits(3);
    for (decision, answer) in [("tests", "approve"), ("ship", "ship")] {
        world.kill_daemon();
        world.ostler(&["wait", "--json"]).exits(3).has("/decision/kind", decision);
        world.ostler(&[answer]);
        world.ostler(&["wait"]);
    }
    world.ostler(&["wait", "--json"]).exits(0).has("/attempts", 1);
    assert!(world.read("tests/run.sh").contains("a quarter off"));
}

#[test]
fn after_a_restart_keys_come_from_the_next_command_or_the_key_command() {
    for has_key_command in [false, true] {
        let (mut world, model) = (checked_by("true"), Model::following([Step::say("")]));
        world.connect("ANTHROPIC", &model);
        world.write("../vault", World::KEY);
        world.configure(&if has_key_command {
            format!("key_command = 'cat {}/vault'", world.root.display())
        } else {
            String::new()
        });
        let request = ask("ANTHROPIC", json!({"model": "claude-sonnet-5", "max_tokens": 10}));
        let id =
            world.start(&format!("test -e unsaved || {{ touch unsaved; echo ready; sleep 600; }}; {request}"), &[]);
        world.await_line(&id, "ready");
        world.kill_daemon();
        let keyless = world.try_sh("env -u ANTHROPIC_API_KEY -u ANTHROPIC_BASE_URL \"$OSTLER\" wait --json");
        if has_key_command {
            keyless.exits(0);
        } else {
            keyless.exits(3).has("/reason", "needs_key");
            world.ostler(&["wait"]).exits(0);
        }
        assert!(model.received().len() == 1 && !world.state_holds(World::KEY));
    }
}

#[test]
fn install_writes_a_user_service() {
    let world = checked_by("true");
    world.ostler(&["daemon", "install", "--json"]).exits(0).has("/enabled", false);
    assert!(
        world
            .read("../home/.config/systemd/user/ostler.service")
            .contains(&format!("ExecStart=\"{OSTLER}\" daemon run"))
    );
}

/// The kills are spread over the time that a whole run takes. Each session of the agent adds a numbered line,
/// and prints it once it is written.
#[test]
fn the_daemon_can_be_killed_at_any_instant() {
    let points = std::env::var("KILLS").map_or(12, |points| points.parse().unwrap());
    let world = checked_by("sleep 0.05");
    let script = |run: &str| format!("line=line-{run}-$(date +%N); echo $line >>work; echo $line; sleep 0.05");
    let whole = (0..3).map(|run| {
        let id = world.start(&script(&format!("timed{run}")), &["--land"]);
        let started = Instant::now();
        world.ostler(&["wait", &id]).exits(0);
        started.elapsed()
    });
    let (whole, phases) = (whole.min().unwrap(), &mut std::collections::BTreeMap::new());
    let moves_of_main = || world.sh("git reflog main").lines().count();
    for seed in 0..points {
        let (moves_before, pid) = (moves_of_main(), world.daemon_pid());
        let id = world.start(&script(&seed.to_string()), &["--land"]);
        std::thread::sleep(Duration::mul_f64(whole, fastrand::Rng::with_seed(seed).f64()));
        world.sh(&format!("kill -KILL {pid}"));
        let inspect = "import sqlite3, sys, json; db = sqlite3.connect(sys.argv[1]); assert db.execute('pragma integrity_check').fetchall() == [('ok',)]\n\
            run = json.loads(db.execute('select state from runs where id = ?', sys.argv[2:]).fetchone()[0]); print(run['phase'], run['landing'] == 'pending')";
        let found = match &world.postgres {
            Some(postgres) => postgres.sql(&format!("SELECT state::json ->> 'phase' FROM runs WHERE id = '{id}'")),
            None => {
                ostler_testkit::Ran::of(world.command("python3").args(["-c", inspect, "../state/ostler.db", &id]))
                    .exits(0)
                    .stdout
            }
        };
        *phases.entry(found.trim().to_owned()).or_insert(0) += 1;

        let run = world.ostler(&["wait", &id, "--json"]).exits(0).has("/attempts", 1);
        run.has("/landed", world.sh("git rev-parse HEAD"));
        let (logs, landed) = (world.logs(), world.read("work"));
        let mut printed = logs
            .split(|letter: char| !letter.is_alphanumeric() && letter != '-')
            .filter(|word| word.starts_with(&format!("line-{seed}-")));
        assert!(printed.all(|line| landed.matches(line).count() == 1), "seed {seed}\n{logs}\n{landed}");
        assert!(landed.contains(&format!("line-{seed}-")), "seed {seed}");
        assert_eq!((moves_of_main(), &*world.sh("git status --porcelain")), (moves_before + 1, ""), "seed {seed}");
    }
    println!("killed in (phase, landing): {phases:?}");
}

#[test]
fn tests_edited_after_a_restart_are_the_ones_that_land() {
    let mut world = shop();
    world.run(&staged(&add_test("a quarter off", 25, 751), FIX, APPROVE), &["--tier", "tests", "--land"]).exits(3);
    world.kill_daemon();
    world.set("EDITOR", "sed -i s/751/750/");
    world.ostler(&["approve", "--edit"]).exits(0);
    world.ostler(&["wait"]).exits(0);
    assert!(world.read("tests/run.sh").contains(" 750"));
}

#[test]
fn a_busy_daemon_of_another_version_is_named_with_the_remedy() {
    let world = checked_by("true");
    world.configure("");
    let listener = std::os::unix::net::UnixListener::bind(world.root.join("state/daemon.sock")).unwrap();
    let elder = std::thread::spawn(move || {
        let status = json!({"pid": 1, "version": "0.0.1", "build": "old", "needs_keys": false, "runs_under_way": 1});
        let (mut stream, status) = (listener.accept().unwrap().0, status.to_string());
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{status}", status.len()).unwrap();
    });
    world.ostler(&["list"]).exits(1).says("Ostler 0.0.1").says("ostler daemon stop");
    elder.join().unwrap();
}
