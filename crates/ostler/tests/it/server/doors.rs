//! The command line, the recorder, MCP and a browser, against a server.

use ostler_testkit::with_loopback_only;

use super::Team;
use crate::interfaces::client;
use crate::{CHEAT, FIX, RESULT, shop, tool_call};

const LOGIN: &str = "echo $GH_ENTERPRISE_TOKEN | ostler login $URL --ca ../host/tls/certificate.pem";

#[test]
fn after_a_login_a_run_goes_from_an_issue_to_a_merge() {
    let mut team = Team::start(shop(), "");
    team.sh("git config --global --unset credential.helper");
    ["SSL_CERT_FILE", "GIT_SSL_CAINFO"].iter().for_each(|name| drop(team.world.environment.remove(*name)));
    team.try_sh("echo $GH_ENTERPRISE_TOKEN | ostler login $URL").exits(1).says("--ca");
    team.try_sh("echo ost_wrong | ostler login $URL --ca $CURL_CA_BUNDLE").exits(1).says("unknown");
    team.sh(&format!("{LOGIN} && ostler init --repo shop && ostler init --repo dev/shop && git push -q ostler main"));
    assert_eq!(team.sh("git remote; stat -c %a ../state/server.json"), "ostler\n600");
    assert_eq!(team.sh("printf 'protocol=https\\nhost=elsewhere.test\\n' | ostler credential get"), "");
    team.api("POST ~/issues", r#"{"title": "Fix the discount"}"#).exits(0);
    team.configure("remote = \"ostler\"\n");
    let agent = format!("{FIX}; env >seen");
    let run = team
        .ostler(&["run", "--issue", "1", "--pr", "--land", "--quick", "--json", "--agent-cmd", &agent])
        .exits(0)
        .has("/pull_request/state", "merged");
    assert!(!team.sh("git show ostler/main:seen").contains("ost_"));
    team.api("GET ~/commits/main/evidence", "")
        .has("/intent", "#1")
        .has("/trusted", true)
        .has("/commit", run.json()["landed"].clone());
    team.ostler(&["pr", "show", "2"]).exits(0).says("merged").says("red to green");
    team.ostler(&["logout"]).exits(0);
    team.ostler(&["repo", "list"]).exits(2).says("not logged in");
}

#[test]
fn a_recorder_sends_its_session_once_and_payloads_only_by_choice() {
    let mut team = Team::with_shop();
    team.sh(LOGIN);
    let import = |team: &Team, calls: usize, conversation: &str| {
        let lines: String = (0..calls).map(|number| tool_call(number, "ls", &"private words ".repeat(100))).collect();
        team.write("../stream", &(lines + RESULT).replace("c1", conversation));
        team.ostler(&["record", "import", "../stream", "--json"]).exits(0).json()
    };
    let (first, sessions) = (import(&team, 3, "c1"), "GET ~/sessions");
    let path = format!("~/sessions/dev.{}", first["session"].as_str().unwrap());
    team.ostler(&["record", "push"]).exits(0);
    team.api(sessions, "").has("/0/events", first["events"].clone()).has("/0/tool_calls", 3).has("/0/state", "closed");
    assert!(!team.api(&format!("GET {path}/events"), "").exits(0).stdout.contains("private words"));

    team.commit(&[("ostler.toml", "[record]\npayloads = \"full\"\n")]);
    team.signal("TERM");
    let long = import(&team, 2000, "c2");
    team.serve();
    let sent = team.ostler(&["record", "push", "--json"]).exits(0).has("/events", long["events"].clone()).json();
    let path = format!("~/sessions/{}", sent["session"].as_str().unwrap());
    team.api(&format!("GET {path}/events"), "").says("private words");
    team.api(&format!("GET {path}/verify"), "").has("/ok", true).has("/events", long["events"].clone());

    let leak = format!(r#"{{"events": [{{"payload": "It is {}"}}], "after": 0}}"#, team.environment["ADMIN"]);
    team.api("POST ~/sessions/raw/events", &leak).has("/events", 1);
    team.api("POST ~/sessions/raw/events", &leak).has("/events", 1);
    team.api("POST ~/sessions/raw/events", &leak.replace(": 0", ": 5")).says("gap");
    team.api_with("REVIEWER", "POST ~/sessions/dev.raw/events", &leak).has("/session", "reviewer.dev.raw");
    team.api("GET ~/sessions/dev.raw/events", "").has("/0/payload", "It is [redacted]");
}

#[test]
fn the_official_mcp_client_opens_and_merges_a_pull_request_as_an_agent() {
    let team = Team::with_shop();
    team.sh(&format!("{LOGIN}; git checkout -qb fix && {FIX} && git commit -qam Fix && git push -q origin fix"));
    client(&team, "mcp.cjs", &["--server"]);
    team.api("GET ~/pulls/2", "").has("/merged_by/agent", "mcp");
}

#[test]
fn chromium_signs_in_reviews_merges_and_stops() {
    with_loopback_only(|| {
        let team = Team::with_shop();
        team.operate("org member dev reviewer --role admin").exits(0);
        team.write("../floor.toml", "[land]\napprovals = 1\n");
        team.operate("org set dev --policy ../floor.toml").exits(0);
        team.api(
            "POST ~/issues",
            r#"{"title": "Ten percent off takes all of it", "body": "<img src=x onerror=alert(1)>"}"#,
        )
        .exits(0);
        [("bend-the-test", CHEAT), ("divide-by-100", FIX)]
            .iter()
            .for_each(|(branch, edit)| drop(team.verdict(&team.propose(branch, edit))));
        let token = team.operate("token create --user reviewer --scope repo:admin,org:admin").exits(0).stdout;
        client(&team, "cockpit.cjs", &[&format!("{}/dev/shop", team.url), "team", token.trim()]);
        team.api("GET ~/pulls/3", "").has("/merged_by/login", "reviewer");
        team.sh("curl -sf -c ../cookies -d token=$ADMIN $URL/login && ! grep $ADMIN ../cookies");
        let forged = |headers: &str| {
            team.sh(&format!(
                "curl -s -o /dev/null -w '%{{http_code}}' -X DELETE -b ../cookies {headers} $URL/api/v3/orgs/dev/stop"
            ))
        };
        assert_eq!(
            ["-H 'origin: https://elsewhere.test'", "", "-H \"origin: $URL\""].map(forged),
            ["403", "403", "204"]
        );
    });
}
