//! The JSON lines that Ostler's probes write from inside Python and Node runners.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Inventory, Test};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    Begin {
        runner: String,
    },
    End {
        runner: String,
    },
    Test {
        id: String,
        file: Option<PathBuf>,
        #[serde(flatten)]
        test: Test,
    },
    Canary {
        suite: String,
    },
    Anomaly {
        what: String,
    },
    ImportedCopy {
        what: String,
    },
}

pub(super) fn read(file: &Path, inventory: &mut Inventory) {
    let Some(report) = ostler_sandbox::open_untrusted(file).ok().and_then(|file| inventory.admit(file)) else { return };
    let mut open: BTreeMap<String, i64> = BTreeMap::new();
    for line in report.split(b'\n').map_while(Result::ok) {
        match serde_json::from_slice(&line) {
            Ok(Line::Begin { runner }) => *open.entry(runner).or_default() += 1,
            Ok(Line::End { runner }) => *open.entry(runner).or_default() -= 1,
            Ok(Line::Test { id, file, test }) => {
                inventory.add(&id, test);
                inventory.test_files.extend(file);
            }
            Ok(Line::Canary { suite }) => drop(inventory.canaries.insert(suite)),
            Ok(Line::Anomaly { what }) => drop(inventory.anomalies.insert(what)),
            Ok(Line::ImportedCopy { what }) => inventory.imported_copy = Some(what),
            Err(_) => drop(inventory.anomalies.insert("the test report was overwritten".into())),
        }
    }
    inventory.has_runner |= !open.is_empty();
    let unfinished = open.into_iter().filter(|(_, count)| *count != 0);
    inventory.anomalies.extend(unfinished.map(|(runner, _)| format!("{runner} exited before it had finished")));
}
