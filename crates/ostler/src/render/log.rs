//! Entries of a run's log.

use console::style;
use jiff::tz::TimeZone;
use ostler_core::Millis;
use ostler_core::text::{self, plain};
use ostler_engine::{LogEntry, RunView};

/// How much of a prompt or a tool's output the short form shows.
const LINES_SHOWN: usize = 12;

pub(super) fn clock(at: Millis, zone: &TimeZone, format: &str) -> String {
    let instant = jiff::Timestamp::from_millisecond(at as i64).unwrap_or_default();
    instant.to_zoned_datetime(zone.clone()).strftime(format).to_string()
}

pub fn log_entry(entry: &LogEntry, full: bool) -> String {
    let name = plain(entry.name.as_deref().unwrap_or(&entry.kind));
    let label = match entry.status.as_deref() {
        None => style(name).bold(),
        Some("success") => style(name).cyan(),
        Some(status) => style(format!("{name} ({status})")).red(),
    };
    let text = plain(&entry.text);
    let is_long_form = full || entry.kind != "tool_call" && entry.name.as_deref() != Some("prompt");
    let shown = if is_long_form { usize::MAX } else { LINES_SHOWN };
    let mut lines: Vec<String> = text
        .lines()
        .take(shown)
        .map(|line| if is_long_form { line.into() } else { line.chars().take(300).collect() })
        .collect();
    lines.extend(
        text.lines()
            .count()
            .checked_sub(shown)
            .filter(|more| *more > 0)
            .map(|more| format!("… {more} more lines, which --full shows")),
    );
    format!("{} {label} {}", style(clock(entry.at, &TimeZone::system(), "%H:%M:%S")).dim(), lines.join("\n         "))
}

/// The entries worth a line of progress. With no status line to show the phase, `with_phases` adds those.
pub fn milestone(entry: &LogEntry, run: &RunView, with_phases: bool) -> Option<String> {
    let line = match &*entry.kind {
        "created" if run.agent == "none" => format!("Proposal {} is being verified.", run.id),
        "created" => format!(
            "Run {} starts from {}, with the {} agent and a cap of {}.",
            run.id, run.base_branch, run.agent, run.caps.usd
        ),
        "note" => entry.text.clone(),
        "governed" if !entry.text.contains(" uses ") => text::first_line(&entry.text, 200)?,
        "waiting" => format!("Waiting: {}", entry.text),
        "attempt" if entry.text != "1" => format!("Attempt {} of {}.", entry.text, run.caps.attempts),
        "verdict" if entry.text.starts_with("rejected") => {
            format!("Rejected: {}", text::first_line(entry.text.split_once('\n')?.1, 200)?)
        }
        "review" if entry.text.starts_with("blocker") => format!("Review {}", entry.text),
        "phase" if with_phases && matches!(&*entry.text, "spec" | "building" | "checking" | "reviewing") => {
            let is_skipped = run.review.status == "skipped" && matches!(&*entry.text, "spec" | "reviewing");
            Some(format!("{}…", entry.text)).filter(|_| !is_skipped)?
        }
        _ => return None,
    };
    Some(style(plain(&line)).for_stderr().dim().to_string())
}
