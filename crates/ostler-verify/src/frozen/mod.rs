//! Separates a tree into code and tests, so that one tree's tests can be run against another's code.
//!
//! "Tests" takes in all that decides how they run: fixtures, runner settings, scripts, and parts of manifests and of
//! source files.

mod manifests;
mod paths;
mod python;
mod runner;
mod rust;
mod scripts;
mod spec;
mod syntax;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ostler_git::{Change, Entry};
pub(crate) use paths::is_test_path;
pub(crate) use runner::runner_packages;
pub(crate) use rust::with_canaries;
pub(crate) use scripts::programs_run_by;
pub use spec::SpecReview;

use crate::suite::Suite;
use crate::{Project, Result, Verifier, extension};

/// What a project's checks depend on, beyond what paths tell.
pub(crate) struct Rules<'a> {
    project: &'a Project,
    scripts: BTreeSet<PathBuf>,
    /// The text of the checks, and of what they call.
    pub commands: String,
    uses_make: bool,
    /// Files that a runner named as the home of a test.
    seen_tests: BTreeSet<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Test,
    /// It decides how checks run.
    Setting,
    Manifest,
    /// Source that can hold tests.
    Mixed,
    Code,
}

pub(crate) struct Composition {
    pub tree: String,
    /// The files whose tests differ between the two trees.
    pub differing: Vec<PathBuf>,
    /// Something other than test code differs, so even a linter could fare differently.
    pub settings_differ: bool,
}

impl Rules<'_> {
    pub fn holds_no_tests(&self, path: &Path) -> bool {
        self.role(path) == Role::Code
    }

    fn role(&self, path: &Path) -> Role {
        let has_lint = self.project.checks.iter().any(|check| check.is_lint());
        match extension(path) {
            _ if self.project.not_tests.is_match(path) => Role::Code,
            _ if self.scripts.contains(path) || paths::is_setting(path, self.uses_make, has_lint) => Role::Setting,
            _ if self.project.also_tests.is_match(path) || self.seen_tests.contains(path) || is_test_path(path) => {
                Role::Test
            }
            _ if manifests::is_manifest(path) => Role::Manifest,
            "rs" | "py" => Role::Mixed,
            _ => Role::Code,
        }
    }
}

impl Verifier {
    pub(crate) async fn rules<'a>(&self, project: &'a Project, base: &Suite) -> Result<Rules<'a>> {
        let (scripts, commands) = scripts::called_by_checks(self, project).await?;
        let seen_tests = base.iter().flat_map(|run| &run.inventory.test_files).cloned().collect();
        Ok(Rules { project, scripts, uses_make: scripts::calls_make(&commands), commands, seen_tests })
    }

    /// The tree `code`, with the tests of the tree `tests` in place of its own.
    pub(crate) async fn compose(&self, rules: &Rules<'_>, code: &str, tests: &str) -> Result<Composition> {
        let changes = self.mirror.changes(code, tests).await?;
        let test_modules = rust::test_only_files(self, &changes, [code, tests]).await?;
        let role =
            |change: &Change| if test_modules.contains(&change.path) { Role::Test } else { rules.role(&change.path) };
        let whole = changes.iter().filter(|change| matches!(role(change), Role::Test | Role::Setting));
        let mut edits: Vec<(&Path, Option<Entry>)> =
            whole.map(|change| (&*change.path, change.after.clone())).collect();

        let partial = changes.iter().filter(|change| matches!(role(change), Role::Manifest | Role::Mixed));
        let partial = self.follow_renames(partial.cloned().collect(), code, tests).await?;
        let sides = partial.iter().flat_map(|change| [&change.before, &change.after]);
        let ids: Vec<&str> = sides
            .map(|side| side.as_ref().filter(|entry| entry.is_file()).map_or("absent", |entry| &entry.id))
            .collect();
        let blobs = self.mirror.read(&ids).await?;
        for (change, sides) in partial.iter().zip(blobs.chunks_exact(2)) {
            let (Some(entry), Some(code)) = (&change.before, &sides[0]) else { continue };
            let tests = sides[1].as_deref().unwrap_or_default();
            let composed = match extension(&change.path) {
                "rs" => rust::compose(code, tests),
                "py" => python::compose(code, tests),
                _ => manifests::compose(&change.path, code, sides[1].as_deref(), rules.project),
            };
            if let Some(content) = composed {
                edits.push((
                    &change.path,
                    Some(Entry { mode: entry.mode.clone(), id: self.mirror.write_blob(content).await? }),
                ));
            }
        }
        Ok(Composition {
            tree: if edits.is_empty() { code.into() } else { self.mirror.edit_tree(code, &edits).await? },
            settings_differ: edits
                .iter()
                .any(|(path, _)| matches!(rules.role(path), Role::Setting | Role::Manifest) || !crate::is_code(path)),
            differing: edits.iter().map(|(path, _)| path.to_path_buf()).collect(),
        })
    }

    /// A source file that moved takes its tests along, so it is compared with its other self.
    async fn follow_renames(&self, mut changes: Vec<Change>, code: &str, tests: &str) -> Result<Vec<Change>> {
        let arrivals: BTreeMap<PathBuf, Option<Entry>> = changes
            .iter()
            .filter(|change| change.before.is_none())
            .map(|change| (change.path.clone(), change.after.clone()))
            .collect();
        if !arrivals.is_empty() && changes.iter().any(|change| change.after.is_none()) {
            let moved: BTreeMap<PathBuf, PathBuf> = self.mirror.renames(code, tests).await?.into_iter().collect();
            for change in changes.iter_mut().filter(|change| change.after.is_none()) {
                change.after = moved.get(&change.path).and_then(|new_path| arrivals.get(new_path)).cloned().flatten();
            }
        }
        Ok(changes)
    }
}
