//! Tokens, roles, quotas, and what every route keeps from strangers.

use ostler_testkit::{Ran, eventually, with_loopback_only};
use serde_json::{Value, json};

use super::Team;
use crate::FIX;

const SCOPES: [&str; 6] = ["repo:read", "repo:write", "repo:admin", "checks:write", "org:admin", "metrics:read"];
/// Only those who may see the shop may see this.
const MARK: &str = "confidential";

/// A shop with something of each kind in it.
fn furnished() -> Team {
    let team = Team::with_shop();
    team.write("../host/config.toml", "[server]\nprivate_hosts = [\"127.0.0.1:1\"]\n");
    team.verdict(&team.propose(MARK, &format!("{FIX} && echo {MARK} >README")));
    team.api("POST ~/issues/1/comments", &format!(r#"{{"body": "{MARK}"}}"#)).exits(0);
    team.api("POST ~/sessions/one/events", &format!(r#"{{"events": [{{"payload": "{MARK}"}}]}}"#)).exits(0);
    team.api_with("ADMIN", "PATCH ~", &format!(r#"{{"description": "{MARK}"}}"#)).exits(0);
    eventually("the verdict is logged", || {
        team.audit("status").iter().any(|entry| entry["detail"]["state"] == "success").then_some(())
    });
    team
}

/// A value that the schema allows, and that names something real where it can.
fn example(name: &str, schema: &Value, all: &Value) -> Value {
    if let Some(reference) = schema["$ref"].as_str() {
        return example(name, all.pointer(&reference[1..]).unwrap(), all);
    }
    let required = schema["required"].as_array().into_iter().flatten().map(|field| field.as_str().unwrap());
    match (schema["type"].as_str(), name) {
        _ if schema["enum"].is_array() => schema["enum"][0].clone(),
        (Some("object"), _) => {
            required.map(|field| (field.to_owned(), example(field, &schema["properties"][field], all))).collect()
        }
        (Some("array"), _) => json!([example(name, &schema["items"], all)]),
        (Some("integer"), _) => json!(1),
        (_, "owner" | "org" | "admin") => json!("dev"),
        (_, "repo") => json!("shop"),
        (_, "ref" | "head") => json!(MARK),
        (_, "user") => json!("reviewer"),
        (_, "session") => json!("dev.one"),
        _ => json!("main"),
    }
}

/// Each has a method, a path, a body, and the scope that it needs.
fn requests(team: &Team) -> Vec<(String, String, String, Option<String>)> {
    let (all, mut requests) = (team.api("GET openapi.json", "").exits(0).json(), Vec::new());
    for (path, methods) in all["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let fill = |path: String, it: &Value| {
                let name = it["name"].as_str().unwrap();
                path.replace(&format!("{{{name}}}"), example(name, &it["schema"], &all).to_string().trim_matches('"'))
            };
            let path = operation["parameters"]
                .as_array()
                .unwrap()
                .iter()
                .fold(path.clone(), fill)
                .replace("/git/refs/", "/git/refs/heads/");
            let body = operation
                .pointer("/requestBody/content/application~1json/schema")
                .map(|schema| example("", schema, &all).to_string());
            requests.push((
                method.to_uppercase(),
                path,
                body.unwrap_or_default(),
                operation["security"][0]["token"][0].as_str().map(Into::into),
            ));
        }
    }
    let others = [
        "GET /dev/shop.git/info/refs?service=git-upload-pack repo:read",
        "POST /dev/shop.git/git-upload-pack repo:read",
        "GET /dev/shop.git/info/refs?service=git-receive-pack repo:write",
        "POST /dev/shop/git-receive-pack repo:write",
        "GET /api/v3/repos/dev/shop/events?after=0 repo:read",
        "GET /metrics metrics:read",
    ];
    let pages = [
        "",
        "dev",
        "dev/shop",
        "dev/shop/issues",
        "dev/shop/pulls",
        "dev/shop/issues/1",
        "dev/shop/pull/1",
        "dev/shop/commit/main",
    ];
    for line in others.map(String::from).into_iter().chain(pages.map(|page| format!("GET /{page} repo:read"))) {
        let [method, path, scope] = Vec::from_iter(line.split(' '))[..] else { unreachable!() };
        requests.push((method.into(), path.into(), String::new(), Some(scope.into())));
    }
    requests
}

fn send(team: &Team, token: Option<&str>, method: &str, path: &str, body: &str) -> (u16, String) {
    let mut curl = team.command("curl");
    curl.args(["-s", "-m", "20", "-w", "\n%{http_code}", "-X", method, "-d", body, &format!("{}{path}", team.url)]);
    let reply = Ran::of(curl.args(
        token.iter().flat_map(|token| ["-H".into(), format!("authorization: Bearer {}", team.environment[*token])]),
    ))
    .stdout;
    reply.rsplit_once('\n').map(|(text, status)| (status.parse().unwrap(), text.into())).unwrap()
}

/// All that is the shop's.
fn holdings(team: &Team) -> String {
    team.operate("org audit dev").stdout + &team.sh("git ls-remote origin") + &team.api("GET ~/sessions", "").stdout
}

#[test]
fn no_route_leaks_or_writes_for_no_token_a_narrow_token_or_a_strangers() {
    let mut team = furnished();
    team.admit("STRANGER", "--user stranger --scope repo:admin,checks:write,org:admin");
    team.admit("READER", "--user reader --scope repo:admin,checks:write,org:admin");
    team.operate("org member dev reader --role reader").exits(0);
    // The widest token that still lacks each scope.
    for (index, scope) in SCOPES.iter().enumerate() {
        let others = SCOPES
            .iter()
            .enumerate()
            .filter(|(at, _)| *at != index && !(index..3).contains(at))
            .map(|(_, scope)| *scope);
        team.admit(&scope.replace(':', "_"), &format!("--user dev --scope {}", Vec::from_iter(others).join(",")));
    }
    let (requests, before) = (requests(&team), holdings(&team));
    assert!(requests.len() > 70);
    for (method, path, body, scope) in &requests {
        let refuses = |token: Option<&str>, statuses: &[u16]| {
            let (status, text) = send(&team, token, method, path, body);
            assert!(
                statuses.contains(&status) && !text.replace(path, "").contains(MARK),
                "{method} {path} with {token:?}: {status} {text}"
            );
        };
        refuses(None, &[401]);
        scope.iter().for_each(|scope| refuses(Some(&scope.replace(':', "_")), &[403]));
        refuses(Some("STRANGER"), if path.contains("/dev") { &[404] } else { &[200, 201, 403, 404] });
        if path.contains("/dev") && scope.as_deref() != Some("repo:read") {
            refuses(Some("READER"), &[403]);
        }
        if path.contains("/dev") {
            let [there, absent] = ["/dev", "/nobody"]
                .map(|owner| send(&team, Some("STRANGER"), method, &path.replacen("/dev", owner, 1), body));
            assert_eq!(
                there.1.split("data-seq").next(),
                absent.1.split("data-seq").next(),
                "{path} tells that it exists"
            );
        }
    }

    let schema = send(
        &team,
        Some("STRANGER"),
        "POST",
        "/api/graphql",
        r#"{"query": "{__type(name: \"Mutation\") {fields {name args {type {ofType {inputFields {name type {kind}}}}}}}}"}"#,
    );
    let mutation = |field: &Value| {
        let fields = field["args"][0]["type"]["ofType"]["inputFields"].as_array().unwrap().iter();
        let given = fields.filter_map(|it| match it["name"].as_str().unwrap() {
            "ownerId" => Some("ownerId: \"U:dev\"".into()),
            "event" => Some("event: COMMENT, body: \"x\"".into()),
            name if name.to_lowercase().ends_with("id") && it["type"]["kind"] == "NON_NULL" => {
                Some(format!("{name}: \"T:dev/shop:1\""))
            }
            name => (it["type"]["kind"] == "NON_NULL").then(|| format!("{name}: \"main\"")),
        });
        format!(
            "mutation {{{}(input: {{{}}}) {{clientMutationId}}}}",
            field["name"].as_str().unwrap(),
            Vec::from_iter(given).join(", ")
        )
    };
    let mutations = Vec::from_iter(
        serde_json::from_str::<Value>(&schema.1).unwrap()["data"]["__type"]["fields"]
            .as_array()
            .unwrap()
            .iter()
            .map(mutation),
    );
    let reads = [
        r#"{repository(owner: "dev", name: "shop") {description}}"#,
        r#"{node(id: "T:dev/shop:1") {... on PullRequest {title}}}"#,
        r#"{repositoryOwner(login: "dev") {repositories {nodes {description}}}}"#,
        r#"{search(type: ISSUE, query: "repo:dev/shop") {nodes {... on PullRequest {title}}}}"#,
    ];
    let ask = |token, query: &str| send(&team, token, "POST", "/api/graphql", &json!({"query": query}).to_string());
    for query in mutations.iter().map(String::as_str).chain(reads) {
        let is_read = reads.contains(&query);
        assert!(!is_read || ask(Some("READER"), query).1.contains(MARK), "{query}");
        assert_eq!(ask(None, query).0, 401);
        for (token, refusal) in [
            ("STRANGER", "not yours to see"),
            (if is_read { "repo_read" } else { "repo_write" }, "needs a token with the scope"),
        ] {
            let text = ask(Some(token), query).1;
            assert!(text.contains(refusal) && !text.contains(MARK), "{query} with {token}: {text}");
        }
    }
    assert_eq!(holdings(&team), before);
}

#[test]
fn schemathesis_finds_no_server_error() {
    with_loopback_only(|| {
        let team = furnished();
        let names = "owner = 'dev'\norg = 'dev'\nrepo = 'shop'\nnumber = 1\n";
        team.write("../schemathesis.toml", &format!("[parameters]\n{names}"));
        team.sh("ostler openapi --server >../api.json");
        // A stop would turn every later write away unread, and a revoked token every later request.
        let script = "cd .. && schemathesis run api.json --url $URL --tls-verify $SSL_CERT_FILE -H \"authorization: Bearer $ADMIN\" --seed 1 \
            --checks not_a_server_error --max-examples 20 --phases coverage,fuzzing --exclude-operation-id stop_org --suppress-health-check all";
        team.try_sh(script).exits(0).says(" passed");
        team.operate("verify --all --json").has("/chains_ok", true);
    });
}

#[test]
fn a_token_is_hashed_expires_and_gives_no_more_than_it_has() {
    let mut team = Team::with_shop();
    assert_eq!(team.try_sh("grep -rqaF -D skip \"$ADMIN\" ../host").code, 1);
    team.admit("BRIEF", "--user dev --expires 1s");
    eventually("it expires", || team.api_with("BRIEF", "GET user", "").stdout.contains("has expired").then_some(()));
    let create =
        |team: &Team, variable: &str, flags: &str| team.with(variable, &format!("ostler token create --json {flags}"));
    create(&team, "REVIEWER", "--scope repo:admin").exits(1).says("repo:admin");
    create(&team, "REVIEWER", "--user dev").exits(1).says("operator");
    team.operate("token create --user bot --agent claude --scope repo:admin").exits(2);
    team.operate("token create --user api").exits(2).says("cannot name");
    let child = create(&team, "REVIEWER", "--agent claude --expires 5y").exits(0).has("/user", "reviewer").json();
    team.world.set("CHILD", child["token"].as_str().unwrap());
    create(&team, "CHILD", "").exits(1).says("only a person");
    let parent = team.api_with("REVIEWER", "GET user", "").has("/token/expires_at", child["expires_at"].clone()).json();

    let script = "curl -sN -H \"authorization: token $CHILD\" \"$URL/api/v3/repos/dev/shop/events?after=0\" >../events";
    let mut stream = crate::Server(team.command("sh").args(["-c", script]).spawn().unwrap());
    team.api("POST ~/issues", r#"{"title": "News"}"#).exits(0);
    eventually("it is streamed", || team.try_sh("cat ../events").stdout.contains("issues.opened").then_some(()));
    team.operate(&format!("token revoke {}", parent["token"]["id"])).exits(0);
    eventually("the stream ends", || stream.0.try_wait().unwrap());
    team.api_with("CHILD", "GET ~", "").says("revoked");
}

#[test]
fn quotas_hold_and_only_the_operator_raises_them() {
    let team = Team::with_shop();
    team.operate("org set dev --max-repos 1 --max-git-mib 1 --max-daily-mib 1").exits(0);
    team.with("ADMIN", "ostler org set dev --max-repos 9").exits(1).says("operator");
    team.api("POST user/repos", r#"{"name": "second"}"#).says("quota of 1 repositories");
    team.try_sh(
        "git checkout -qb big; head -c 3000000 /dev/urandom >big; git add big; git commit -qm Big; git push origin big",
    )
    .exits(1)
    .says("maximum allowed size");
    let comment = || team.api("POST ~/issues", &json!({"title": "Long", "body": "a".repeat(100_000)}).to_string());
    assert_eq!(std::iter::repeat_with(comment).take(12).filter(|ran| ran.stdout.contains("quota of 1 MiB")).count(), 2);
    team.operate("org set dev --max-git-mib 10").exits(0);
    team.sh("git push -q origin big");
}

#[test]
fn graphql_refuses_what_is_too_deep_or_too_costly() {
    let team = furnished();
    let ask = |fields: &str| {
        send(
            &team,
            Some("ADMIN"),
            "POST",
            "/api/graphql",
            &json!({"query": format!("{{repository(owner: \"dev\", name: \"shop\") {{{fields}}}}}")}).to_string(),
        )
        .1
    };
    let nested = |step: &str, ends: &str, depth: usize| format!("{}name{}", step.repeat(depth), ends.repeat(depth));
    assert!(ask(&nested("pullRequest(number: 1) {repository {", "}}", 12)).contains("20 deep"));
    assert!(ask("issues(first: 101) {totalCount}").contains("100 items"));
    (0..12).for_each(|_| drop(team.api("POST ~/issues", r#"{"title": "More"}"#)));
    assert!(ask(&nested("issues {nodes {repository {", "}}}", 6)).contains("costs more than"));
    assert!(!ask(&nested("issues {nodes {repository {", "}}}", 2)).contains("errors"));
}
