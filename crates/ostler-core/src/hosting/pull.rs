//! Between a pull request and its run: what the one tells the other, and how the run's answers read there.

use serde::{Deserialize, Serialize};

use super::{Person, ReportState};
use crate::lifecycle::Phase;
use crate::policy::{Method, ON_THE_FORGE};
use crate::proposal::Reported;
use crate::run::{Run, Unmet};
use crate::verdict::{CheckStatus, Outcome};
use crate::{name_of, text};

/// The name of the server's own result for a commit. No one else can report under it.
pub const VERDICT_NAME: &str = "ostler";

/// The verdict against another branch than the default has that branch after a slash.
pub fn is_verdict(name: &str) -> bool {
    name.split('/').next().is_some_and(|first| first.eq_ignore_ascii_case(VERDICT_NAME))
}

/// The pull request that a server's run is for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PullPlace {
    pub repo: String,
    pub number: u64,
}

/// What a pull request brings to its run's landing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heard {
    pub approvers: Vec<String>,
    pub objectors: Vec<String>,
    pub results: Vec<Reported>,
    /// Such as that it is a draft.
    pub obstacle: Option<Unmet>,
    pub accepted_by: Option<String>,
    pub merging: Merging,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Merging {
    pub by: Person,
    pub method: Option<Method>,
    pub message: Option<String>,
}

impl Run {
    /// Its verdict as a commit's status.
    pub fn as_status(&self) -> (ReportState, String) {
        let verdict = match &self.verdict {
            _ if self.phase != Phase::Done && !self.is_settled() => {
                return (ReportState::Pending, "Being verified".into());
            }
            Some(verdict) if self.phase == Phase::Done || verdict.outcome != Outcome::Verified => verdict,
            _ => {
                return (
                    ReportState::Error,
                    text::first_line(self.detail.as_deref().unwrap_or_default(), 300).unwrap_or_default(),
                );
            }
        };
        let ran = verdict.checks.iter().filter(|check| check.status != CheckStatus::Skipped).count();
        let faults =
            text::first_line(&verdict.summary().replace('\n', "; "), 300).unwrap_or("it changes nothing".into());
        match verdict.outcome {
            Outcome::Verified if ran == 0 => (ReportState::Error, "No check ran".into()),
            Outcome::Verified => {
                let accepted = if verdict.findings.is_empty() { "" } else { ", with findings that a person accepted" };
                let (base, turned) = (text::short_sha(&verdict.base), text::count(verdict.red_green.len(), "test"));
                (
                    ReportState::Success,
                    format!("Verified on {base}{accepted}: {}, {turned} from red to green", text::count(ran, "check")),
                )
            }
            Outcome::Unrunnable => (ReportState::Error, format!("The checks cannot run: {faults}")),
            outcome => (ReportState::Failure, format!("{}: {faults}", name_of(outcome).replace('_', " "))),
        }
    }

    /// The same refusal, with a remedy for someone who has git and gh.
    pub fn remedied_on_pull(&self, unmet: Unmet, number: u64) -> Unmet {
        let (verdict, checks) = (self.verdict.as_ref(), format!("gh pr checks {number}"));
        let (remedy, command) = match &*unmet.requirement {
            "checks_green" if unmet.problem.contains(ON_THE_FORGE) => ("Have those report a success.", Some(checks)),
            "checks_green" if verdict.is_some_and(|verdict| verdict.exception().is_some()) => {
                ("Push a fix, or have an admin accept the findings.", Some(format!("ostler pr accept {number}")))
            }
            "checks_green" if verdict.is_some_and(|verdict| verdict.outcome == Outcome::Unrunnable) => (
                "Make the checks run on the base. An admin can name one with `ostler repo set --check COMMAND`.",
                Some(format!("ostler pr verify {number}")),
            ),
            "checks_green" => ("Push a fix.", Some(format!("ostler pr show {number}"))),
            "mergeable" => ("Merge the base into its branch, resolve the conflict, and push.", None),
            "approvals" | "reviewed" => {
                ("Have a person who pushed none of it approve it.", Some(format!("gh pr review {number} --approve")))
            }
            "no_objection" => {
                ("Make them, and have that reviewer approve.", Some(format!("gh pr view {number} --comments")))
            }
            "signed_commits" => ("The server cannot sign commits. Take that out of the policy.", None),
            "landing" => ("Merge it again.", None),
            _ => return Unmet { command: unmet.command.filter(|command| command.starts_with("gh ")), ..unmet },
        };
        Unmet { remedy: remedy.into(), command, ..unmet }
    }
}
