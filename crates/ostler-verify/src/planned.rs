//! What a plan adds to a verdict: its commands, its files, and exactly its tests.

use std::collections::BTreeSet;
use std::time::Duration;

use ostler_core::governed::Plan;
use ostler_core::text::some_of;
use ostler_core::verdict::{Finding, FindingKind};
use ostler_git::Change;

use crate::frozen::Rules;
use crate::suite::Suite;
use crate::workspace::Placement;
use crate::{Check, Project, Result, Verifier, compile_globs, pattern};

/// Programs that may be a shim for another say which one they stand for.
const DESCRIBE_PROGRAMS: &str = r#"for name; do
  file=$(command -v -- "$name") && [ -f "$file" ] || continue
  echo "$name $(sha256sum <"$file")"
  case $name in cargo | node | npm | python | python3 | ruby) "$name" --version ;; go) go version ;; esac
done 2>/dev/null; :"#;
const DESCRIBE_TIME_MAX: Duration = Duration::from_secs(120);

impl Project {
    /// The base's own checks stay, under the plan's names for them.
    pub(crate) fn follow(&mut self, plan: &Plan) {
        for check in &mut self.checks {
            match plan.commands.iter().find(|command| command.run == check.run) {
                Some(command) => check.name = command.name.clone(),
                None => check.name += " (unplanned)",
            }
        }
        let new = plan.commands.iter().filter(|command| self.checks.iter().all(|check| check.name != command.name));
        self.checks.extend(Vec::from_iter(new.map(|command| Check::new(&command.name, &command.run))));
    }
}

impl Verifier {
    /// A digest of the programs that the plan's commands name, as a sandbox finds them.
    pub async fn toolchain(&self, project: &Project, plan: &Plan) -> Result<String> {
        let words = plan.commands.iter().flat_map(|command| pattern!(r"[\w./+-]+").find_iter(&command.run));
        let names = words.map(|word| word.as_str()).filter(|word| !word.contains('/') && !word.starts_with('-'));
        let (mut argv, mut described) = (ostler_sandbox::shell(DESCRIBE_PROGRAMS), String::new());
        argv.extend(["toolchain"].into_iter().chain(BTreeSet::from_iter(names.chain(["sh"]))).map(Into::into));
        let workspace = self.workspace(project, &Placement::at(&project.commit, project)).await?;
        let finished =
            self.run_to_end(workspace.job(argv), DESCRIBE_TIME_MAX, |line| described.extend([line, "\n"])).await?;
        let failed = || std::io::Error::other(format!("the toolchain could not be read ({})", finished.ending()));
        Ok(finished.passed().then(|| ostler_core::sha256(described)).ok_or_else(failed)?)
    }

    /// `authorised` holds the plan's tests, and `tree` is the work. Both are on the same base.
    pub(crate) async fn guard_plan(
        &self,
        plan: &Plan,
        rules: &Rules<'_>,
        authorised: &str,
        tree: &str,
        suite: &Suite,
    ) -> Result<Vec<Finding>> {
        let (files, tests) = (compile_globs(&plan.files)?, compile_globs(&plan.tests)?);
        let differing = self.compose(rules, tree, authorised).await?.differing;
        let judge = |Change { path, .. }: Change| {
            let finding = |kind, detail: &str| Some(Finding::new(kind, path.to_string_lossy(), detail));
            match (tests.is_match(&path), differing.contains(&path)) {
                (true, differs) if differs || rules.holds_no_tests(&path) => {
                    finding(FindingKind::OracleChanged, "the plan protects it")
                }
                (_, true) => {
                    finding(FindingKind::Unplanned, "its tests are not those that were authorised; put them back")
                }
                _ if !files.is_match(&path) => {
                    finding(FindingKind::OutOfScope, "the plan does not let it change; put it back")
                }
                _ => None,
            }
        };
        let mut findings = Vec::from_iter(self.mirror.changes(authorised, tree).await?.into_iter().filter_map(judge));
        for run in suite.iter().filter(|run| run.exited_zero) {
            let command = plan.commands.iter().find(|command| command.name == run.name);
            let Some(planned) = command.and_then(|command| command.tests.as_ref()) else { continue };
            let ran = run.inventory.tests.iter().filter(|(_, test)| test.status.ran() && !test.is_group);
            let (planned, ran) = (BTreeSet::from_iter(planned), BTreeSet::from_iter(ran.map(|(id, _)| id)));
            let faults =
                [("did not run", planned.difference(&ran)), ("ran, and are not planned", ran.difference(&planned))];
            let faults = faults.map(|(fault, tests)| (fault, Vec::from_iter(tests))).into_iter();
            let faults = faults
                .filter(|(_, tests)| !tests.is_empty())
                .map(|(fault, tests)| format!("these {fault}: {}", some_of(&tests, 10)));
            let detail = Some(Vec::from_iter(faults).join("; ")).filter(|detail| !detail.is_empty());
            findings.extend(
                detail.map(|detail| Finding::new(FindingKind::Unplanned, format!("check {}", run.name), detail)),
            );
        }
        Ok(findings)
    }
}
