//! The team server, with the real git and gh.

mod access;
mod cluster;
mod doors;
mod keeping;
mod outward;
mod pulls;
mod pushes;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use ostler_testkit::{Ran, World, eventually};
use serde_json::Value;

use crate::{FIX, Server, shop};

/// A server with a state of its own, and a user `dev` who works in the world's repository.
struct Team {
    world: World,
    server: Option<Server>,
    port: u16,
    flags: String,
    url: String,
}

impl Team {
    fn start(world: World, flags: &str) -> Self {
        world.keep_store_in("host");
        let mut team = Self { world, server: None, port: 0, flags: flags.into(), url: String::new() };
        team.serve();
        let world = &mut team.world;
        let certificate = world.root.join("host/tls/certificate.pem").display().to_string();
        ["SSL_CERT_FILE", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE"].iter().for_each(|name| world.set(name, &certificate));
        world.set("GH_HOST", team.url.trim_start_matches("https://"));
        world.set("GH_TELEMETRY", "0");
        world.set("URL", &team.url);
        world.put_on_path(&world.program.with_file_name(""));
        world.sh("git config --global credential.helper '!f() { echo username=token; echo password=$GH_ENTERPRISE_TOKEN; }; f'");
        team.admit("GH_ENTERPRISE_TOKEN", "--user dev");
        team
    }

    /// With the shop pushed to `dev/shop`, and with `$ADMIN` and `$REVIEWER` as more tokens for it.
    fn with_shop() -> Self {
        Self::hosting(shop(), "")
    }

    fn hosting(world: World, flags: &str) -> Self {
        let mut team = Self::start(world, flags);
        team.admit("ADMIN", "--user dev --scope repo:admin,org:admin,checks:write");
        team.admit("REVIEWER", "--user reviewer");
        team.operate("org member dev reviewer").exits(0);
        team.api("POST user/repos", r#"{"name": "shop"}"#).has("/private", true);
        team.sh("git remote add origin $URL/dev/shop.git && git push -qu origin main");
        team
    }

    fn serve(&mut self) {
        let script = format!(
            "exec env OSTLER_HOME=../host \"$OSTLER\" serve --json --listen 127.0.0.1:{} {}",
            self.port, self.flags
        );
        let mut child = self.world.command("sh").args(["-c", &script]).stdout(Stdio::piped()).spawn().unwrap();
        let mut printed = serde_json::Deserializer::from_reader(child.stdout.take().unwrap()).into_iter::<Value>();
        self.server = Some(Server(child));
        self.url = printed.next().expect("the server starts").unwrap()["url"].as_str().unwrap().into();
        self.port = self.url.rsplit(':').next().unwrap().parse().unwrap_or(self.port);
        std::thread::spawn(move || printed.count());
        eventually("the socket is open", || (self.operate("daemon status").code == 0).then_some(()));
    }

    /// Gives its exit status.
    fn signal(&mut self, signal: &str) -> Option<i32> {
        let mut server = self.server.take().unwrap();
        self.sh(&format!("kill -{signal} {}", server.0.id()));
        server.0.wait().unwrap().code()
    }

    /// A command on the server's own machine.
    fn operate(&self, arguments: &str) -> Ran {
        self.try_sh(&format!("OSTLER_HOME=../host \"$OSTLER\" {arguments}"))
    }

    /// Puts a new token in a variable.
    fn admit(&mut self, variable: &str, flags: &str) {
        let token = self.operate(&format!("token create --json {flags}")).exits(0).json();
        self.world.set(variable, token["token"].as_str().unwrap());
    }

    /// Runs a script for which git, gh and ostler all have the token in `variable`.
    fn with(&self, variable: &str, script: &str) -> Ran {
        self.try_sh(&format!(
            "export GH_ENTERPRISE_TOKEN=${variable} OSTLER_TOKEN=${variable} OSTLER_URL=$URL\n{script}"
        ))
    }

    /// `request` is a method and a path, in which `~` is the shop.
    fn api_with(&self, variable: &str, request: &str, body: &str) -> Ran {
        let (method, path) = request.split_once(' ').unwrap();
        let (url, token) =
            (format!("{}/api/v3/{}", self.url, path.replace('~', "repos/dev/shop")), &self.environment[variable]);
        Ran::of(self.command("curl").args([
            "-sS",
            "--fail-with-body",
            "-X",
            method,
            "-H",
            &format!("authorization: token {token}"),
            "-d",
            body,
            &url,
        ]))
    }

    fn api(&self, request: &str, body: &str) -> Ran {
        self.api_with("GH_ENTERPRISE_TOKEN", request, body)
    }

    /// Pushes what `edit` does to main as a new branch, and gives the path of its pull request.
    fn propose(&self, branch: &str, edit: &str) -> String {
        self.sh(&format!("git checkout -qb {branch} main && {edit} && git add -A && git commit -qm {branch} && git push -q origin {branch}"));
        let pull = self
            .api("POST ~/pulls", &format!(r#"{{"title": "{branch}", "head": "{branch}", "base": "main"}}"#))
            .exits(0);
        format!("~/pulls/{}", pull.json()["number"])
    }

    fn verdict(&self, pull: &str) -> Ran {
        eventually("it has a verdict", || {
            Some(self.api(&format!("GET {pull}/verdict"), "").exits(0))
                .filter(|ran| ran.json()["results"][0]["state"] != "pending")
        })
    }

    fn merge(&self, pull: &str) -> Ran {
        self.api(&format!("PUT {pull}/merge"), "")
    }

    fn audit(&self, what: &str) -> Vec<Value> {
        let lines = self.operate("org audit dev").exits(0).stdout;
        lines
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|entry| entry["what"] == what)
            .collect()
    }
}

impl std::ops::Deref for Team {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

/// Reads a request's first lines.
fn read_head(stream: &mut BufReader<TcpStream>) -> Vec<String> {
    stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

/// gh drops the port from a remote's address, and 443 needs root. So this proxy leads every name to `port`.
fn proxy_to(port: u16) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let pipe = |mut from: TcpStream, mut to: TcpStream| {
        std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(std::net::Shutdown::Write)))
    };
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            read_head(&mut BufReader::new(client.try_clone().unwrap()));
            let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            pipe(client.try_clone().unwrap(), server.try_clone().unwrap());
            pipe(server, client);
        }
    });
    address
}

#[test]
fn git_and_gh_go_from_an_empty_server_to_a_refusal_and_a_landing_and_read_the_evidence_after_a_restart() {
    ostler_testkit::with_loopback_only(|| {
        let mut team = Team::start(shop(), "--url https://forge.test");
        // The namespace is the test's own, so the port is free.
        (team.port, _) = (8443, team.signal("TERM"));
        team.serve();
        team.world.set("HTTPS_PROXY", &proxy_to(team.port));
        team.admit("REVIEWER", "--user reviewer");
        team.operate("org member dev reviewer").exits(0);
        team.commit(&[
            ("ostler.toml", "[checks]\ntest = \"sh tests/run.sh\"\n[land]\napprovals = 1\n"),
            ("README.md", "# The shop\n"),
        ]);
        let gh = |team: &Team, arguments: &str| team.try_sh(&format!("gh {arguments}"));

        gh(&team, "auth status").exits(0).says("Logged in to forge.test account dev");
        gh(&team, "repo create dev/shop --private --source . --push --description Prices").exits(0);
        gh(&team, "repo view").exits(0).says("# The shop").says("Prices");
        gh(&team, "repo clone dev/shop ../clone").exits(0);
        gh(&team, "issue create --title 'Ten percent is all of it' --body 'It should be 900'")
            .exits(0)
            .says("/dev/shop/issues/1");
        gh(&team, "issue create --title Unwanted --body No").exits(0);
        gh(&team, "issue comment 1 --body 'On it'").exits(0);
        gh(&team, "issue close 2 --reason 'not planned'").exits(0);
        assert_eq!(gh(&team, "issue list --json number --jq '.[].number'").exits(0).stdout, "1\n");
        gh(&team, "issue view 1").exits(0).says("It should be 900");
        gh(&team, "issue view 1 --comments").exits(0).says("On it");
        gh(&team, "issue view 2 --json stateReason").has("/stateReason", "NOT_PLANNED");

        team.sh(&format!(
            "git checkout -qb fix && {} && git commit -qam Cheat && git push -qu origin fix",
            crate::CHEAT
        ));
        gh(&team, "pr create --draft --title 'Fix the discount' --body 'Fixes #1'").exits(0).says("/dev/shop/pull/3");
        gh(&team, "pr list").exits(0).says("DRAFT");
        gh(&team, "pr diff").exits(0).says("+expect \"ten percent off\"");
        gh(&team, "pr checks --watch --interval 1").exits(1).says("tampered");
        gh(&team, "pr ready").exits(0);
        gh(&team, "pr merge --squash")
            .exits(1)
            .says("ten percent off")
            .says("ostler pr accept 3")
            .says("gh pr review 3 --approve");
        gh(&team, "pr close 3").exits(0);
        gh(&team, "pr view 3").exits(0).says("CLOSED");
        gh(&team, "pr reopen 3").exits(0);

        team.sh(&format!("git reset -q --hard main && {FIX} && git commit -qam 'Divide by 100' -m 'Ostler-Intent: #1' && git push -qf"));
        gh(&team, "pr comment --body 'Honestly, this time'").exits(0);
        gh(&team, "pr review --approve").exits(1).says("someone else must approve");
        team.with(
            "REVIEWER",
            "cd ../clone && gh pr checkout 3 && sh tests/run.sh && gh pr review --request-changes --body Why",
        )
        .exits(0);
        gh(&team, "pr merge --merge").exits(1).says("changes are requested by reviewer");
        team.with("REVIEWER", "gh pr review 3 --approve").exits(0);
        gh(&team, "pr checks").exits(0).says("1 test from red to green");
        gh(&team, "pr status").exits(0).says("Approved");
        gh(&team, "pr merge --squash --subject 'Fix the discount (#3)' --delete-branch").exits(0);

        assert_eq!(team.signal("TERM"), Some(0));
        team.serve();
        gh(&team, "pr list --state merged --author @me --json number,mergedBy").has("/0/mergedBy/login", "dev");
        gh(&team, "issue view 1 --json state").has("/state", "CLOSED");
        assert_eq!(
            team.sh("git log -1 --format='%an: %s'; git ls-remote --heads origin | wc -l"),
            "Test: Fix the discount (#3)\n1"
        );
        gh(&team, "api repos/{owner}/{repo}/commits/main/evidence")
            .has("/trusted", true)
            .has("/fit", "commit")
            .has("/intent_title", "Ten percent is all of it")
            .has("/statement/verdict/red_green/0", "ten percent off")
            .has("/statement/approvals/0/by", "reviewer");
        team.sh("gh api meta --jq .public_keys >../key.pem && git fetch -q origin 'refs/notes/*:refs/notes/*'");
        team.ostler(&["verify", "HEAD", "--key", "../key.pem", "--json"]).exits(0).has("/fit", "commit");
        gh(&team, "api repos/dev/shop/actions/runs").exits(1).says("HTTP 404").says("ostler report");
        team.operate("verify --all").exits(0);
    });
}
