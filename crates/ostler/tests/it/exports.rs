//! What an audit takes away and reads.

use std::process::Stdio;

use ostler_testkit::eventually;

use crate::governed::{accepted, obeyed_of_eight};
use crate::*;

#[test]
fn an_export_holds_the_exact_files_happens_once_and_verifies_elsewhere() {
    let world = shop();
    world.sh("ln -s price.sh link && printf '#!/bin/sh' >'a tool' && chmod +x 'a tool'");
    world.commit(&[(".gitattributes", "notes.txt text eol=crlf\n")]);
    let plain = world.quick(FIX, &[]).exits(0).id();
    world.ostler(&["export", &plain, "../out"]).exits(1).says("not governed");
    let id = accepted(&world);
    world.sh("mkdir ../taken");
    world.ostler(&["export", &id, "../taken"]).exits(1).says("never overwrites");
    world.ostler(&["export", &id, "../absent/out"]).exits(2).says("does not exist");
    assert_eq!(obeyed_of_eight(&world, &format!("export {id} ../out$n")), 1);
    world.sh("mv ../out? ../export");
    world.ostler(&["export", &id, "../again"]).exits(1).says("exported already");
    assert_eq!(
        world.sh("cd ../export; ls; cd payload; test -x 'a tool' && readlink link"),
        "complete.json\ndescriptor.json\npayload\nreceipt.json\nprice.sh"
    );
    assert_eq!(world.read("../export/payload/notes.txt"), "one\n");

    world.sh("\"$OSTLER\" key export >../key.pem");
    let elsewhere =
        |flags: &str| world.try_sh(&format!("cd ..; OSTLER_HOME=$PWD/none \"$OSTLER\" verify copy {flags}"));
    for (harm, words) in [
        ("true", "Nothing was edited. Nothing is missing."),
        ("echo >>payload/price.sh", "payload/price.sh: it is not what was accepted"),
        ("chmod +x payload/notes.txt", "payload/notes.txt: it is not what was accepted"),
        ("ln -sf notes.txt payload/link", "payload/link"),
        ("rm payload/notes.txt", "payload/notes.txt: it is gone"),
        ("touch payload/tests/more", "payload/tests/more: it was added"),
        ("rm complete.json", "not complete"),
        ("echo >>descriptor.json", "not the one that was signed for"),
        ("echo >>receipt.json", "not this receipt's"),
    ] {
        world.sh(&format!("cd ..; rm -rf copy; cp -a export copy; cd copy; {harm}"));
        elsewhere("--key key.pem").says(words).exits((harm != "true").into());
    }
    world.sh("cd ..; rm -rf copy; cp -a export copy");
    elsewhere("").exits(1).says("not trusted");
}

#[test]
fn the_daemon_answers_during_an_export_and_one_that_is_killed_leaves_no_folder() {
    let world = shop();
    world.sh("mkdir many && cd many && seq 6000 | split -l 1 -a 3 && git add . && git commit -qm Many");
    let (id, pid) = (accepted(&world), world.daemon_pid());
    let mut export = world.command(OSTLER).args(["export", &id, "../out"]).stderr(Stdio::null()).spawn().unwrap();
    eventually("the export starts", || world.root.join(format!(".ostler-export-{id}")).exists().then_some(()));
    assert_eq!(world.show(&id)["governed"]["export"]["is_complete"], false);
    world.sh(&format!("kill -KILL {pid}"));
    assert!(!export.wait().unwrap().success() && !world.root.join("out").exists());
    world.ostler(&["export", &id, "../out", "--json"]).exits(0).has("/files", 6005);
    world.ostler(&["verify", "../out"]).exits(0);
    assert!(!world.sh("ls -A ..").contains(".ostler-export"));
}

#[test]
fn diagnostics_come_in_pages_by_id_and_never_by_path() {
    let world = shop();
    let id = accepted(&world);
    (0..10).for_each(|_| drop(world.ostler(&["label", &id, "note", &"é".repeat(500)]).exits(0)));
    let listed = world.ostler(&["inspect", "--json"]).exits(0).json();
    let history = listed.as_array().unwrap().iter().find(|artifact| artifact["kind"] == "history").unwrap();
    let (artifact, mut pages, mut offset) = (history["id"].as_str().unwrap(), Vec::new(), Some(0));
    while let Some(at) = offset {
        let page = world.ostler(&["inspect", &id, artifact, "--offset", &at.to_string(), "--json"]).exits(0).json();
        pages.push(page["text"].as_str().unwrap().to_owned());
        offset = page["next_offset"].as_u64();
    }
    assert!(pages.len() > 1 && pages.iter().all(|page| page.len() <= 8192));
    assert_eq!(ostler_core::sha256(pages.concat()), artifact);
    world.ostler(&["inspect", &id, "../state/signing-key.pem"]).exits(2).says("named by its id");
    world.ostler(&["inspect", &id, artifact, "--offset", "999999"]).exits(2);
    world.ostler(&["label", &id, "later"]).exits(0);
    world.ostler(&["inspect", &id, artifact]).exits(1).says("may have changed");
}

#[test]
fn doctor_inspects_a_store_and_changes_nothing() {
    let world = shop().on_sqlite();
    world.ostler(&["doctor", "--state"]).exits(1).says("there is no store");
    assert!(!world.root.join("state").exists());
    let id = world.start("echo ready; sleep 600", &[]);
    world.await_line(&id, "ready");
    world.kill_daemon();
    let digest = || world.sh("cat ../state/ostler.db ../state/ostler.db-wal | sha256sum");
    let before = digest();
    world.ostler(&["doctor", "--state"]).exits(0).says(&format!("{id} (building)"));
    world.ostler(&["daemon", "status"]).exits(1);
    assert_eq!(digest(), before);
    world.sh("mkdir ../copy && cp ../state/ostler.db* ../state/*.pem ../copy");
    let copy = rusqlite::Connection::open(world.root.join("copy/ostler.db")).unwrap();
    copy.execute_batch("UPDATE runs SET state = '{}'; DELETE FROM operations WHERE seq = 2").unwrap();
    world.ostler(&["doctor", "--state", "../copy"]).exits(1).says("operations: deleted").says("missing field");
}

#[test]
fn labels_and_evals_are_signed() {
    let world = shop().on_sqlite();
    let id = world.quick(FIX, &[]).exits(0).id();
    world.ostler(&["label", &id, "ticket", "A-1\x1b[31m"]).exits(0).says("ticket = A-1, by test@example.com");
    world.ostler(&["eval", &id, "taste", "-1.5", "--json"]).exits(0).has("/marks/1/value", -1.5);
    world
        .ostler(&["eval", &id, "fixed", "--command", "grep -c '/ 100' price.sh"])
        .exits(0)
        .says("fixed = 1, by test@example.com");
    world.ostler(&["eval", &id, "none", "--command", "echo words"]).exits(1).says("not a number");
    world.ostler(&["eval", &id, "none", "nan"]).exits(2);
    world.ostler(&["label", &id, "two words"]).exits(2);
    world.ostler(&["verify", &id]).exits(0);
    let store = rusqlite::Connection::open(world.root.join("state/ostler.db")).unwrap();
    store.execute("UPDATE runs SET state = replace(state, '-1.5', '9.5')", []).unwrap();
    world.ostler(&["verify", &id]).exits(1).says("its mark `taste`");
}
