//! The signed statement of a change, and the ways from a commit or a line to its record.

use ostler_testkit::{Model, Ran, Step, World};
use serde_json::json;

use crate::{APPROVE, CHEAT, FIX, RESULT, add_test, ask, shop, staged, tool_call};

/// Runs a command in a fresh clone, with a state folder of its own and a PATH on which nothing could start a daemon.
fn in_clone(world: &World, command: &str) -> Ran {
    let ran = world.try_sh(&format!(
        "\"$OSTLER\" key export >../key.pem && rm -rf ../clone && git clone -q --no-local . ../clone && cd ../clone
         git fetch -q origin refs/notes/ostler:refs/notes/ostler && git remote remove origin
         OSTLER_HOME=$PWD/../elsewhere \"$OSTLER\" {command}"
    ));
    assert!(!world.root.join("elsewhere").exists());
    ran
}

#[test]
fn a_landed_change_verifies_in_a_fresh_clone_and_with_cosign() {
    let (mut world, model) = (shop(), Model::following([Step::say("ok")]));
    world.connect("ANTHROPIC", &model);
    let build = format!(
        "{}; {FIX}; git commit -qam 'Fix it' -m 'Ostler-Run: forged'",
        ask("ANTHROPIC", json!({"model": "claude-sonnet-4-5", "max_tokens": 10}))
    );
    let id =
        world.run(&staged(&add_test("half", 50, 500), &build, APPROVE), &["--tier", "ship", "--land"]).exits(3).id();
    world.ostler(&["approve"]).exits(3);
    let run = world.ostler(&["ship", "--json"]).exits(0).json();
    assert_eq!(
        world.sh("git log -2 --format='%(trailers:key=Ostler-Run,valueonly,separator=%x2C)'"),
        format!("{id}\n{id}")
    );

    let verified = in_clone(&world, "verify HEAD --key ../key.pem --json")
        .exits(0)
        .has("/ok", true)
        .has("/partial", true)
        .has("/fit", "commit");
    let statement = &verified.json()["statement"];
    assert_eq!(statement["tree"], world.sh("git rev-parse HEAD^{tree}"));
    assert_eq!(
        (&statement["cost_micro_usd"], &statement["models"]),
        (&run["cost_micro_usd"], &json!(["claude-sonnet-4-5"]))
    );
    assert_eq!(statement["approvals"], json!([{"of": "tests", "by": "Test"}, {"of": "ship", "by": "Test"}]));
    assert_eq!((&statement["intent"]["text"], statement["sessions"].as_array().unwrap().len()), (&json!(null), 3));
    in_clone(&world, "verify HEAD").exits(1).says("which is not trusted");
    in_clone(&world, "verify HEAD~2 --key ../key.pem").exits(1).says("no signed statement");
    in_clone(&world, "evidence").exits(0).says("NOT CHECKED").says("Fix the discount");
    world.ostler(&["verify", "HEAD", "--json"]).exits(0).has("/partial", false).has("/covered/1/state", "closed");

    let cosign = |blob: &str| {
        world.try_sh(&format!(
            "\"$OSTLER\" evidence HEAD --envelope >../envelope.json; git cat-file commit {blob} >../blob; cd ..
             cosign verify-blob-attestation --key key.pem --insecure-ignore-tlog --type urn:ostler:change:1 --signature envelope.json blob"
        ))
    };
    cosign("HEAD").exits(0).says("Verified OK");
    cosign("HEAD~").exits(1);

    let session = format!("{id}.2");
    let events = world.ostler(&["record", "show", &session, "--events", "--json"]).json();
    let kinds: Vec<_> = events.as_array().unwrap().iter().map(|event| event["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["message", "model_call", "commit", "test_result"]);
    world.ostler(&["record", "show", &session, "--json"]).has("/commits/0", run["head"].clone()).has("/checkpoints", 3);
}

#[test]
fn old_keys_verify_after_a_rotation_and_another_key_does_not() {
    let world = shop();
    world.quick(FIX, &["--land"]).exits(0);
    world.sh("\"$OSTLER\" key export >../old.pem; \"$OSTLER\" key rotate; \"$OSTLER\" key export --all | sed 's/$/\r/' >../all.pem");
    world.quick("echo two >notes.txt", &["--land"]).exits(0);
    world.ostler(&["verify", "--all", "--json"]).exits(0).has("/covered/1/state", "closed");
    for (revision, key, code) in [
        ("HEAD~", "old", 0),
        ("HEAD", "old", 1),
        ("HEAD", "key", 0),
        ("HEAD~", "key", 1),
        ("HEAD~", "all", 0),
        ("HEAD", "all", 0),
    ] {
        in_clone(&world, &format!("verify {revision} --key ../{key}.pem")).exits(code);
    }
    world.ostler(&["verify", "--key", "price.sh"]).exits(2).says("not an Ed25519 public key");
}

#[test]
fn a_squash_with_its_branch_deleted_still_leads_to_the_record() {
    let world = shop();
    let id = world.quick(&format!("{FIX}; git commit -qam One; echo new >new.txt"), &[]).exits(0).id();
    let squash = |before: &str, after: &str| {
        world.sh(&format!("git reset -q --hard start; {before}\ngit merge -q --squash kept; {after}"));
        in_clone(&world, "verify HEAD --key ../key.pem --json")
    };
    world.sh(&format!("git tag start; git update-ref refs/kept ostler/{id}; git branch -qD ostler/{id}"));
    let (moved, reworded) = ("echo two >notes.txt; git commit -qam Other", "git commit -qm 'No trailer'");
    squash("", reworded).exits(0).has("/fit", "squash").has("/statement/run", &*id);
    squash(moved, reworded).exits(0).has("/fit", "patch");
    world.sh("git reset -q --hard HEAD~; git cherry-pick start..kept");
    in_clone(&world, "verify HEAD --key ../key.pem --json").exits(0).has("/fit", "patch");
    squash("", "echo ' ' >>price.sh; git commit -qa --no-edit")
        .exits(1)
        .has("/fit", "differs")
        .has("/statement/run", &*id);
    // A note that is copied to another commit vouches for nothing.
    world.sh("git commit -q --amend -m Mine; git notes --ref ostler copy kept HEAD");
    in_clone(&world, "verify HEAD --key ../key.pem").exits(1).says("is not the change that was verified");
}

#[test]
fn a_persons_commits_get_no_attribution_from_a_squash() {
    let world = shop();
    world.sh(
        "git tag start; echo mine >>notes.txt; git commit -qam First; echo also >>notes.txt; git commit -qam Second",
    );
    let agent = format!("{FIX}; git commit -qam One; echo agent >>notes.txt; git commit -qam Two; echo new >new.txt");
    let id = world.quick(&agent, &[]).exits(0).id();
    let why = |place: &str| world.ostler(&["why", place, "--json"]).exits(0);
    world.sh(&format!("git merge -q --squash ostler/{id}; git commit -q --no-edit"));
    ["HEAD~", "HEAD~2"]
        .into_iter()
        .for_each(|mine| drop(world.ostler(&["evidence", mine]).exits(1).says("has no record")));
    why("notes.txt:3").has("/record", json!(null));
    why("notes.txt:4").has("/record/run", &*id).has("/record/statement/verdict/outcome", "verified");
    // All five in one commit.
    world.sh("git reset -q --soft start; git commit -qm All");
    why("notes.txt:3").has("/record", json!(null));
    why("notes.txt:4").has("/record/fit", "tree").has("/record/task", "Fix the discount");
    world.sh(&format!("git reset -q --hard ostler/{id}~3; git merge -q --squash ostler/{id}; echo late >>notes.txt; git commit -qa --no-edit"));
    why("notes.txt:4").has("/record/fit", "differs");
    why("notes.txt:5").has("/record", json!(null));
}

#[test]
fn exceptions_are_in_the_statement() {
    let world = shop();
    world.quick(CHEAT, &[]).exits(3);
    world.ostler(&["approve"]).exits(0);
    let id = world.ostler(&["show", "--json"]).id();
    world
        .ostler(&["evidence", &id, "--json"])
        .exits(0)
        .has("/statement/approvals/0/of", "exceptions")
        .has("/statement/exceptions/0/0", "test_changed")
        .has("/trusted", true);
}

#[test]
fn why_leads_from_a_line_to_the_calls_and_a_plain_commit_leads_both_ways() {
    let world = shop();
    let (edit, commit) = (tool_call(1, "sed -i s/one/two/ notes.txt", ""), tool_call(3, "git commit -qam Edit", ""));
    let (asked, answered) = commit.split_once('\n').unwrap();
    world.write("../before", &format!("{edit}{}{asked}\n", tool_call(2, "cat other-notes.txt", "")));
    world.write("../after", &format!("{answered}{RESULT}"));
    world.sh("git commit -q --allow-empty -m Plan --trailer 'Ostler-Intent: ticket-7'");
    world.sh("\"$OSTLER\" record wrap -- sh -c 'cat ../before; sed -i s/one/two/ notes.txt; git commit -qam Edit; cat ../after'");
    let (head, session) = (world.sh("git rev-parse HEAD"), world.ostler(&["record", "show", "--json"]).json());
    assert_eq!((&session["commits"], &session["intent"]), (&json!([head]), &json!("ticket-7")));
    let why = world
        .ostler(&["why", "notes.txt:1", "--json"])
        .exits(0)
        .has("/record/intent", "ticket-7")
        .has("/tool_calls/0/event", 2);
    assert_eq!(why.json()["tool_calls"].as_array().unwrap().len(), 1);
    world.ostler(&["verify", "HEAD"]).exits(1).says("no signed statement");

    let id = session["session"].as_str().unwrap();
    world.sh(&format!("echo more >>notes.txt; git commit -qam More --trailer 'Ostler-Session: {id}'"));
    world.ostler(&["evidence", "--json"]).exits(0).has("/sessions/0/session", id).has("/statement", json!(null));
    world.ostler(&["record", "show", "--json"]).has("/commits/1", world.sh("git rev-parse HEAD"));
    world.ostler(&["record", "list", "--intent", "ticket-7", "--json"]).has("/0/session", id);
    world.ostler(&["why", "notes.txt:9"]).exits(2).says("only 2 lines");
}

#[test]
fn operations_are_filtered_and_paged() {
    let world = shop();
    let first = world.quick(&format!("{FIX}; mkdir -p a/b; touch a/b/c"), &["--land"]).exits(0).id();
    let ops = |flags: &[&str]| {
        world.ostler(&[&["ops", "--json"], flags].concat()).exits(0).json().as_array().unwrap().clone()
    };
    let (all, page) = (ops(&[]), ops(&["--limit", "5"]));
    let second = world.quick("echo two >notes.txt", &[]).exits(0).id();
    assert_eq!([page.clone(), ops(&["--before", &page[4]["seq"].to_string()])].concat(), all);
    assert_eq!(ops(&["--run", &first]), all);
    let runs =
        |flags: &[&str]| ops(flags).iter().map(|row| row["run"].as_str().unwrap().to_owned()).collect::<Vec<_>>();
    assert_eq!(runs(&["--actor", "person", "--verb", "created", "--since", "1h"]), [second.clone(), first.clone()]);
    assert_eq!(
        [runs(&["--path", "./a/b/"]), runs(&["--path", "notes.txt"]), runs(&["--path", "notes"])].concat(),
        [first.clone(), first, second],
        "a landed change is attested when verified and when landed"
    );
    assert!(ops(&["--until", "1h"]).is_empty() && ops(&["--since", "2999-01-01"]).is_empty());
}

#[test]
fn a_secret_in_a_task_or_a_message_reaches_the_agent_and_not_the_record() {
    let mut world = shop();
    world.set("DEPLOY_TOKEN", "made-up-Zq81-value");
    let agent = format!("grep -q made-up-Zq81 && {FIX}");
    world.ostler(&["run", "Use made-up-Zq81-value", "--quick", "--tier", "ship", "--agent-cmd", &agent]).exits(3);
    world.ostler(&["reject", "-m", "Again with made-up-Zq81-value"]).exits(3);
    world.ostler(&["ship"]).exits(0);
    let id = world.ostler(&["show", "--json"]).id();
    let shown = world.sh(&format!(
        "\"$OSTLER\" ops --json; \"$OSTLER\" logs --full; \"$OSTLER\" evidence {id} --json; git log --all"
    ));
    assert!(shown.contains("Again with [redacted]") && !shown.contains("Zq81"), "{shown}");
    assert!(!world.state_holds("Zq81-value"));
    world.configure("[record]\non_secret = \"refuse\"\n");
    world.ostler(&["run", "Use made-up-Zq81-value", "--agent-cmd", "true"]).exits(1).says("holds a secret");
}
