//! A verdict, for a terminal and for a pull request.

use console::{StyledObject, style};
use ostler_core::name_of;
use ostler_core::text::{self, plain};
use ostler_core::verdict::{Check, CheckStatus, Finding, Outcome, Verdict};

use super::row;

/// A short report names this many findings, and counts the rest.
const FINDINGS_SHOWN: usize = 8;

pub(super) fn headline(outcome: Outcome) -> StyledObject<&'static str> {
    match outcome {
        Outcome::Verified => style("Verified").green(),
        Outcome::NoChange => style("No change").yellow(),
        Outcome::Rejected => style("Rejected").red(),
        Outcome::Tampered => style("Tampered").red(),
        Outcome::MergeConflict => style("Merge conflict").red(),
        Outcome::Unrunnable => style("Checks cannot run").red(),
    }
    .bold()
}

pub fn verdict(verdict: &Verdict) -> String {
    format!("{}\n{}", headline(verdict.outcome), rows(verdict, true))
}

/// `in_full` adds every finding, and the failing checks' own words.
pub(super) fn rows(verdict: &Verdict, in_full: bool) -> String {
    let mut rows = String::new();
    for check in &verdict.checks {
        rows += &row("check", &format!("{} {}: {}", check.name, name_of(check.status), tally(check)));
    }
    if !verdict.red_green.is_empty() {
        rows += &row("red→green", &text::some_of(&verdict.red_green, if in_full { 8 } else { 2 }));
    }
    let (accepted, open): (Vec<&Finding>, Vec<&Finding>) =
        verdict.findings.iter().partition(|finding| finding.accepted);
    let shown = if in_full { open.len() } else { FINDINGS_SHOWN };
    for (number, finding) in open.iter().take(shown).enumerate() {
        let whole = finding.to_string();
        let (first, output) = whole.split_once('\n').unwrap_or((&whole, ""));
        let needs_words = number == 0 && !finding.kind.is_tampering();
        let output = if in_full { output.into() } else { text::tail(output, if needs_words { 700 } else { 0 }) };
        rows += &row("finding", &format!("{first}\n{}", output.trim_end_matches("…\n")));
    }
    if open.len() > shown {
        rows += &row("", &format!("and {} more", open.len() - shown));
    }
    if !accepted.is_empty() {
        rows +=
            &row("accepted", &text::some_of(&accepted.iter().map(|finding| &finding.subject).collect::<Vec<_>>(), 5));
    }
    rows + &verdict.notes.iter().map(|note| row("note", note)).collect::<String>()
}

/// "292 of 298" beside "failed" would read as 292 failures.
fn tally(check: &Check) -> String {
    let is_count = check.status != CheckStatus::Passed && check.detail.starts_with(|c: char| c.is_ascii_digit());
    if is_count { check.detail.replacen(" of ", " passed of ", 1) } else { check.detail.clone() }
}

/// Text as a code span, where nothing in it can be markup, a mention or a closing keyword.
fn code(text: &str) -> String {
    let text = plain(text).replace('\n', " ");
    let fence = "`".repeat(longest_run_of_backticks(&text) + 1);
    format!("{fence} {text} {fence}")
}

fn longest_run_of_backticks(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}

pub fn markdown(verdict: &Verdict) -> String {
    let title = headline(verdict.outcome).force_styling(false);
    let (head, base) = (text::short_sha(&verdict.head), text::short_sha(&verdict.base));
    let mut page = format!("## Ostler: {title}\n\n`{head}`, merged onto `{base}`.\n");
    let mut section = |title: &str, items: Vec<String>| {
        if !items.is_empty() {
            page += &format!("\n### {title}\n\n{}", items.iter().map(|item| format!("- {item}\n")).collect::<String>());
        }
    };
    let check = |check: &Check| format!("{} **{}**: {}", code(&check.name), name_of(check.status), tally(check));
    section("Checks", verdict.checks.iter().map(check).collect());
    let finding = |finding: &Finding| {
        let (first, output) = finding.detail.split_once('\n').unwrap_or((&finding.detail, ""));
        let fence = "`".repeat(longest_run_of_backticks(output).max(2) + 1);
        let block = format!("\n\n{fence}\n{}\n{fence}", plain(output)).replace('\n', "\n  ");
        let accepted = if finding.accepted { " (accepted)" } else { "" };
        format!(
            "**{}**{accepted} {}: {}{}",
            name_of(finding.kind),
            code(&finding.subject),
            code(first),
            if output.is_empty() { "" } else { &block }
        )
    };
    section("Findings", verdict.findings.iter().map(finding).collect());
    let more = verdict.red_green.len().checked_sub(50).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    section("Red to green", verdict.red_green.iter().take(50).map(|test| code(test)).chain(more).collect());
    section("Notes", verdict.notes.iter().map(|note| code(note)).collect());
    page
}
