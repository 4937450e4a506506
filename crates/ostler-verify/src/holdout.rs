//! Tests that the agent never sees. Only pass or fail leaves their sandbox.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ostler_core::verdict::{Finding, FindingKind};
use walkdir::WalkDir;

use crate::Result;
use crate::inventory::Status;
use crate::suite::{CheckRun, Suite};

pub(crate) fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path)
}

/// Lays the files over a checkout, and gives their paths in it.
pub(crate) fn lay(folder: &Path, checkout: &Path) -> Result<Vec<PathBuf>> {
    let lay_one = |source: PathBuf| {
        let (mut file, path) = (File::open(&source)?, source.strip_prefix(folder).unwrap_or(&source));
        let mode = file.metadata()?.permissions().mode();
        ostler_sandbox::write_within(checkout, path, &mut file, mode)?;
        Ok(path.to_owned())
    };
    files_in(folder).map(lay_one).collect()
}

pub(crate) fn forget_details(run: &mut CheckRun) {
    run.output.clear();
    run.cannot_start = None;
    run.inventory.tests.values_mut().for_each(|test| test.detail.clear());
}

/// Compares a run with the holdouts to the same tree's run without them.
pub(crate) fn judge(with: &Suite, without: &Suite, replaces_files: bool) -> Option<Finding> {
    let (mut ran_any, mut is_inventoried) = (replaces_files, true);
    for run in with {
        let plain = without.iter().find(|plain| plain.name == run.name);
        let before = |id: &String| plain.and_then(|plain| plain.inventory.tests.get(id)).map(|test| test.status);
        let tests = &run.inventory.tests;
        let regressed = tests.iter().any(|(id, test)| !test.status.is_pass() && before(id) != Some(test.status));
        let unexplained = !run.exited_zero
            && (plain.is_none_or(|plain| plain.exited_zero)
                || tests.values().all(|test| test.status != Status::Failed));
        let cut_short = plain.is_some_and(|plain| !run.inventory.anomalies.is_subset(&plain.inventory.anomalies));
        if regressed || unexplained || cut_short {
            return Some(Finding::new(
                FindingKind::HoldoutFailed,
                "hidden tests",
                "they fail, so the change is not yet right in general",
            ));
        }
        ran_any |= tests.keys().any(|id| before(id).is_none());
        is_inventoried &= !tests.is_empty();
    }
    let advice = "no check ran any of them; put them where the test runner looks";
    (is_inventoried && !ran_any).then(|| Finding::new(FindingKind::Unrunnable, "hidden tests", advice))
}
