//! The conditions of acceptance. Nobody can declare one met.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ATTEMPTS_MAX, Governance, Plan, Role, Sealed};
use crate::run::Run;
use crate::text::{count, some_of};
use crate::verdict::{CheckStatus, FindingKind, Outcome, Verdict};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Condition {
    pub name: String,
    /// Null for the record until it is checked, which `ship` does.
    pub met: Option<bool>,
    pub detail: String,
}

/// Why it holds, or why not.
type Finding = Result<String, String>;

impl Condition {
    /// Those that fail, one a line.
    pub fn failures(conditions: &[Self]) -> Option<String> {
        let failing = conditions.iter().filter(|condition| condition.met == Some(false));
        let lines: Vec<String> = failing.map(|condition| format!("{}: {}", condition.name, condition.detail)).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}

impl Run {
    /// `record_faults` is what a check of the record found, if one was made.
    pub fn conditions(&self, record_faults: Option<&[String]>) -> Vec<Condition> {
        let Some(governance) = &self.governance else { return Vec::new() };
        let attempts = governance.earlier_attempts + self.attempts;
        let sealed = || self.sealed().ok_or_else(|| "nothing is sealed yet".to_owned());
        let plan = || governance.plan.as_ref().ok_or_else(|| "there is no plan yet".to_owned());
        let made = format!("{} of at most {ATTEMPTS_MAX}", count(attempts as usize, "attempt"));
        let findings = [
            ("authorised", governance.authorised()),
            ("bound", sealed().and_then(bound)),
            ("criteria", sealed().and_then(|sealed| criteria(plan()?, sealed))),
            ("commands", sealed().and_then(|sealed| commands(plan()?, verdict(sealed)?))),
            ("independent", sealed().and_then(|sealed| governance.independent(sealed))),
            ("providers", governance.providers()),
            ("blockers", governance.unblocked()),
            ("scope", sealed().and_then(|sealed| in_scope(verdict(sealed)?))),
            ("attempts", if attempts <= ATTEMPTS_MAX { Ok(made) } else { Err(made) }),
        ];
        let record = match record_faults {
            Some([]) => Some(Ok("it verifies".into())),
            Some(faults) => Some(Err(some_of(faults, 5))),
            None => governance.acceptance.as_ref().map(|_| Ok("it verified when the change was accepted".into())),
        };
        let condition = |(name, finding): (&str, Option<Finding>)| Condition {
            name: name.into(),
            met: finding.as_ref().map(Result::is_ok),
            detail: finding.map_or("it is checked on shipping".into(), |finding| finding.unwrap_or_else(|why| why)),
        };
        findings
            .into_iter()
            .map(|(name, finding)| (name, Some(finding)))
            .chain([("record", record)])
            .map(condition)
            .collect()
    }
}

impl Governance {
    fn authorised(&self) -> Finding {
        let (review, signoff) =
            self.plan_review.as_ref().zip(self.authorisation.as_ref()).ok_or("no person has authorised a plan")?;
        let is_same =
            Some(&review.of) == self.plan_digest().as_ref() && Some(&signoff.digest) == self.digest().as_ref();
        match review.blockers().next() {
            _ if !is_same => Err("the plan or its review is not the one that was authorised".into()),
            Some(blocker) => Err(format!("the plan's review has a blocker: {blocker}")),
            None => Ok(format!("by {}", signoff.by)),
        }
    }

    fn independent(&self, sealed: &Sealed) -> Finding {
        let (validation, review) =
            sealed.validation.as_ref().zip(sealed.review.as_ref()).ok_or("it is not both validated and reviewed")?;
        let roles_of = |session: &String| {
            Vec::from_iter(self.seats.iter().filter(|seat| seat.session == *session).map(|seat| seat.role))
        };
        match (&roles_of(&validation.session)[..], &roles_of(&review.session)[..]) {
            ([Role::Validator], [Role::Reviewer]) => Ok("validator and reviewer had no other role".into()),
            ([Role::Validator], _) => Err(format!("the reviewer's session {} had another role", review.session)),
            _ => Err(format!("the validator's session {} had another role", validation.session)),
        }
    }

    fn providers(&self) -> Finding {
        if let Some(waiver) = &self.waiver {
            return Ok(format!("waived by {}: {}", waiver.by, waiver.reason));
        }
        self.plan_providers()?;
        self.apart(Role::Author, Role::Reviewer)
    }

    /// A plan that a person wrote, for tests that exist, has no provider to differ from.
    pub fn plan_providers(&self) -> Result<(), String> {
        let is_due = self.waiver.is_none() && self.last_session(Role::Planner).is_some();
        is_due.then(|| self.apart(Role::Planner, Role::PlanReviewer)).transpose().map(drop)
    }

    fn apart(&self, maker: Role, judge: Role) -> Finding {
        let name = |role| crate::name_of(role).replace('_', " ");
        let providers = |role| {
            let seats = self.seats.iter().filter(|seat| seat.role == role);
            let used: BTreeSet<&String> = seats.flat_map(|seat| &seat.providers).collect();
            let unknown = || format!("no provider is known to have answered the {}", name(role));
            Some(Vec::from_iter(used)).filter(|used| !used.is_empty()).ok_or_else(unknown)
        };
        let (makers, judges) = (providers(maker)?, providers(judge)?);
        match judges.iter().find(|provider| makers.contains(provider)) {
            Some(shared) => Err(format!("the {} and the {} both used {shared}", name(maker), name(judge))),
            None => Ok(format!("{} judged {}", some_of(&judges, 3), some_of(&makers, 3))),
        }
    }

    fn unblocked(&self) -> Finding {
        let describe =
            |blocker: &super::Blocker| format!("{} of attempt {}: {}", blocker.id, blocker.attempt, blocker.title);
        match &Vec::from_iter(self.open_blockers().map(describe))[..] {
            [] => Ok(format!("none is open, of {}", self.blockers.len())),
            open => Err(open.join("\n")),
        }
    }
}

fn verdict(sealed: &Sealed) -> Result<&Verdict, String> {
    sealed.verdict.as_ref().ok_or("the commands have not run on the sealed tree".into())
}

fn bound(sealed: &Sealed) -> Finding {
    let results = [
        ("verdict", sealed.verdict.as_ref().map(|verdict| verdict.tree.as_ref() == Some(&sealed.tree))),
        ("validation", sealed.validation.as_ref().map(|validation| validation.of == sealed.commit)),
        ("review", sealed.review.as_ref().map(|review| review.of == sealed.commit)),
    ];
    match results.into_iter().find(|(_, is_bound)| *is_bound != Some(true)) {
        Some((result, None)) => Err(format!("the sealed tree has no {result}")),
        Some((result, _)) => Err(format!("the {result} is of another tree")),
        None => Ok(format!("to tree {}", sealed.tree)),
    }
}

fn criteria(plan: &Plan, sealed: &Sealed) -> Finding {
    let results = &sealed.validation.as_ref().ok_or("it is not validated")?.results;
    let is_shown = |id: &&String| {
        let mut about = results.iter().filter(|result| result.criterion == **id).peekable();
        about.peek().is_some() && about.all(|result| result.passed && !result.evidence.is_empty())
    };
    match &Vec::from_iter(plan.criteria.iter().map(|criterion| &criterion.id).filter(|id| !is_shown(id)))[..] {
        [] => Ok(format!("{0} of {0} passed, citing evidence", plan.criteria.len())),
        unshown => Err(format!("not shown to pass: {}", some_of(unshown, 20))),
    }
}

fn commands(plan: &Plan, verdict: &Verdict) -> Finding {
    let has_passed = |name: &&String| {
        let is_pass = |status| matches!(status, CheckStatus::Passed | CheckStatus::Flaky);
        verdict.checks.iter().any(|check| check.name == **name && is_pass(check.status))
    };
    let unpassed = Vec::from_iter(plan.commands.iter().map(|command| &command.name).filter(|name| !has_passed(name)));
    let is_about_scope = |finding: &crate::verdict::Finding| finding.kind == FindingKind::OutOfScope;
    let is_sound = verdict.outcome == Outcome::Verified || verdict.open_findings().next().is_some();
    match verdict.open_findings().find(|finding| !is_about_scope(finding)) {
        _ if !unpassed.is_empty() => Err(format!("did not run and pass: {}", some_of(&unpassed, 20))),
        Some(finding) => Err(finding.to_string().lines().next().unwrap_or_default().into()),
        None if !is_sound => Err(format!("the verdict is {}", crate::name_of(verdict.outcome))),
        None => Ok(format!("{} passed, with the planned tests", count(plan.commands.len(), "command"))),
    }
}

fn in_scope(verdict: &Verdict) -> Finding {
    let outside = verdict.findings.iter().filter(|finding| finding.kind == FindingKind::OutOfScope);
    match &Vec::from_iter(outside.map(|finding| &finding.subject))[..] {
        [] => Ok("only planned files changed".into()),
        outside => Err(format!("outside the plan: {}", some_of(outside, 20))),
    }
}

#[cfg(test)]
mod tests {
    use super::super::*;
    use crate::run::{Caps, Order};
    use crate::verdict::{Check, CheckStatus, Finding, FindingKind, Outcome};

    fn acceptable() -> Run {
        let mut run =
            Run { attempts: 1, ..Run::new(Order { start: "head".into(), ..Order::default() }, Caps::default()) };
        let mut governance = Governance::default();
        let roles = [Role::Planner, Role::PlanReviewer, Role::Author, Role::Validator, Role::Reviewer];
        for (role, provider) in roles.into_iter().zip(["a", "b", "a", "a", "b"]) {
            let session = crate::name_of(role);
            governance.learn(Fact::Seated { role, session: session.clone(), agent: "x".into() }, 0);
            governance.learn(Fact::Answered { session, provider: provider.into(), model: "m".into() }, 0);
        }
        let plan = Plan {
            criteria: vec![Criterion { id: "c".into(), text: "It works".into() }],
            commands: vec![PlannedCommand { name: "test".into(), run: "true".into(), tests: None }],
            ..Plan::default()
        };
        governance.learn(Fact::Planned { plan: plan.into(), tests_commit: "tests".into() }, 0);
        let opinion = |session: &str, of| Opinion { session: session.into(), of, findings: Vec::new() };
        governance.plan_review = Some(opinion("plan_reviewer", governance.plan_digest().unwrap()));
        governance.authorisation = Some(Signoff { by: "me".into(), at: 1, digest: governance.digest().unwrap() });
        let checks = vec![Check { name: "test".into(), status: CheckStatus::Passed, detail: String::new() }];
        let results =
            vec![Assessment { criterion: "c".into(), passed: true, evidence: vec!["e".into()], note: "".into() }];
        governance.sealed = Some(Sealed {
            attempt: 1,
            commit: "head".into(),
            tree: "tree".into(),
            verdict: Some(Verdict {
                checks,
                tree: Some("tree".into()),
                ..Verdict::new(Outcome::Verified, "", "head", true)
            }),
            validation: Some(Validation { session: "validator".into(), of: "head".into(), results }),
            review: Some(opinion("reviewer", "head".into())),
        });
        run.governance = Some(governance.into());
        run
    }

    fn failing(run: &Run, faults: &[String]) -> Vec<String> {
        let conditions = run.conditions(Some(faults)).into_iter();
        conditions.filter(|condition| condition.met != Some(true)).map(|condition| condition.name).collect()
    }

    #[test]
    fn each_condition_fails_alone_and_is_named() {
        fn sealed(governance: &mut Governance) -> &mut Sealed {
            governance.sealed.as_mut().unwrap()
        }
        fn verdict(governance: &mut Governance) -> &mut Verdict {
            sealed(governance).verdict.as_mut().unwrap()
        }
        fn validation(governance: &mut Governance) -> &mut Validation {
            sealed(governance).validation.as_mut().unwrap()
        }
        type Fault = fn(&mut Governance);
        let faults: [(&str, Fault); 20] = [
            ("authorised", |it| it.authorisation = None),
            ("authorised", |it| it.plan.as_mut().unwrap().files.push("*".into())),
            ("authorised", |it| it.tests_commit = Some("other".into())),
            ("authorised", |it| it.plan_review.as_mut().unwrap().session = "other".into()),
            ("bound", |it| verdict(it).tree = Some("other".into())),
            ("bound", |it| validation(it).of = "other".into()),
            ("bound", |it| sealed(it).review.as_mut().unwrap().of = "other".into()),
            ("criteria", |it| validation(it).results[0].passed = false),
            ("criteria", |it| validation(it).results[0].evidence.clear()),
            ("criteria", |it| validation(it).results.clear()),
            ("commands", |it| verdict(it).checks[0].status = CheckStatus::Skipped),
            ("commands", |it| verdict(it).findings.push(Finding::new(FindingKind::Unplanned, "t", ""))),
            ("independent", |it| validation(it).session = "author".into()),
            ("independent", |it| sealed(it).review.as_mut().unwrap().session = "validator".into()),
            ("providers", |it| it.seats[4].providers.extend(["a".into()])),
            ("providers", |it| it.seats[1].providers.extend(["a".into()])),
            ("providers", |it| it.seats[2].providers.clear()),
            ("blockers", |it| it.raise(1, None, "Wrong".into())),
            ("scope", |it| verdict(it).findings.push(Finding::new(FindingKind::OutOfScope, "f", ""))),
            ("attempts", |it| (it.earlier_attempts, sealed(it).attempt) = (3, 4)),
        ];
        assert!(failing(&acceptable(), &[]).is_empty());
        assert_eq!(failing(&acceptable(), &["edited".into()]), ["record"]);
        for (number, (name, fault)) in faults.into_iter().enumerate() {
            let mut run = acceptable();
            fault(run.governance.as_mut().unwrap());
            assert_eq!(failing(&run, &[]), [name], "fault {number}");
            run.governance.as_mut().unwrap().waiver = Some(Waiver { by: "me".into(), reason: "One key".into() });
            assert_eq!(failing(&run, &[]).is_empty(), name == "providers", "fault {number}, with a waiver");
        }
    }

    #[test]
    fn results_lapse_when_the_work_moves_on() {
        let mut run = acceptable();
        run.work.head = "later".into();
        assert_eq!(failing(&run, &[]), ["bound", "criteria", "commands", "independent", "scope"]);
    }
}
