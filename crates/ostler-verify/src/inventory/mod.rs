//! Which tests ran and how each fared, whatever the runner, with no change to the user's command.

mod cargo;
mod go;
mod junit;
mod outside;
mod probes;
mod report;
mod tap;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;
use std::time::SystemTime;

use ostler_core::text;
use ostler_record::Redactor;
pub use outside::{Tally, tally_junit, tally_sarif};
pub(crate) use probes::Probes;
use serde::{Deserialize, Serialize};

/// Ten times the largest suites in the wild. Past it a check is refused.
const TESTS_MAX: usize = 1_000_000;
/// Fits that many tests with long names, or fewer with their captured output.
const REPORT_BYTES_MAX: u64 = 256 << 20;
const NAME_CHARS_MAX: usize = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Passed,
    /// It failed, and then passed.
    Flaky,
    Failed,
    Skipped,
    ExpectedFailure,
}

impl Status {
    pub fn is_pass(self) -> bool {
        matches!(self, Self::Passed | Self::Flaky)
    }

    pub fn ran(self) -> bool {
        self.is_pass() || self == Self::Failed
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Test {
    pub status: Status,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// It stands for a whole file or package that did not load. The tests in it have ids that start with its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_group: bool,
}

impl From<Status> for Test {
    fn from(status: Status) -> Self {
        Self { status, detail: String::new(), is_group: false }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub tests: BTreeMap<String, Test>,
    pub test_files: BTreeSet<PathBuf>,
    /// A known runner was seen, even if it found no test.
    pub has_runner: bool,
    /// Signs of a runner that was interfered with. Some projects show one by habit, so only new ones count.
    pub anomalies: BTreeSet<String>,
    /// The suites in which a planted test was seen to behave.
    pub canaries: BTreeSet<String>,
    /// The tests imported an installed copy of the project, and so say nothing about the checkout.
    pub imported_copy: Option<String>,
    /// A report passed a limit, and so was not read whole.
    pub is_too_large: bool,
    #[serde(skip)]
    repeats: BTreeMap<String, u32>,
}

impl Inventory {
    /// Tests that share a name are numbered.
    fn add(&mut self, id: &str, test: impl Into<Test>) {
        self.has_runner = true;
        if self.tests.len() >= TESTS_MAX {
            self.is_too_large = true;
            return;
        }
        let mut id = text::first_line(&id.replace(['\n', '\r'], " "), NAME_CHARS_MAX).unwrap_or_default();
        if self.tests.contains_key(&id) {
            let count = self.repeats.entry(id.clone()).and_modify(|count| *count += 1).or_insert(2);
            id = format!("{id} #{count}");
        }
        self.tests.insert(id, test.into());
    }

    /// `None` for a report that is too large to read.
    fn admit(&mut self, report: File) -> Option<BufReader<File>> {
        self.is_too_large |= report.metadata().is_ok_and(|found| found.len() > REPORT_BYTES_MAX);
        (!self.is_too_large).then(|| BufReader::new(report))
    }

    /// How a test fared. One whose file or package did not load has failed.
    pub fn status_of(&self, id: &str) -> Option<Status> {
        let group =
            || id.match_indices("::").find_map(|(end, _)| self.tests.get(&id[..end]).filter(|test| test.is_group));
        self.tests.get(id).or_else(group).map(|test| test.status)
    }
}

/// Collects one check's inventory: from its output as it runs, and from report files afterwards.
pub(crate) struct Reader<'a> {
    probes: &'a Probes,
    started: SystemTime,
    inventory: Inventory,
    cargo: cargo::Parser,
    go: go::Parser,
    tap: tap::Parser,
}

impl Reader<'_> {
    pub fn read(&mut self, line: &str) {
        self.cargo.read(line, &self.probes.canary, &mut self.inventory);
        self.go.read(line, &self.probes.canary, &mut self.inventory);
        self.tap.read(line);
    }

    pub fn finish(mut self, redactor: &Redactor) -> Inventory {
        self.cargo.finish(&self.probes.canary, &mut self.inventory);
        report::read(&self.probes.report, &mut self.inventory);
        // A generic report that comes with a known runner only repeats it.
        if !self.inventory.has_runner {
            self.probes
                .report_folders
                .iter()
                .for_each(|folder| junit::read_new(folder, self.started, &mut self.inventory));
        }
        let mut inventory = if self.inventory.has_runner { self.inventory } else { self.tap.finish(self.inventory) };
        for test in inventory.tests.values_mut().filter(|test| !test.detail.is_empty()) {
            test.detail = text::first_line(&redactor.redact(&test.detail), 300).unwrap_or_default();
        }
        inventory
    }
}

#[cfg(test)]
fn statuses(inventory: &Inventory) -> Vec<(&str, Status)> {
    inventory.tests.iter().map(|(id, test)| (id.as_str(), test.status)).collect()
}
