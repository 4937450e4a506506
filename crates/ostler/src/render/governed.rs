//! A governed run's plan, and the conditions of its acceptance.

use ostler_core::name_of;
use ostler_core::text::visible;
use ostler_engine::{Governed, plan_text};

use super::row;

/// Still a plan file, with the review in comments.
pub fn plan(governed: &Governed) -> String {
    let mut remarks = Vec::from_iter(
        governed.facts.tests_commit.iter().map(|commit| format!("Its tests are those of commit {commit}.")),
    );
    match &governed.facts.plan_review {
        None => {
            remarks.extend(["It has not passed review.".into()].into_iter().chain(governed.facts.objections.clone()))
        }
        Some(review) if review.findings.is_empty() => remarks.push("Its reviewer found nothing.".into()),
        Some(review) => {
            remarks.extend(review.findings.iter().map(|it| format!("Review, {}: {}", name_of(it.severity), it.title)))
        }
    }
    remarks.extend(governed.digest.iter().map(|digest| format!("Digest: {digest}")));
    let comments: String = remarks.iter().map(|remark| format!("# {remark}\n")).collect();
    visible(&format!("{}\n{comments}", governed.facts.plan.as_ref().map(plan_text).unwrap_or_default()))
}

pub(super) fn rows(governed: &Governed, with_met: bool, with_unmet: bool) -> String {
    let facts = &governed.facts;
    let shown = governed
        .conditions
        .iter()
        .filter(|condition| facts.sealed.is_some() && if condition.met == Some(false) { with_unmet } else { with_met });
    let mut rows = String::from_iter(shown.map(|condition| {
        row(
            condition.met.map_or("unchecked", |met| if met { "met" } else { "NOT MET" }),
            &format!("{}: {}", condition.name, condition.detail),
        )
    }));
    rows.extend(
        facts
            .waiver
            .iter()
            .filter(|_| facts.sealed.is_none())
            .map(|waiver| row("waived", &format!("the same provider may review, by {}", waiver.by))),
    );
    rows.extend(facts.acceptance.iter().map(|signoff| row("accepted", &format!("by {}", signoff.by))));
    rows.extend(facts.export.iter().map(|export| {
        row(if export.is_complete { "exported" } else { "exporting" }, &format!("to {}", export.folder))
    }));
    rows.extend(governed.checkpoint.iter().map(|checkpoint| row("checkpoint", checkpoint)));
    rows
}
