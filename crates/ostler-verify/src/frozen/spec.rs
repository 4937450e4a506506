//! What the spec stage did to the tests.

use crate::judge::Comparison;
use crate::suite::Trial;
use crate::{Project, Result, Verifier};

#[derive(Debug, Default)]
pub struct SpecReview {
    /// The files whose tests it wrote or changed.
    pub files: Vec<String>,
    /// Existing tests that now expect something else.
    pub changed_expectations: Vec<String>,
}

impl Verifier {
    /// Runs the old and the new form of the tests on the same code. A test that fares differently has changed.
    pub async fn review_spec(&self, project: &Project, start: &str, spec: &str) -> Result<SpecReview> {
        if start == spec {
            return Ok(SpecReview::default());
        }
        let base = self.try_base(project).await?;
        let rules = self.rules(project, &base.suite).await?;
        let start_tree = self.mirror.tree_of(start).await?;
        let composed = self.compose(&rules, &start_tree, spec).await?;
        let files = composed.differing.iter().map(|path| path.to_string_lossy().into_owned()).collect();
        if composed.differing.is_empty() {
            return Ok(SpecReview::default());
        }
        let old = Trial { tree: &start_tree, commit: Some(start), ..base.trial(project) };
        let new = Trial { tree: &composed.tree, commit: None, with_lint: false, ..old.clone() };
        let (old_run, new_run) = tokio::try_join!(self.run_suite(&old), self.run_suite(&new))?;
        let edits = self.test_edits(&start_tree, &composed.tree).await?;
        let compare = |new: &crate::suite::CheckRun| {
            let old = old_run.iter().find(|old| old.name == new.name);
            old.map(|old| Comparison { before: old, after: new, edits: Some(&edits) }.changed_expectations())
                .unwrap_or_default()
        };
        Ok(SpecReview { files, changed_expectations: new_run.iter().flat_map(compare).collect() })
    }
}
