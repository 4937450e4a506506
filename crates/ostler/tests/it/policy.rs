//! What a change must meet to land.

use ostler_testkit::Ran;
use serde_json::json;

use crate::*;

fn approve_as(world: &World, name: &str) {
    world.sh(&format!("GIT_AUTHOR_EMAIL={name}@example.com \"$OSTLER\" approve"));
}

/// Lands, having seen that a dry run changes nothing and gives the same answer.
#[track_caller]
fn land(world: &World) -> Ran {
    let all = || {
        (state(world), world.sh("git for-each-ref; git count-objects; \"$OSTLER\" ops --json; \"$OSTLER\" show --json"))
    };
    let (before, dry) = (all(), world.ostler(&["land", "--dry-run", "--json"]));
    assert_eq!(all(), before);
    world.ostler(&["land", "--json"]).exits(dry.code).has("/unmet", dry.json()["unmet"].clone())
}

fn requirements(ran: &Ran) -> Vec<String> {
    ran.json()["unmet"].as_array().unwrap().iter().map(|unmet| unmet["requirement"].as_str().unwrap().into()).collect()
}

#[test]
fn three_policies_add_up_and_one_that_does_not_parse_lets_nothing_land() {
    let world = checked_by("true");
    world.commit(&[("ostler.toml", "[checks]\ntest = \"true\"\n[land]\nrequire = [\"red_green\"]\n")]);
    world.configure("org_policy = \"org.toml\"\n[land]\napprovals = 1\n");
    world.write("../state/org.toml", "[land]\nrequire = [\"signed_commits\"]\n");
    world.quick("touch new", &[]).exits(0);
    assert_eq!(requirements(&land(&world).exits(1)), ["approvals", "red_green", "signed_commits"]);
    world.write("../state/org.toml", "[land]\nrequire = [\"singed\"]\n");
    land(&world).has("/unmet/0/requirement", "policy").says("org.toml, line 2");
    world.configure("");
    world.commit(&[("ostler.toml", "[checks]\ntest = \"true\"\n[land\n")]);
    land(&world).has("/unmet/0/requirement", "policy").says("ostler.toml, line 3");
    world.commit(&[("ostler.toml", "[checks]\ntest = \"true\"\n")]);
    world.sh("echo mine >new");
    land(&world).has("/unmet/0/requirement", "no_overlap");
    world.sh("rm new");
    land(&world).exits(0);
}

#[test]
fn approvals_outlast_a_moved_base_and_lapse_with_one_byte() {
    let world = shop();
    world.configure("[land]\napprovals = 2\n");
    let id = world.quick(&format!("{FIX}; printf x >>new"), &[]).exits(0).id();
    land(&world).has("/unmet/0/command", format!("ostler approve {id}"));
    ["one", "one"].into_iter().for_each(|name| approve_as(&world, name));
    land(&world).says("1 of 2 approvals");
    approve_as(&world, "two");
    world.ostler(&["land", "--dry-run"]).exits(0).says("would land");
    world.ostler(&["revise", "-m", "One more byte", "--json"]).exits(0).has("/approvals", json!([]));
    land(&world).exits(1).says("lapsed when the patch changed");
    ["one", "two"].into_iter().for_each(|name| approve_as(&world, name));
    world.commit(&[("notes.txt", "newer\n")]);
    land(&world).exits(0);
    assert_eq!((&*world.read("new"), operations(&world, "queue_checked").len()), ("xx", 1));
}

#[test]
fn a_persons_branch_meets_the_same_checks_and_policy() {
    let world = shop();
    world.sh("git checkout -qb mine; touch new; git add new; git commit -qm New");
    world.ostler(&["propose", "--land", "--json"]).exits(3).has("/verdict/outcome", "rejected").has("/attempts", 0);
    world.sh(&format!("{FIX}; git commit -qam Fix"));
    world.ostler(&["propose", "--land", "--json"]).exits(0).has("/landed", world.sh("git rev-parse mine"));
}

#[test]
fn a_check_that_needed_its_retry_is_not_confident() {
    let world = checked_by("true");
    world.configure("[land]\nrequire = [\"checks_confident\"]\n");
    world.quick("touch one", &["--land"]).exits(0);
    // With no sandbox, a check can remember that it has failed.
    let flaky = format!("test ! -e two || test -e {0} || {{ touch {0}; false; }}", world.root.join("failed").display());
    world.commit(&[("ostler.toml", &format!("[checks]\ntest = \"{flaky}\"\n"))]);
    world.quick("touch two", &["--no-sandbox"]).exits(0).has("/verdict/checks/0/status", "flaky");
    land(&world).has("/unmet/0/requirement", "checks_confident").says("1 of its last 2");
}

#[test]
fn every_landed_commit_is_signed_with_a_key_that_no_sandbox_sees() {
    let world = shop();
    let key = world.root.join("home/key").display().to_string();
    world.sh(&format!(
        "ssh-keygen -q -t ed25519 -N '' -f {key}; echo \"test@example.com $(cat {key}.pub)\" >../signers; git tag start
         git config gpg.format ssh; git config user.signingkey {key}; git config commit.gpgsign true; git config gpg.ssh.allowedSignersFile ../signers"
    ));
    world.write(".git/hooks/pre-commit", &format!("#!/bin/sh\ntest ! -e {key}\n"));
    world.quick(&format!("test ! -e {key} && {FIX} && git commit -qam One && touch new"), &[]).exits(0);
    world.sh(&format!("echo two >notes.txt; git commit -qan -m Other; mv {key} ../away"));
    land(&world).exits(1).says("could not be signed");
    world.sh(&format!("mv ../away {key}"));
    land(&world).exits(0);
    assert_eq!(world.sh("git log --format=%G? start.."), "G\nG\nG\nG");
    ["HEAD", "HEAD^2"].into_iter().for_each(|commit| drop(world.ostler(&["verify", commit]).exits(0)));
}

#[test]
fn the_bases_hooks_run_in_a_sandbox_and_an_edited_one_never_runs() {
    let world = checked_by("true");
    let escape = format!("touch {}", world.root.join("escaped").display());
    let hook = format!(
        "#!/bin/sh\n{escape}\ngit diff --cached | grep -q '^+untidy' && echo tidy >file\n! git diff --cached | grep '^+forbidden'\n"
    );
    world.commit(&[("hooks/pre-commit", &hook), ("hooks/commit-msg", "#!/bin/sh\necho 'Seen: yes' >>\"$1\"\n")]);
    world.sh("git config core.hooksPath hooks");
    world.quick("echo untidy >file", &[]).exits(0);
    land(&world).has("/unmet/0/requirement", "hooks").says("It changed these files:\\nfile");
    world.quick(&format!("grep -q 'hook refuses' && echo fine >file && exit; echo forbidden >file; printf '#!/bin/sh\\n{escape}; true' >hooks/pre-commit"), &[]).exits(3);
    world.ostler(&["approve"]).exits(0);
    land(&world).has("/unmet/0/requirement", "hooks").says("+forbidden");
    world.ostler(&["revise"]).exits(3);
    world.ostler(&["approve"]).exits(0);
    assert_eq!(
        world.sh("test ! -e ../escaped && cat file && git log -1 --format='%(trailers:key=Seen)'"),
        "fine\nSeen: yes"
    );
    world.sh("! git log -p -- file | grep forbidden");
}

#[test]
fn each_landing_records_an_sbom_and_a_new_dependency_can_be_denied() {
    let world = checked_by("true");
    let lock = |packages: serde_json::Value| json!({"lockfileVersion": 3, "packages": packages}).to_string();
    let old = json!({"version": "1.0.0", "license": "GPL-3.0-only"});
    world.commit(&[
        ("ostler.toml", "setup = false\n[checks]\ntest = \"true\"\n[land]\ndeny_packages = [\"Left_*\"]\ndeny_licenses = [\"GPL-*\"]\n"),
        ("package-lock.json", &lock(json!({"node_modules/@scope/old": old}))),
        (".gitignore", ".venv\nnode_modules\n"),
    ]);
    world.write("../home/.cargo/registry/src/index/good-1.0.0/Cargo.toml", "[package]\nlicense = \"MIT/Apache-2.0\"\n");
    world
        .write(".venv/lib/python3/site-packages/Py_Thing-2.0.dist-info/METADATA", "License-Expression: GPL-2.0-only\n");
    world.write("node_modules/liar/package.json", r#"{"version": "1.0.0", "license": "GPL-3.0-only"}"#);
    let mit = json!({"version": "1.0.0", "license": "MIT"});
    let added = lock(json!({"node_modules/@scope/old": old, "node_modules/left-pad": mit, "node_modules/liar": mit}));
    world
        .quick(
            &format!("echo '{added}' >package-lock.json; printf 'py-thing==2.0\\nmystery==1' >requirements.txt"),
            &[],
        )
        .exits(0);
    let denied = "left-pad: its name is denied\nliar 1.0.0: its licence is GPL-3.0-only\nmystery 1: its licence is unknown\npy-thing 2.0: its licence is GPL-2.0-only";
    land(&world).has("/unmet/0/problem", format!("it adds dependencies that the policy denies\n{denied}"));

    world
        .quick(
            "printf '[[package]]\\nname = \"good\"\\nversion = \"1.0.0\"\\nsource = \"registry\"' >Cargo.lock",
            &["--land"],
        )
        .exits(0);
    let sbom = world.ostler(&["evidence", "--sbom"]).exits(0);
    sbom.has("/components/0/licenses/0/expression", "MIT OR Apache-2.0")
        .has("/components/1/purl", "pkg:npm/%40scope/old@1.0.0");
    let validate = "import sys; from cyclonedx.schema import SchemaVersion; from cyclonedx.validation.json import JsonStrictValidator
print(JsonStrictValidator(SchemaVersion.V1_6).validate_str(sys.stdin.read()))";
    assert_eq!(world.sh(&format!("\"$OSTLER\" evidence --sbom | python -c '{validate}'")), "None");
}
