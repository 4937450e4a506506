//! The output of `go test -v`, plain or as JSON.

use std::collections::BTreeMap;

use super::{Inventory, Status, Test};
use crate::pattern;

#[derive(Default)]
pub(super) struct Parser {
    /// Results by package. Plain output names the package only after them, so there the key is empty.
    pending: BTreeMap<String, Vec<(String, Status)>>,
}

impl Parser {
    pub fn read(&mut self, line: &str, canary: &str, inventory: &mut Inventory) {
        let event: Option<serde_json::Value> =
            line.starts_with("{\"Time\"").then(|| serde_json::from_str(line).ok()).flatten();
        let field = |name: &str| event.as_ref().and_then(|event| event[name].as_str());
        let (line, package) = (field("Output").unwrap_or(line).trim_end(), field("Package").unwrap_or_default());
        if let Some(found) = pattern!(r"--- (PASS|FAIL|SKIP): (\S+) \(").captures(line) {
            let status = match &found[1] {
                "PASS" => Status::Passed,
                "SKIP" => Status::Skipped,
                _ => Status::Failed,
            };
            self.pending.entry(package.into()).or_default().push((found[2].into(), status));
        } else if let Some(found) = pattern!(r"^(ok  |FAIL)\t(\S+)(\t[\d.]+s|\t\(cached\)| \[)").captures(line) {
            let (passed, name, tests) =
                (&found[1] == "ok  ", &found[2], self.pending.remove(package).unwrap_or_default());
            inventory.has_runner = true;
            if !passed && tests.iter().all(|(_, status)| *status != Status::Failed) {
                inventory.add(name, Test { is_group: true, ..Status::Failed.into() });
            }
            for (test, status) in tests {
                match status {
                    _ if test.contains(canary) => drop(inventory.canaries.insert(name.into())),
                    // A test may run a failing test of its own, and print its result.
                    Status::Failed if passed => {}
                    _ => inventory.add(&format!("{name}::{test}"), status),
                }
            }
        }
    }
}
