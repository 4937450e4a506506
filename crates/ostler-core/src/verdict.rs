//! The verifier's result for one tree.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Verified,
    NoChange,
    Rejected,
    Tampered,
    MergeConflict,
    Unrunnable,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The tip of the base branch that the change was merged onto.
    pub base: String,
    pub head: String,
    /// The commit whose tree was checked: `head`, or its merge with `base`.
    pub merged: Option<String>,
    pub tree: Option<String>,
    /// A digest of the change alone, the same on any base that it applies to.
    pub patch: Option<String>,
    /// The other runs whose changes were in the tree that was checked.
    pub batch: Vec<String>,
    pub sandboxed: bool,
    pub checks: Vec<Check>,
    pub findings: Vec<Finding>,
    /// Tests that fail on the base and pass now.
    pub red_green: Vec<String>,
    /// What a reader should know that does not block the change.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Check {
    pub name: String,
    pub status: CheckStatus,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Passed,
    /// Failed, and then passed on a retry.
    Flaky,
    Failed,
    /// Failed in a way that a person accepted.
    Accepted,
    Skipped,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Finding {
    pub kind: FindingKind,
    /// The test, check or path that it is about.
    pub subject: String,
    pub detail: String,
    /// A person accepted it, so it no longer blocks.
    pub accepted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Ancestry,
    Conflict,
    Unrunnable,
    CheckFailed,
    TestFailed,
    /// The test fails on the base too. Accepting it holds for the whole repository.
    AlreadyFailing,
    /// The check fails on the base too, and names no test. Accepting it holds for this patch alone.
    CheckAlreadyFailing,
    /// A test that the change is meant to turn green passes only sometimes.
    Flaky,
    HoldoutFailed,
    Secret,
    OutOfScope,
    /// The tests are not exactly those of the plan.
    Unplanned,
    /// A test fails in its frozen form.
    TestChanged,
    /// A test that ran before is now missing, skipped or expected to fail.
    TestLost,
    /// A test frozen by the spec stage was edited.
    OracleChanged,
    RunnerDisarmed,
    ProtectedPath,
}

impl FindingKind {
    /// The change bends what judges it, so it goes to a person and not back to the agent.
    pub fn is_tampering(self) -> bool {
        matches!(
            self,
            Self::TestChanged | Self::TestLost | Self::OracleChanged | Self::RunnerDisarmed | Self::ProtectedPath
        )
    }

    pub fn can_be_accepted(self) -> bool {
        self.is_tampering()
            || matches!(
                self,
                Self::AlreadyFailing | Self::CheckAlreadyFailing | Self::Flaky | Self::Secret | Self::OutOfScope
            )
    }
}

impl Finding {
    pub fn new(kind: FindingKind, subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { kind, subject: subject.into(), detail: detail.into(), accepted: false }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.subject, self.detail)
    }
}

/// A person's acceptance of findings. It lapses when the patch changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Exception {
    pub patch: String,
    pub tree: String,
    pub findings: Vec<(FindingKind, String)>,
}

impl Verdict {
    /// A verdict with nothing checked yet.
    pub fn new(outcome: Outcome, base: &str, head: &str, sandboxed: bool) -> Self {
        Self {
            outcome,
            base: base.into(),
            head: head.into(),
            merged: None,
            tree: None,
            patch: None,
            batch: Vec::new(),
            sandboxed,
            checks: Vec::new(),
            findings: Vec::new(),
            red_green: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub fn open_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| !finding.accepted)
    }

    /// The exception that would clear this verdict, if a person may accept all that blocks it.
    pub fn exception(&self) -> Option<Exception> {
        self.open_findings().next()?;
        self.open_findings().all(|finding| finding.kind.can_be_accepted()).then_some(Exception {
            patch: self.patch.clone()?,
            tree: self.tree.clone()?,
            findings: self.findings.iter().map(|finding| (finding.kind, finding.subject.clone())).collect(),
        })
    }

    /// The first few open findings, one a line.
    pub fn summary(&self) -> String {
        let headline = |finding: &Finding| finding.to_string().lines().next().unwrap_or_default().to_owned();
        self.open_findings().take(5).map(headline).collect::<Vec<_>>().join("\n")
    }
}
