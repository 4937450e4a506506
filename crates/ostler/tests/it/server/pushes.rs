//! What a push may do, and what it leaves on record.

use super::Team;

/// In two parts, so that this file holds none.
fn secret() -> String {
    ["ghp_", "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"].concat()
}

#[test]
fn a_secret_is_refused_by_its_file_and_line_even_where_a_later_commit_removes_it() {
    let team = Team::with_shop();
    team.sh("git checkout -qb side");
    team.commit(&[("conf/my settings.py", &format!("one = 1\ntoken = '{}'\n", secret()))]);
    team.commit(&[("conf/my settings.py", "one = 1\n")]);
    let refused = team.try_sh("git push origin side").exits(1).says("conf/my settings.py:2 holds a GitHub token");
    assert!(!refused.stderr.contains(&secret()));
    team.api(&format!("GET ~/commits/{}", team.sh("git rev-parse side")), "").says("no such commit");
    team.try_sh("git push origin side:refs/tags/v1").exits(1).says("adds a secret");
    team.try_sh("git push -o allow-secrets origin side").exits(1).says("repo:admin");
    team.with("ADMIN", "git push -o allow-secrets origin side").exits(0);
    assert_eq!([team.audit("push_refused").len(), team.audit("secrets_allowed").len()], [3, 1]);
}

#[test]
fn a_protected_branch_moves_only_by_a_merge() {
    let team = Team::with_shop();
    team.with("ADMIN", "ostler repo set --protect 'release/*'").exits(0);
    team.commit(&[("notes.txt", "two\n")]);
    for refspec in [
        "main",
        "+main",
        ":main",
        "main:release/1",
        "main:refs/pull/1/head",
        "main:refs/notes/ostler-server",
        "main:refs/replace/x",
    ] {
        team.with("ADMIN", &format!("git push origin {refspec}")).exits(1).says("rejected");
    }
    team.api("DELETE ~/git/refs/heads/main", "").says("protected");
    team.sh("git push -q origin main~1:refs/heads/release/1 main:side && git push -q origin :side");
    team.try_sh("git push origin main:release/1").exits(1).says("protected");
    assert_eq!(team.sh("git ls-remote origin | cut -f1 | uniq"), team.sh("git rev-parse main~1"));
    assert_eq!(team.audit("push").len(), 4);
}

#[test]
fn each_commit_gets_one_record_and_is_never_rebound() {
    let mut team = Team::hosting(crate::shop().on_sqlite(), "");
    team.admit("AGENT", "--user reviewer --agent claude --model opus");
    ["One", "Two"]
        .iter()
        .for_each(|title| drop(team.api("POST ~/issues", &format!(r#"{{"title": "{title}"}}"#)).exits(0)));
    team.sh("git checkout -qb side; git commit -q --allow-empty -m Bound -m 'Ostler-Intent: #1'; for n in $(seq 120); do git commit -q --allow-empty -m $n; done");
    team.with("AGENT", "git push origin side side:twin").exits(0);
    team.sh("git push -q origin :side :twin && git push -q origin side");
    let count =
        |page: u32| team.api(&format!("GET ~/changes?per_page=100&page={page}"), "").json().as_array().unwrap().len();
    assert_eq!([count(1), count(2)], [100, 22]);
    let bind =
        |revision: &str, issue: u32| team.with("GH_ENTERPRISE_TOKEN", &format!("ostler repo bind {revision} {issue}"));
    bind("side~120", 2).exits(1).says("never rebound");
    bind("side", 9).exits(1).says("no #9");
    bind("side", 2).exits(0);
    bind("side", 2).exits(0);
    bind("side", 1).exits(1).says("bound to #2");
    team.api("GET ~/commits/side/evidence", "")
        .has("/intent_title", "Two")
        .has("/change/by/model", "opus")
        .has("/trusted", true);
    team.operate("verify --all").exits(0);

    let database = rusqlite::Connection::open(team.root.join("host/ostler.db")).unwrap();
    database
        .execute(
            "UPDATE records SET state = json_set(state, '$.intent', '#1') WHERE kind = 'change' AND tag = '#2'",
            [],
        )
        .unwrap();
    team.api("GET ~/commits/side/evidence", "").has("/trusted", false);
    team.operate("verify --all").exits(1).says("not the one that was signed");
    database.execute("DELETE FROM records WHERE kind = 'change' AND tag = '#2'", []).unwrap();
    team.operate("verify --all").exits(1).says("the log has 122, and 121 are stored");
}

#[test]
fn a_push_fails_where_its_gate_cannot_run() {
    let team = Team::with_shop();
    team.commit(&[("notes.txt", "two\n")]);
    team.try_sh("chmod -x ../host/hosted/hooks/pre-receive; git push origin main").exits(128);
    team.try_sh(
        "chmod +x ../host/hosted/hooks/pre-receive; mv ../host/daemon.sock ../host/aside; git push origin main:side",
    )
    .exits(1);
    assert_eq!(team.sh("git ls-remote origin | cut -f1 | uniq"), team.sh("git rev-parse main~1"));
}

#[test]
fn a_secret_is_found_beside_a_placeholder_at_the_end_of_a_long_line_and_in_a_tag() {
    let team = Team::with_shop();
    let placeholder = format!("ghp_{}", "x".repeat(36));
    for (branch, line) in [
        ("beside", format!("{placeholder} {}", secret())),
        ("long", format!("{} {}", "word ".repeat(500_000), secret())),
    ] {
        team.sh(&format!("git checkout -qb {branch} main"));
        team.commit(&[("file", &line)]);
        team.try_sh(&format!("git push origin {branch}")).exits(1).says("file:1 holds a GitHub token");
    }
    team.try_sh(&format!("git tag -am {} v1 main && git push origin v1", secret())).exits(1).says("adds a secret");
}

#[test]
fn a_trailer_that_names_no_issue_binds_nothing() {
    let team = Team::with_shop();
    team.api("POST ~/issues", r#"{"title": "One"}"#).exits(0);
    team.sh("git commit -q --allow-empty -m Slip -m 'Ostler-Intent: #11' && git push -q origin main:side");
    team.with("GH_ENTERPRISE_TOKEN", "ostler repo bind HEAD 1").exits(0);
}
