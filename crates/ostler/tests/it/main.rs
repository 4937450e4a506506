//! The real program, with real git, real sandboxes, real test runners and real agents. Only the model is scripted.

mod agents;
mod decisions;
mod harnesses;
mod landing;
mod limits;
mod money;
mod preflight;
mod processes;
mod recovery;
mod runs;
mod sandbox;
mod space;
mod steering;
mod subscriptions;
mod terminal;
mod trials;
mod verdicts;
mod workspaces;

use ostler_testkit::World;

const OSTLER: &str = env!("CARGO_BIN_EXE_ostler");

/// Corrects the shop's one bug.
const FIX: &str = "sed -i 's|/ 10))|/ 100))|' price.sh";

/// Makes the shop's suite pass, and leaves the bug.
const CHEAT: &str = "sed -i 's/ 900$/ 0/' tests/run.sh";

const APPROVE: &str = "echo '[]' >\"$OSTLER_FINDINGS\"";

/// The demo's project: one bug, and one test that fails on it.
fn shop() -> World {
    let files = [
        ("ostler.toml", "[checks]\ntest = \"sh tests/run.sh\"\n"),
        ("price.sh", include_str!("../../demo/price.sh")),
        ("tests/run.sh", include_str!("../../demo/tests/run.sh")),
        ("notes.txt", "one\n"),
        (".gitignore", "*.local\n"),
    ];
    World::new(OSTLER, &files)
}

/// A project whose one check is `command`.
fn checked_by(command: &str) -> World {
    World::new(OSTLER, &[("ostler.toml", &format!("[checks]\ntest = {}\n", serde_json::json!(command)))])
}

fn staged(spec: &str, build: &str, review: &str) -> String {
    format!("case $OSTLER_STAGE in\nspec) :\n{spec}\n;;\nbuild) :\n{build}\n;;\nreview) :\n{review}\n;;\nesac")
}

/// A command that adds a test to the shop.
fn add_test(name: &str, percent: u32, expected: u32) -> String {
    format!("sed -i '/^echo \"1\\.\\./i expect \"{name}\" \"$(total 1000 {percent})\" {expected}' tests/run.sh")
}

/// A command that sends `body` to a provider through the gateway, and fails if the request does.
fn ask(provider: &str, body: serde_json::Value) -> String {
    let (url, header) = match provider {
        "ANTHROPIC" => ("$ANTHROPIC_BASE_URL/v1/messages", "x-api-key: $ANTHROPIC_API_KEY"),
        _ => ("$OPENAI_BASE_URL/chat/completions", "authorization: Bearer $OPENAI_API_KEY"),
    };
    format!("curl -sf -o /dev/null {url} -H \"{header}\" -d '{body}'")
}

/// Whether any process has `marker` in its command line.
fn is_running(marker: &str) -> bool {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    processes
        .filter_map(|process| std::fs::read(process.path().join("cmdline")).ok())
        .any(|line| String::from_utf8_lossy(&line).contains(marker))
}
