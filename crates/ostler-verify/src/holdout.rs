//! Tests that the agent never sees. Only pass or fail leaves their sandbox.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ostler_core::verdict::{Check, CheckStatus, Finding, FindingKind};
use walkdir::WalkDir;

use crate::inventory::Inventory;
use crate::suite::{CheckRun, Suite};
use crate::{Project, Result, file_name};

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

/// Compares a run with the holdouts in `folder` to the same tree's run without them. Gives the verdict's line too.
pub(crate) fn judge(with: &Suite, without: &Suite, folder: &Path, project: &Project) -> (Check, Option<Finding>) {
    let paths: Vec<PathBuf> =
        files_in(folder).filter_map(|file| Some(file.strip_prefix(folder).ok()?.to_owned())).collect();
    let check = |status, detail: &str| Check { name: "holdout".into(), status, detail: detail.into() };
    let refuse =
        |kind, detail| (check(CheckStatus::Failed, "failed"), Some(Finding::new(kind, "hidden tests", detail)));
    let mut ran_any = false;
    for run in with {
        let plain = without.iter().find(|plain| plain.name == run.name);
        let before = |id: &String| plain.and_then(|plain| plain.inventory.tests.get(id)).map(|test| test.status);
        let Inventory { tests, test_files, anomalies, .. } = &run.inventory;
        let regressed = tests.iter().any(|(id, test)| !test.status.is_pass() && before(id) != Some(test.status));
        let unexplained =
            !run.exited_zero && (plain.is_none_or(|plain| plain.exited_zero) || run.failing().next().is_none());
        let cut_short = plain.is_some_and(|plain| !anomalies.is_subset(&plain.inventory.anomalies));
        if regressed || unexplained || cut_short {
            return refuse(FindingKind::HoldoutFailed, "they fail, so the change is not yet right in general");
        }
        // A holdout may also replace a test file, or the data that one reads.
        let replaces = |path: &PathBuf| {
            project.files.contains_key(path) && !matches!(file_name(path), "__init__.py" | "conftest.py")
        };
        ran_any |= tests.keys().any(|id| before(id).is_none())
            || paths.iter().any(|path| test_files.contains(path) || replaces(path));
    }
    match (ran_any, with.iter().any(|run| run.inventory.has_runner)) {
        (true, _) => (check(CheckStatus::Passed, "passed"), None),
        (false, false) => {
            (check(CheckStatus::Passed, "judged by exit status alone, which cannot show that they ran"), None)
        }
        (false, true) => {
            refuse(FindingKind::Unrunnable, "no check ran any of them; put them where the test runner looks")
        }
    }
}
