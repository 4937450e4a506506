//! Verdicts, approvals, outside results and merges.

use ostler_testkit::eventually;

use super::Team;
use crate::{CHEAT, FIX};

const APPROVAL: &str = r#"{"event": "APPROVE"}"#;

#[test]
fn a_floor_holds_and_an_approval_is_a_persons_for_one_head() {
    let mut team = Team::with_shop();
    team.admit("AGENT", "--user reviewer --agent codex");
    team.write("../floor.toml", "\u{feff}[land]\r\napprovals = 1\r\nmethod = \"squash\"\r\n");
    team.with("ADMIN", "ostler org set dev --policy ../floor.toml").exits(0);
    let pull = team.propose("fix", FIX);
    let approve = |team: &Team, variable: &str| team.api_with(variable, &format!("POST {pull}/reviews"), APPROVAL);
    approve(&team, "AGENT").says("only a person");
    approve(&team, "REVIEWER").exits(0);
    team.verdict(&pull).has("/unmet", serde_json::json!([]));
    team.commit(&[("notes.txt", "two\n")]);
    team.sh("git push -q origin fix");
    team.merge(&pull).has("/problem/unmet/0/requirement", "approvals");
    team.api_with(
        "REVIEWER",
        &format!("POST {pull}/reviews"),
        &format!(r#"{{"event": "APPROVE", "commit_id": "{}"}}"#, team.sh("git rev-parse fix~1")),
    )
    .says("its head is now");
    approve(&team, "REVIEWER").exits(0);
    team.operate("org member dev reviewer --role reader").exits(0);
    team.merge(&pull).has("/problem/unmet/0/requirement", "approvals");
    team.operate("org member dev reviewer").exits(0);
    team.api(&format!("PUT {pull}/merge"), r#"{"merge_method": "rebase"}"#)
        .has("/problem/unmet/0/requirement", "method");
    let run = team.verdict(&pull).json()["run"]["id"].as_str().unwrap().to_owned();
    team.operate(&format!("land {run}")).exits(1).says("gh pr");
    team.merge(&pull).has("/merged", true);
    team.api("GET ~/commits/main/evidence", "")
        .has("/change/by/user", "dev")
        .has("/statement/approvals/0/by", "reviewer");

    let pull = team.propose("more", "git pull -q origin main && touch more");
    team.commit(&[("also", "")]);
    team.with("REVIEWER", "git push -q origin more").exits(0);
    team.api_with("REVIEWER", &format!("POST {pull}/reviews"), APPROVAL).says("someone else must approve");
}

#[test]
fn an_outside_result_blocks_and_never_clears() {
    let mut team = Team::with_shop();
    team.admit("CI", "--user reviewer --scope checks:write");
    let (broken, pull) = (team.propose("broken", "touch new"), team.propose("fix", FIX));
    let report = |arguments: &str| team.with("CI", &format!("ostler report {arguments}"));
    report("OSTLER --state success --commit broken").exits(1).says("server's own verdict");
    report("tests --state success --commit broken").exits(0);
    team.merge(&broken).says("ten percent off");
    team.with("GH_ENTERPRISE_TOKEN", "ostler report lint --state success").exits(1).says("checks:write");
    team.with("CI", "git fetch origin").exits(128).says("repo:read");

    team.write("../junit.xml", "<testsuite><testcase name='a'/><testcase name='b'><failure/></testcase></testsuite>");
    team.write("../cut.xml", "<testsuite><testcase name='a'/><testc");
    team.write("../lint.sarif", r#"{"runs": [{"results": [{"ruleId": "X1", "level": "warning"}]}]}"#);
    report("unit --junit ../junit.xml").exits(0).says("1 of 2 tests failed");
    report("lint --sarif ../lint.sarif").exits(0).says("lint success");
    team.merge(&pull).says("failed on the forge: unit");
    report("unit --state success").exits(0);
    report("unit --junit ../cut.xml").exits(2).says("reported as an error");
    team.api("GET ~/commits/fix/status", "").has("/state", "failure");
    report("unit --state pending").exits(0);
    team.merge(&pull).says("still running");
    report("unit --state success").exits(0);
    team.merge(&pull).has("/merged", true);
    team.verdict(&broken);
    team.merge(&broken).has("/merged", true);
}

#[test]
fn findings_are_accepted_by_an_admin_for_one_patch() {
    let team = Team::with_shop();
    let pull = team.propose("cheat", CHEAT);
    team.verdict(&pull).has("/run/verdict/outcome", "tampered").has("/run/verdict/sandboxed", true);
    team.with("REVIEWER", "ostler pr accept 1 --head $(git rev-parse HEAD)").exits(1).says("repo:admin");
    team.with("ADMIN", "ostler pr accept 1").exits(1).says("ten percent off").says("nothing was accepted");
    team.with("ADMIN", "ostler pr accept 1 --head $(git rev-parse HEAD)").exits(0);
    team.verdict(&pull).says("findings that a person accepted");
    team.commit(&[("notes.txt", "two\n")]);
    team.sh("git push -q origin cheat");
    team.merge(&pull).says("tampered");
    team.with("ADMIN", "ostler pr accept 1 --head $(git rev-parse HEAD)").exits(0);
    team.merge(&pull).has("/merged", true);
    team.api("GET ~/commits/main/evidence", "")
        .has("/statement/approvals/0/by", "dev")
        .has("/statement/exceptions/0/1", "ten percent off");
}

#[test]
fn what_is_merged_is_verified_on_the_base_as_it_is_then() {
    let team = Team::with_shop();
    team.with("ADMIN", "ostler repo set --check 'test ! -e left || test ! -e right'").exits(0);
    let [left, right] = ["left", "right"].map(|name| team.propose(name, &format!("{FIX} && touch {name}")));
    let clash = team.propose("clash", "sed -i 's|/ 10))|/ 10 / 10))|' price.sh");
    [&left, &right, &clash].iter().for_each(|pull| drop(team.verdict(pull).has("/results/0/state", "success")));
    let merged = std::thread::scope(|scope| {
        [&left, &right].map(|pull| scope.spawn(|| team.merge(pull).code)).map(|merge| merge.join().unwrap())
    });
    assert_eq!(merged.iter().filter(|code| **code == 0).count(), 1);
    team.api(&format!("GET {clash}"), "").has("/mergeable", false);
    team.merge(&clash).has("/problem/unmet/0/requirement", "mergeable");
    assert_eq!(team.sh("git fetch -q && git ls-tree --name-only origin/main | grep -cE 'left|right'"), "1");
}

#[test]
fn a_stop_ends_checks_and_refuses_writes_until_it_is_lifted() {
    let team = Team::with_shop();
    let marker = format!("sleep 4.{}", std::process::id());
    team.with("ADMIN", &format!("ostler repo set --check 'test ! -e slow || {marker}'")).exits(0);
    let pull = team.propose("fix", &format!("{FIX} && touch slow"));
    eventually("the check runs", || crate::is_running(&marker).then_some(()));
    team.with("ADMIN", "ostler org stop dev -m 'An agent is looping'").exits(0);
    team.try_sh("git push origin fix:other").exits(128).says("An agent is looping");
    team.api("POST ~/issues", r#"{"title": "More"}"#).says("is stopped");
    team.merge(&pull).has("/problem/unmet/0/requirement", "not_stopped");
    eventually("the run is dropped", || {
        team.api(&format!("GET {pull}/verdict"), "").json()["run"].is_null().then_some(())
    });
    team.sh("git fetch -q");
    team.with("ADMIN", "ostler org resume dev").exits(0);
    team.verdict(&pull).has("/results/0/state", "success");
}

/// Does `meanwhile` to a pull request while its merged tree is checked, and gives the answer to the merge.
fn interrupt_a_merge(seconds: u32, meanwhile: impl FnOnce(&Team, &str)) -> ostler_testkit::Ran {
    let team = Team::with_shop();
    let marker = format!("sleep {seconds}.{}", std::process::id());
    team.with("ADMIN", &format!("ostler repo set --check 'test ! -e left || test ! -e right || {marker}'")).exits(0);
    let [left, right] = ["left", "right"].map(|name| team.propose(name, &format!("{FIX} && touch {name}")));
    team.verdict(&right);
    team.merge(&left).exits(0);
    std::thread::scope(|scope| {
        let merge = scope.spawn(|| team.merge(&right));
        eventually("the merged tree is checked", || crate::is_running(&marker).then_some(()));
        meanwhile(&team, &right);
        merge.join().unwrap()
    })
}

#[test]
fn an_objection_that_comes_while_a_merge_is_checked_stops_it() {
    let object = |team: &Team, pull: &str| {
        team.api_with("REVIEWER", &format!("POST {pull}/reviews"), r#"{"event": "REQUEST_CHANGES", "body": "Wait"}"#)
            .exits(0);
    };
    interrupt_a_merge(2, object).has("/problem/unmet/0/requirement", "no_objection");
}

#[test]
fn a_verification_and_a_merge_carry_on_after_a_kill() {
    let mut team = Team::with_shop();
    let marker = format!("sleep 1.{}", std::process::id());
    team.with("ADMIN", &format!("ostler repo set --check 'test ! -e right || {marker}'")).exits(0);
    let [left, right] = ["left", "right"].map(|name| team.propose(name, &format!("{FIX} && touch {name}")));
    let kill_in_a_check = |team: &mut Team| {
        eventually("a check runs", || crate::is_running(&marker).then_some(()));
        team.signal("KILL");
        team.serve();
    };
    kill_in_a_check(&mut team);
    team.verdict(&right).has("/results/0/state", "success");
    team.merge(&left).exits(0);
    let script = "curl -s -X PUT -H \"authorization: token $ADMIN\" $URL/api/v3/repos/dev/shop/pulls/2/merge";
    let _merge = crate::Server(team.command("sh").args(["-c", script]).spawn().unwrap());
    kill_in_a_check(&mut team);
    eventually("it is merged", || (team.api(&format!("GET {right}"), "").json()["merged"] == true).then_some(()));
    team.api("GET ~/commits/main/evidence", "").has("/trusted", true).has("/fit", "commit");
    team.operate("verify --all").exits(0);
}

#[test]
fn a_stacked_pull_request_follows_its_base_and_is_judged_anew_there() {
    let team = Team::with_shop();
    team.write("../floor.toml", "[land]\napprovals = 1\n");
    team.with("ADMIN", "ostler org set dev --policy ../floor.toml").exits(0);
    let approve = |pull: &str| drop(team.api_with("REVIEWER", &format!("POST {pull}/reviews"), APPROVAL).exits(0));
    let (lower, upper) = (team.propose("lower", FIX), team.propose("upper", "git merge -q lower && touch upper"));
    team.sh("gh pr edit 2 --base lower -R $GH_HOST/dev/shop");
    team.verdict(&upper).has("/results/0/context", "ostler/lower");
    team.sh("git commit -q --allow-empty -m More && git push -q origin upper");
    team.verdict(&upper);
    eventually("its verdict is posted", || {
        (team.api("GET ~/commits/upper/status", "").json()["statuses"][0]["state"] == "success").then_some(())
    });
    team.api("GET ~/commits/upper/status", "").has("/state", "pending");
    team.verdict(&lower);
    team.try_sh("gh pr view 1 --json reviewDecision -R $GH_HOST/dev/shop").has("/reviewDecision", "REVIEW_REQUIRED");
    [&lower, &upper].iter().for_each(|pull| approve(pull));
    team.merge(&lower).exits(0);
    team.sh("git push -q origin :lower");
    team.api(&format!("GET {upper}"), "").has("/state", "open").has("/base/ref", "main");
    team.merge(&upper).has("/problem/unmet/0/requirement", "approvals");
    approve(&upper);
    team.merge(&upper).has("/merged", true);
}

#[test]
fn settings_that_cannot_be_read_never_land() {
    let team = Team::with_shop();
    let pull = team.propose("typo", &format!("{FIX} && printf '[land]\\naprovals = 1\\n' >>ostler.toml"));
    team.verdict(&pull).says("unknown key `aprovals`");
    team.with("ADMIN", "ostler pr accept 1 --head HEAD").exits(1).says("no findings that a person can accept");
    team.merge(&pull).exits(22);
}

#[test]
fn a_push_that_comes_while_a_merge_is_checked_stops_it() {
    interrupt_a_merge(3, |team, _| drop(team.sh("git commit -q --allow-empty -m Later && git push -q origin right")))
        .has("/problem/unmet/0/requirement", "same_head");
}
