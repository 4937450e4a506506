//! Which entries each agent needs, and in which files.

use std::path::PathBuf;

use ostler_agents::hooks::events_of;
use serde_json::json;

use super::edit::Entry;

/// The hook itself gives up sooner, as `[attention] wait` says.
const PERMISSION_SECONDS: u32 = 24 * 3600;
/// The most that Codex allows for every event.
const OTHER_SECONDS: u32 = 3;

/// Ostler's command line, with whatever it needs to find the user's state from an agent's environment.
pub struct Program(pub Vec<String>);

impl Program {
    fn with(&self, arguments: &[&str]) -> Vec<String> {
        self.0.iter().cloned().chain(arguments.iter().map(|argument| argument.to_string())).collect()
    }

    /// For a shell. It succeeds even once Ostler has been removed.
    pub fn hook(&self, agent: &str, rest: &str) -> String {
        format!("{}{rest} 2>/dev/null || true", shell_words::join(self.with(&["hook", agent])))
    }

    pub fn files(&self, agent: &str) -> Vec<(PathBuf, Vec<Entry>)> {
        let path = |names: &[&str]| names.iter().map(|name| name.to_string()).collect::<Vec<_>>();
        let hook = |event: &&str| {
            let seconds = if *event == "PermissionRequest" { PERMISSION_SECONDS } else { OTHER_SECONDS };
            let timeout = if agent == "gemini" { seconds * 1000 } else { seconds };
            Entry::Element(
                path(&["hooks", event]),
                json!({"hooks": [{"type": "command", "command": self.hook(agent, ""), "timeout": timeout}]}),
            )
        };
        let (hooks, mcp) = (events_of(agent).iter().map(hook), self.with(&["mcp", "--agent", agent]));
        let server = Entry::Key(path(&["mcpServers", "ostler"]), json!({"command": mcp[0], "args": mcp[1..]}));
        let files = match agent {
            "claude" => vec![
                (
                    ".claude/settings.local.json",
                    hooks.chain([Entry::Element(path(&["enabledMcpjsonServers"]), "ostler".into())]).collect(),
                ),
                (".mcp.json", vec![server]),
            ],
            "codex" => vec![
                (".codex/hooks.json", hooks.collect()),
                (
                    ".codex/config.toml",
                    vec![Entry::McpTable(format!("command = {}\nargs = {}\n", json!(mcp[0]), json!(mcp[1..])))],
                ),
            ],
            "gemini" => vec![(".gemini/settings.json", hooks.chain([server]).collect())],
            _ => vec![
                (
                    ".opencode/plugins/ostler.js",
                    vec![Entry::Whole(include_str!("opencode.js").replacen(
                        r#"["ostler"]"#,
                        &json!(self.0).to_string(),
                        1,
                    ))],
                ),
                (
                    ".opencode/opencode.json",
                    vec![Entry::Key(path(&["mcp", "ostler"]), json!({"type": "local", "command": mcp}))],
                ),
            ],
        };
        files.into_iter().map(|(file, entries)| (file.into(), entries)).collect()
    }
}

/// What the agent itself asks for before it runs a repository's hooks.
pub fn trust_note(agent: &str) -> Option<&'static str> {
    match agent {
        "codex" => Some(
            "Codex skips hooks silently until you trust them. Start it here, trust the folder, and accept them under /hooks.",
        ),
        "gemini" => Some(
            "Gemini uses these settings only in a folder that you trust, and takes permissions only in its own terminal.",
        ),
        _ => None,
    }
}
