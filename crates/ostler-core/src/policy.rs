//! The land policy: what a change must meet, whichever door it comes through.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::run::{Run, Unmet};
use crate::verdict::{CheckStatus, Outcome, Verdict};
use crate::{name_of, text};

const FLAKE_RATE_DEFAULT: f64 = 0.05;
/// Marks a result that Ostler did not see for itself.
pub(crate) const ON_THE_FORGE: &str = "on the forge:";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Requirement {
    ChecksGreen,
    Approvals,
    RedGreen,
    Reviewed,
    ChecksConfident,
    #[serde(alias = "signed")]
    SignedCommits,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// A fast-forward where one is possible.
    #[default]
    Merge,
    Squash,
    Rebase,
}

/// A `[land]` table.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub require: Vec<Requirement>,
    pub approvals: u32,
    #[serde(deserialize_with = "rate")]
    pub max_flake_rate: Option<f64>,
    pub deny_packages: Vec<String>,
    #[serde(alias = "deny_licences")]
    pub deny_licenses: Vec<String>,
    pub method: Option<Method>,
    pub hooks: Option<bool>,
    pub pr: Option<bool>,
}

fn rate<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let rate = Some(f64::deserialize(deserializer)?).filter(|rate| (0.0..=1.0).contains(rate));
    rate.map(Some).ok_or_else(|| serde::de::Error::custom("a rate is a number from 0 to 1"))
}

/// How often a check has needed its retry, among the latest trees that it passed on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flakes {
    pub check: String,
    pub flaky: u32,
    pub of: u32,
}

/// What is known of a change when it is about to land.
pub struct Facts<'a> {
    pub run: &'a Run,
    /// On the branch as it is now.
    pub verdict: &'a Verdict,
    pub flakes: &'a [Flakes],
    pub can_sign: bool,
    /// New dependencies that the policy denies, each with the reason.
    pub denied: &'a [String],
}

impl Unmet {
    pub fn new(requirement: &str, problem: impl Into<String>, remedy: &str, command: Option<String>) -> Self {
        Self { requirement: requirement.into(), problem: problem.into(), remedy: remedy.into(), command }
    }
}

impl Policy {
    /// Every requirement of both, at its strictest. Of the choices, those of `nearer` stand.
    pub fn union(self, nearer: Self) -> Self {
        Self {
            require: [self.require, nearer.require].concat(),
            approvals: self.approvals.max(nearer.approvals),
            max_flake_rate: self.max_flake_rate.into_iter().chain(nearer.max_flake_rate).reduce(f64::min),
            deny_packages: [self.deny_packages, nearer.deny_packages].concat(),
            deny_licenses: [self.deny_licenses, nearer.deny_licenses].concat(),
            method: nearer.method.or(self.method),
            hooks: self.hooks.max(nearer.hooks),
            pr: nearer.pr.or(self.pr),
        }
    }

    pub fn requires(&self, requirement: Requirement) -> bool {
        self.require.contains(&requirement)
    }

    pub fn unmet(&self, facts: &Facts<'_>) -> Vec<Unmet> {
        let Facts { run, verdict, .. } = *facts;
        let (id, approvers) = (&run.order.id, run.approvers(verdict.patch.as_deref()));
        let approve = Some(format!("ostler approve {id}")).filter(|_| {
            run.order.proposed_by.is_none()
                && run.approvals.iter().all(|given| Some(&given.patch) != verdict.patch.as_ref())
        });
        let mut unmet = Vec::from_iter(run.heard.obstacle.clone().into_iter().chain(not_green(run, verdict)));
        // With no merged tree, nothing more can be judged.
        if verdict.patch.is_none() {
            return unmet;
        }
        unmet.extend(reported(run));
        if let Some((asked, only)) = run.heard.merging.method.zip(self.method).filter(|(asked, only)| asked != only) {
            let problem = format!("the method is {}, and the policy's is {}", name_of(asked), name_of(only));
            unmet.push(Unmet::new("method", problem, &format!("Merge it with `--{}`.", name_of(only)), None));
        }
        let objectors = run.pull.as_ref().map_or(&run.heard.objectors, |pull| &pull.objectors);
        if !objectors.is_empty() {
            let problem = format!("changes are requested by {}", text::some_of(objectors, 10));
            unmet.push(Unmet::new(
                "no_objection",
                problem,
                "Make them, and have the review approved or dismissed.",
                Some(format!("ostler revise {id}")),
            ));
        }
        let wanted = self.approvals.max(self.requires(Requirement::Approvals).into()) as usize;
        // A swarm is approved as a whole, on its way to the base.
        if approvers.len() < wanted && !run.is_lane() {
            let has_lapsed = run.approvals.iter().any(|approval| Some(&approval.patch) != verdict.patch.as_ref());
            let lapsed = if has_lapsed { "; an earlier one lapsed when the patch changed" } else { "" };
            let problem = format!("it has {} of {}{lapsed}", approvers.len(), text::count(wanted, "approval"));
            unmet.push(Unmet::new(
                "approvals",
                problem,
                "Have someone other than its author approve it.",
                approve.clone(),
            ));
        }
        if self.requires(Requirement::RedGreen) && verdict.red_green.is_empty() && verdict.outcome == Outcome::Verified
        {
            let command = format!("ostler revise {id} -m \"Add a test that fails without the change\"");
            let problem = "no test fails without the change and passes with it";
            unmet.push(Unmet::new(
                "red_green",
                problem,
                "Add such a test.",
                Some(command).filter(|_| run.has_attempt_left()),
            ));
        }
        if self.requires(Requirement::Reviewed) && run.review_status() != "passed" && approvers.is_empty() {
            unmet.push(Unmet::new(
                "reviewed",
                "no reviewer has passed the change",
                "Review it, or run the task again without --quick.",
                approve,
            ));
        }
        if self.requires(Requirement::ChecksConfident) || self.max_flake_rate.is_some() {
            let bound = self.max_flake_rate.unwrap_or(FLAKE_RATE_DEFAULT);
            for Flakes { check, flaky, of } in
                facts.flakes.iter().filter(|it| f64::from(it.flaky) > bound * f64::from(it.of))
            {
                let problem = format!(
                    "check {check} needed a retry on {flaky} of its last {of} trees, and the bound is {}%",
                    bound * 100.0
                );
                unmet.push(Unmet::new(
                    "checks_confident",
                    problem,
                    "Fix what is flaky. The rate falls with each steady pass.",
                    None,
                ));
            }
        }
        if self.requires(Requirement::SignedCommits) && !facts.can_sign {
            let remedy = "Set user.signingkey in git's configuration, and gpg.format for an SSH key.";
            let push_again = run.pull.as_ref().map(|_| format!("ostler publish {id}"));
            unmet.push(Unmet::new(
                "signed_commits",
                "its commits must be signed, and git had no key for that",
                remedy,
                push_again,
            ));
        }
        if !facts.denied.is_empty() {
            let problem = format!("it adds dependencies that the policy denies\n{}", facts.denied.join("\n"));
            let command = Some(format!("ostler revise {id}")).filter(|_| run.has_attempt_left());
            unmet.push(Unmet::new("dependencies", problem, "Do without them.", command));
        }
        unmet
    }
}

fn not_green(run: &Run, verdict: &Verdict) -> Option<Unmet> {
    let (id, branch) = (&run.order.id, &run.order.base_branch);
    let has_run_a_check = verdict.checks.iter().any(|check| check.status != CheckStatus::Skipped);
    let problem =
        format!("on the current {branch}, the verdict is {}\n{}", name_of(verdict.outcome), verdict.summary());
    let (remedy, command) = match verdict.outcome {
        Outcome::Verified if has_run_a_check => return None,
        Outcome::Verified => return Some(Unmet::new("checks_green", "no check ran", "Add one to ostler.toml.", None)),
        Outcome::NoChange => {
            return Some(Unmet::new(
                "has_change",
                format!("{branch} already has the same change"),
                "Nothing is left to do.",
                None,
            ));
        }
        Outcome::Unrunnable => ("Make the checks run on the base, and land again.", Some(format!("ostler land {id}"))),
        _ if goes_back(run, verdict) => {
            ("Landing sends it back to the agent. It lands once that is put right.", Some(format!("ostler land {id}")))
        }
        _ if run.order.proposed_by.is_some() => ("Put that right, and propose it again.", None),
        _ if run.governance.is_some() && !run.has_attempt_left() => {
            ("Its attempts or caps are used up. Start again from its plan.", Some(format!("ostler plan {id}")))
        }
        _ if run.has_attempt_left() => {
            ("Put the base right and land again, or send it back to the agent.", Some(format!("ostler revise {id}")))
        }
        _ => (
            "No attempt is left. Grant one to send it back to the agent.",
            Some(format!("ostler revise {id} --attempts 1")),
        ),
    };
    let requirement = if verdict.outcome == Outcome::MergeConflict { "mergeable" } else { "checks_green" };
    Some(Unmet::new(requirement, problem, remedy, command))
}

/// Whether the agent is to put right, unasked, what a newer base has brought. A base that is red by itself is not
/// the agent's to pay for.
pub fn goes_back(run: &Run, verdict: &Verdict) -> bool {
    matches!(verdict.outcome, Outcome::Rejected | Outcome::MergeConflict)
        && verdict.open_findings().any(|finding| !finding.kind.can_be_accepted())
        && run.has_attempt_left()
}

fn reported(run: &Run) -> Option<Unmet> {
    let (id, results) = (&run.order.id, run.pull.as_ref().map_or(&run.heard.results, |pull| &pull.results));
    let named = |passed: Option<bool>| {
        Vec::from_iter(results.iter().filter(|result| result.passed == passed).map(|result| &result.name))
    };
    let (problem, remedy, command) = match (&named(Some(false))[..], &named(None)[..]) {
        ([], []) => return None,
        ([], running) => {
            (format!("still running {ON_THE_FORGE} {}", text::some_of(running, 10)), "Wait, and land again.", "land")
        }
        (failed, _) => (
            format!("failed {ON_THE_FORGE} {}", text::some_of(failed, 10)),
            "Send the failures back to the agent.",
            "revise",
        ),
    };
    Some(Unmet::new("checks_green", problem, remedy, Some(format!("ostler {command} {id}"))))
}

impl Run {
    /// Those who approve of this very patch, here or on the forge, whichever are more. One person has two names.
    pub fn approvers(&self, patch: Option<&str>) -> BTreeSet<&str> {
        let here =
            self.approvals.iter().filter(|approval| Some(&*approval.patch) == patch).map(|approval| &approval.by);
        let there =
            self.pull.iter().filter(|pull| pull.commit_for(&self.work.head).is_some()).flat_map(|pull| &pull.approvers);
        let here: BTreeSet<&str> =
            here.filter(|by| Some(*by) != self.order.proposed_by.as_ref()).map(String::as_str).collect();
        std::cmp::max_by_key(here, there.chain(&self.heard.approvers).map(String::as_str).collect(), BTreeSet::len)
    }

    /// What to tell the agent about a verdict against its work.
    pub fn corrections_for(&self, verdict: &Verdict) -> Vec<String> {
        let branch = &self.order.base_branch;
        let is_behind = verdict.base != self.order.base && verdict.merged.as_ref() != Some(&verdict.head);
        let first = is_behind.then(|| {
            format!(
                "`{branch}` has moved, and what follows was found with it merged in. Run `git merge {branch}` first."
            )
        });
        first.into_iter().chain(verdict.open_findings().map(ToString::to_string)).collect()
    }

    /// Within every cap.
    pub fn has_attempt_left(&self) -> bool {
        let left = self.caps_left();
        left.attempts > 0 && left.usd.0 > 0 && left.time_ms > 0 && left.tokens != Some(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proposal::{Approval, Pull, Reported};
    use crate::run::{Caps, Order};
    use crate::verdict::Check;

    fn unmet(policy: &Policy, run: &Run, checks: usize, flaky: u32, of: u32) -> Vec<String> {
        let checks = vec![Check { name: "test".into(), status: CheckStatus::Passed, detail: String::new() }; checks];
        let verdict = &Verdict { checks, patch: Some("p".into()), ..Verdict::new(Outcome::Verified, "b", "h", true) };
        let facts =
            Facts { run, verdict, flakes: &[Flakes { check: "test".into(), flaky, of }], can_sign: false, denied: &[] };
        policy.unmet(&facts).into_iter().map(|unmet| unmet.requirement).collect()
    }

    #[test]
    fn green_is_never_met_by_no_checks_or_by_a_report() {
        let mut run = Run::new(Order::default(), Caps::default());
        assert!(unmet(&Policy::default(), &run, 1, 0, 0).is_empty());
        run.pull =
            Some(Pull { results: vec![Reported { name: "test".into(), passed: Some(true) }], ..Pull::default() });
        assert_eq!(unmet(&Policy::default(), &run, 0, 0, 0), ["checks_green"]);
    }

    #[test]
    fn approvals_count_people_once_and_not_the_author_or_another_patch() {
        let policy = Policy { approvals: 2, ..Policy::default() }.union(Policy { approvals: 1, ..Policy::default() });
        let mut run = Run::new(Order { proposed_by: Some("author".into()), ..Order::default() }, Caps::default());
        let given = [("author", "p"), ("one", "p"), ("one", "p"), ("two", "old"), ("two", "p")];
        for (by, patch) in given {
            assert_eq!(unmet(&policy, &run, 1, 0, 0), ["approvals"]);
            run.approvals.push(Approval { by: by.into(), patch: patch.into() });
        }
        assert!(unmet(&policy, &run, 1, 0, 0).is_empty());
    }

    #[test]
    fn a_steadily_green_check_is_confident_from_its_first_pass() {
        let (policy, run) = (
            Policy { require: vec![Requirement::ChecksConfident], ..Policy::default() },
            Run::new(Order::default(), Caps::default()),
        );
        let is_met = |(flaky, of)| unmet(&policy, &run, 1, flaky, of).is_empty();
        assert_eq!([(0, 1), (0, 50), (1, 20), (1, 19), (3, 50)].map(is_met), [true, true, true, false, false]);
    }
}
