//! What `connect` writes, and what `disconnect` leaves.

use serde_json::json;

use crate::attention::Outsider;
use crate::*;

const AGENTS: [&str; 4] = ["claude", "codex", "opencode", "gemini"];
const SNAPSHOT: &str =
    "find . -path ./.git -prune -o -print | sort; git ls-files -v; git status --porcelain --ignored; ls .git/hooks
    cat .mcp.json .claude/* .codex/* .git/info/exclude .git/hooks/prepare-commit-msg 2>/dev/null | cksum";

#[test]
fn files_keep_their_own_entries_and_form_and_are_restored() {
    let world = shop();
    world.commit(&[
        (".mcp.json", "\u{feff}{\r\n\t// Ours\r\n\t\"mcpServers\": {\r\n\t\t\"db\": {\"command\": \"dé\"}\r\n\t}\r\n}"),
        (".codex/config.toml", "# Ours\nmodel   = 'm'\n\n[mcp_servers.db]\ncommand = 'db'\n"),
    ]);
    world.write(
        ".claude/settings.local.json",
        r#"{"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "mine"}]}]}}"#,
    );
    world.write(".git/hooks/prepare-commit-msg", "#!/bin/sh\necho 'Mine: yes' >>\"$1\"\nexit 0\n");
    world.sh("chmod +x .git/hooks/prepare-commit-msg");
    let before = world.sh(SNAPSHOT);
    let connect = || AGENTS.map(|agent| world.ostler(&["connect", agent]).exits(0).says("a test event came back"));
    connect();
    let connected = world.sh(SNAPSHOT);
    connect();
    assert_eq!((world.sh(SNAPSHOT), world.sh("git status --porcelain")), (connected, "?? .claude/".into()));
    assert!(
        world
            .read(".mcp.json")
            .contains("\t// Ours\r\n\t\"mcpServers\": {\r\n\t\t\"db\": {\"command\": \"dé\"},\r\n\t\t\"ostler\"")
    );
    assert!(
        world.read(".codex/config.toml").starts_with("# Ours\nmodel   = 'm'\n\n[mcp_servers.db]\ncommand = 'db'\n")
    );
    assert!(world.read(".claude/settings.local.json").contains("\"mine\""));
    assert_eq!(world.ostler(&["watch", "--json"]).json(), json!([]));

    let mut agent = Outsider::start(&world);
    agent.hook("UserPromptSubmit", json!({"prompt": "Commit"}));
    assert_eq!(agent.run("OSTLER_INTENT=T-7 git commit -q --allow-empty -m Agent"), "exit 0");
    assert_eq!(world.sh("git log -1 --format=%B"), "Agent\n\nOstler-Intent: T-7\nMine: yes");
    assert_eq!(world.sh("git commit -q --allow-empty -m Person; git log -1 --format=%B"), "Person\nMine: yes");

    AGENTS.into_iter().for_each(|agent| drop(world.ostler(&["disconnect", agent]).exits(0)));
    assert_eq!(world.sh(SNAPSHOT), before);
}

#[test]
fn an_edit_made_while_connected_is_kept() {
    let world = shop();
    world.ostler(&["connect", "gemini"]).exits(0);
    world.write(
        ".gemini/settings.json",
        &world.read(".gemini/settings.json").replacen('{', "{\n  \"theme\": \"dark\",", 1),
    );
    world.ostler(&["disconnect", "gemini"]).exits(0);
    assert_eq!(world.read(".gemini/settings.json").trim(), "{\n  \"theme\": \"dark\"\n}");
}

#[test]
fn nothing_is_written_past_a_broken_file_or_a_link() {
    let world = shop();
    world.write(".mcp.json", "{\"mcpServers\": ");
    world.sh("mkdir ../elsewhere; ln -s ../elsewhere .codex; git config core.hooksPath ../elsewhere");
    let before = world.sh(SNAPSHOT);
    world.ostler(&["connect", "claude"]).exits(2).says(".mcp.json cannot be changed");
    world.ostler(&["connect", "codex"]).exits(1).says("is a link");
    assert_eq!(world.sh(SNAPSHOT), before);
    world.ostler(&["connect", "gemini"]).exits(0).says("not Ostler's to change");
    assert_eq!(world.sh("ls -A ../elsewhere"), "");
}

#[test]
fn a_moved_repository_is_disconnected_and_the_users_own_flag_stays() {
    let world = shop();
    world.commit(&[(".mcp.json", "{\"mcpServers\": {}}")]);
    world.sh("git update-index --skip-worktree .mcp.json");
    let before = world.sh(SNAPSHOT);
    assert!(!world.ostler(&["connect", "claude"]).exits(0).stdout.contains("Git tracks"));
    world.sh("here=$PWD; mv \"$here\" ../moved; \"$OSTLER\" disconnect claude; mv ../moved \"$here\"");
    assert_eq!(world.sh(SNAPSHOT), before);
}
