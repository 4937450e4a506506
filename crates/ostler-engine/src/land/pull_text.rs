//! What a pull request says. All that an agent or a test could have written is in a code span.

use ostler_core::money::Spend;
use ostler_core::run::Run;
use ostler_core::verdict::Verdict;
use ostler_core::{name_of, text};
use ostler_forge::text::code;

/// The whole stays well below a forge's limit on a body.
const ITEMS_MAX: usize = 30;

fn quoted(text: &str) -> String {
    code(&text::first_line(text, 300).unwrap_or_default())
}

fn section(heading: &str, items: Vec<String>) -> String {
    let more = items.len().checked_sub(ITEMS_MAX).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    let list: String = items.into_iter().take(ITEMS_MAX).chain(more).map(|item| format!("- {item}\n")).collect();
    if list.is_empty() { list } else { format!("\n### {heading}\n\n{list}") }
}

pub(super) fn summary(verdict: &Verdict, spent: Spend) -> String {
    let cost = spent.known_cost().map_or("an unknown cost".into(), |cost| cost.to_string());
    let sandbox = if verdict.sandboxed { "" } else { ", with no sandbox" };
    format!("Verified{sandbox}: {} from red to green, for {cost}", text::count(verdict.red_green.len(), "test"))
}

pub(super) fn body(run: &Run, verdict: &Verdict, spent: Spend, commit: &str) -> String {
    let issue = Some(run.intent())
        .filter(|intent| intent.starts_with('#'))
        .map(|issue| format!("For {issue}.\n\n"))
        .unwrap_or_default();
    let check = |check: &ostler_core::verdict::Check| {
        format!("{} {}: {}", quoted(&check.name), name_of(check.status), quoted(&check.detail))
    };
    format!(
        "{issue}**{}.** Agent: {}. Review: {}.\n{}{}{}\nThe signed record of run {} is in `refs/notes/ostler`. To check it: `ostler verify {} --key KEY.pem`\n",
        summary(verdict, spent),
        quoted(&run.order.agent),
        run.review_status().replace('_', " "),
        section("Checks", verdict.checks.iter().map(check).collect()),
        section("Red to green", verdict.red_green.iter().map(|test| quoted(test)).collect()),
        section(
            "Accepted by a person",
            verdict
                .findings
                .iter()
                .map(|finding| format!("{}: {}", name_of(finding.kind), quoted(&finding.subject)))
                .collect()
        ),
        run.order.id,
        text::short_sha(commit),
    )
}
