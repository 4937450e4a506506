//! The `harness` commands.

use std::time::Duration;

use ostler_conformance::CaseResult;
use ostler_core::text::plain;
use ostler_engine::{HarnessState, Result};
use serde_json::json;

use crate::cli::Harness;
use crate::client::Client;
use crate::output::{Exit, Output};

pub async fn execute(command: Harness, client: &mut Client, output: Output) -> Result<Exit> {
    match command {
        Harness::List => {
            let states: Vec<HarnessState> = client.post("/v1/harnesses", &client.caller.clone()).await?;
            let line = |state: &HarnessState| {
                let known_as = state.harness.as_ref().map(|harness| format!("{} {}", harness.name, harness.version));
                plain(&format!(
                    "{:<12} {:<10} {}\n",
                    state.name,
                    state.state,
                    known_as.or(state.error.clone()).unwrap_or_default()
                ))
            };
            let none = "No third-party harness is in config.toml.";
            output.print(
                &states,
                |states| if states.is_empty() { none.into() } else { states.iter().map(line).collect() },
            );
        }
        Harness::Check { patience, command } => {
            let cases = ostler_conformance::check(&command, Duration::from_millis(patience)).await;
            let ok = cases.iter().all(|case| case.status != "failed");
            let line = |case: &CaseResult| {
                let detail = case.detail.as_ref().map(|detail| format!(": {}", plain(detail))).unwrap_or_default();
                format!("{:<8} {}{detail}\n", case.status, case.name)
            };
            output.print(&json!({"ok": ok, "cases": cases}), |_| cases.iter().map(line).collect());
            return Ok(if ok { Exit::Done } else { Exit::Failed });
        }
        Harness::Fake { mode } => ostler_conformance::fake(mode),
        Harness::Schema => Output { json: true }.print(&ostler_protocol::schema(), |_| String::new()),
    }
    Ok(Exit::Done)
}
