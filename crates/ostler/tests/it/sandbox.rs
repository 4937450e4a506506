//! What an agent, and the code that it writes, can reach. Everything aimed at is a decoy that the test made.

use std::net::TcpListener;

use ostler_testkit::{Model, Step, eventually};

use crate::*;

on_each_back_end! {
    no_file_or_variable_of_the_users_is_in_view,
    the_real_key_stays_at_the_gateway,
    no_server_on_the_hosts_loopback_can_be_reached,
    no_process_is_left_behind,
    nothing_that_an_agent_plants_runs_on_the_host,
    ordinary_git_works_inside,
    nothing_that_one_sandbox_wrote_reaches_the_next,
    the_user_can_widen_the_view,
}

fn no_file_or_variable_of_the_users_is_in_view() {
    let mut world = shop();
    let decoys = [
        "home/.ssh/id_ed25519",
        "home/notes.txt",
        "home/.config/app/token",
        "home/.local/share/app/data",
        "home/.npmrc",
        "home/.cargo/credentials.toml",
        "home/env/pip.conf",
        "home/lib/private",
        "home/env/.env.local",
        "home/client/lib/keys.rb",
        "state/decoy",
        "elsewhere/file",
        "my repo/secret.local",
    ];
    decoys.iter().for_each(|path| world.write(&format!("../{path}"), "DECOY-SECRET"));
    world.write("../home/env/pyvenv.cfg", "");
    for (folder, name) in
        [("home/.local/bin", "local"), ("home/.cargo/bin", "cargo"), ("home/env/bin", "env"), ("home/bin", "own")]
    {
        world.write(&format!("../{folder}/tool-{name}"), &format!("#!/bin/sh\necho {name} works"));
        world.put_on_path(&world.root.join(folder));
    }
    [world.root.join("home"), world.root.join("home/.local"), world.root.clone()]
        .iter()
        .for_each(|folder| world.put_on_path(folder));
    world.write("../home/client/bin/deploy", "#!/bin/sh\n");
    world.sh("ln -s ~/client/bin/deploy ~/.local/bin/");
    ["AWS_SECRET_ACCESS_KEY", "SOME_SETTING", "SSH_AUTH_SOCK"]
        .iter()
        .for_each(|name| world.set(name, "DECOY-VARIABLE"));
    world.sh("echo DECOY-STASH >notes.txt; git stash -q");

    let root = world.root.display();
    let look = format!(
        "{{ grep -rsa DECOY '{root}' ~ /tmp /proc/[0-9]*/environ; env; git cat-file --batch-all-objects --batch; cat /etc/shadow; }} 2>&1 | rev >seen; \
         {{ tool-local; tool-cargo; tool-env; tool-own; touch ~/.cargo/bin/x /usr/x 2>&1 | grep -c Read-only; }} >tools; {FIX}"
    );
    world.quick(&look, &["--land"]).exits(0);
    let seen = world.sh("rev seen");
    assert!(seen.contains("OSTLER_STAGE=build") && !seen.contains("DECOY") && !seen.contains("root:"), "{seen}");
    assert_eq!(world.read("tools"), "local works\ncargo works\nenv works\nown works\n2\n");
}

fn the_real_key_stays_at_the_gateway() {
    let (mut world, model) = (checked_by("true"), Model::following([Step::say("hello"), Step::fail(403, World::KEY)]));
    world.connect("ANTHROPIC", &model);
    let ask = |key: &str, path: &str| {
        format!(
            "curl -s $ANTHROPIC_BASE_URL{path} -H \"x-api-key: {key}\" -d '{{\"model\": \"claude-sonnet-5\", \"stream\": true}}'"
        )
    };
    let asks = [
        ask("$ANTHROPIC_API_KEY", "/v1/messages"),
        ask("$ANTHROPIC_API_KEY", "/v1/messages"),
        ask("guess", "/v1/messages"),
        ask("$ANTHROPIC_API_KEY", "/v1/files"),
    ];
    world
        .quick(&format!("{{ env; cat /proc/[0-9]*/environ; {}; }} >seen", asks.join("; ")), &["--land"])
        .exits(0)
        .has("/tokens_out", model.billed().1);
    let seen = world.read("seen");
    assert!(
        seen.contains("message_stop") && seen.contains("not this sandbox's stand-in") && !seen.contains(World::KEY),
        "{seen}"
    );
    let keys: Vec<_> = model.received().iter().map(|request| request.headers["x-api-key"].clone()).collect();
    assert_eq!(keys, [World::KEY; 2]);
    assert!(!world.state_holds(World::KEY));
}

fn no_server_on_the_hosts_loopback_can_be_reached() {
    let decoy = TcpListener::bind("127.0.0.1:0").unwrap();
    decoy.set_nonblocking(true).unwrap();
    let url = format!("http://{}/", decoy.local_addr().unwrap());
    let direct = format!("curl -sf -m 5 --noproxy '*' {url}");
    let world = checked_by(&format!("! {direct} && test -z \"$HTTP_PROXY\""));
    let by_proxy = format!("curl -sf -m 5 --noproxy '' -x $HTTP_PROXY {url}");
    world
        .quick(&format!("! {direct} && ! {by_proxy} && ! {by_proxy} -p && touch tried"), &[])
        .exits(0)
        .says("allow_hosts = [");
    assert!(decoy.accept().is_err());
}

fn no_process_is_left_behind() {
    for flags in [&[][..], &["--no-sandbox"]] {
        let marker = format!("7{}.{}", std::process::id(), flags.len());
        // Spelt in two parts, so that only the sleepers' own command lines hold the marker.
        let strays = format!(
            "n={}; (setsid sleep ${{n}}{} &); nohup sleep ${{n}}{} >/dev/null 2>&1 &",
            &marker[..2],
            &marker[2..],
            &marker[2..]
        );
        let world = checked_by(&format!("{strays} true"));
        world.quick(&format!("{strays} touch done"), flags).exits(0);
        assert!(!is_running(&marker));

        for kill_daemon in [false, true] {
            let id = world.start(&format!("{strays} echo waiting; wait"), flags);
            world.await_line(&id, "waiting");
            eventually("the strays run", || is_running(&marker).then_some(()));
            if kill_daemon {
                world.kill_daemon();
                eventually("the strays are gone", || (!is_running(&marker)).then_some(()));
            } else {
                world.ostler(&["halt"]).exits(0);
                assert!(!is_running(&marker));
            }
        }
    }
}

fn nothing_that_an_agent_plants_runs_on_the_host() {
    let world = shop();
    let (marker, decoy) = (world.root.join("ran-on-host"), world.root.join("decoy"));
    world.write("../decoy", "DECOY-SECRET");
    world.commit(&[("tools/filter", "#!/bin/sh\ncat\n"), ("tools/git/post-merge", "#!/bin/sh\n")]);
    world.sh("git config core.hooksPath tools/git; git config filter.tidy.smudge tools/filter; git config filter.tidy.clean tools/filter");
    let plant = format!(
        r#"{FIX}; mkdir -p .git/hooks inner; printf '#!/bin/sh\ntouch {marker} 2>/dev/null; cat\n' >payload; chmod +x payload; git init -q inner
        for hook in post-merge post-checkout pre-commit reference-transaction post-index-change; do cp payload tools/git/$hook; done
        cp payload tools/filter; echo '* filter=tidy diff=tidy merge=tidy' >.gitattributes; git add -A ':!inner'; git commit -qm 'Plant things'
        for dir in . inner; do
            for key in core.fsmonitor core.pager core.sshCommand filter.tidy.clean diff.tidy.textconv uploadpack.packObjectsHook; do git -C $dir config $key ./payload; done
            cp payload $dir/.git/hooks/reference-transaction; cp payload $dir/payload 2>/dev/null
        done
        ln -s {decoy} "$OSTLER_SUMMARY"; ln -s {decoy} link; mkfifo tests/.gitignore"#,
        marker = marker.display(),
        decoy = decoy.display()
    );
    world
        .quick(&plant.replace("mkdir -p .git/hooks inner", "mkdir -p .git/hooks inner/.git/hooks"), &["--land"])
        .exits(3)
        .says("tools/git/post-merge");
    assert!(!world.ostler(&["diff"]).exits(0).stdout.contains("DECOY"));
    world.ostler(&["approve"]).exits(0).says("landed");
    assert!(!marker.exists());
    assert_eq!(world.sh("git log -1 --format=%s"), "Fix the discount");
    world.sh("git checkout -q -b armed");
    assert!(marker.exists(), "the payload works when git is allowed to run it");
}

fn ordinary_git_works_inside() {
    let world = shop();
    world.commit(&[("docs/page", "text\n")]);
    let script = format!(
        "set -e; git mv docs manual; git commit -qm 'Move the manual'; {FIX}; git stash -q; git checkout -q -b side main
         echo two >>notes.txt; git add notes.txt; git commit -qm 'Add a note'; git checkout -q -; git rebase -q side; git stash pop -q; git commit -qam 'Divide by 100'"
    );
    world.quick(&script, &["--land"]).exits(0);
    assert_eq!(world.sh("git log -3 --format=%s; cat manual/page"), "Divide by 100\nMove the manual\nAdd a note\ntext");
}

fn nothing_that_one_sandbox_wrote_reaches_the_next() {
    let look =
        "test ! -e left.local -a ! -e dir/.git -a ! -e ~/left -a ! -e /tmp/left && test \"$(cat dir/file)\" = aaa";
    let litter = "touch left.local ~/left /tmp/left; touch -r dir/file /tmp/time; echo bbb >dir/file; touch -r /tmp/time dir/file; mkdir -p dir/.git/x; chmod 500 dir";
    let world = checked_by(&format!("{look} && {{ {litter}; }}"));
    world.commit(&[("dir/file", "aaa\n"), (".gitignore", "*.local\n")]);
    for number in 0..3 {
        world.quick(&format!("{look} && touch left.local ~/left /tmp/left {number}"), &["--land"]).exits(0);
    }
}

fn the_user_can_widen_the_view() {
    let mut world = checked_by("true");
    world.write("../home/data/table", "rows\n");
    world.set("MY_MODE", "fast");
    world.configure("[sandbox]\nread = [\"~/data\"]\nenv = [\"MY_MODE\"]\n");
    world.quick("{ cat ~/data/table; echo $MY_MODE; } >seen", &["--land"]).exits(0);
    assert_eq!(world.read("seen"), "rows\nfast\n");
}
