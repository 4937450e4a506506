//! What the chart of spend and the picture of lineage are drawn from.

use jiff::ToSpan;
use ostler_core::money::MicroUsd;
use ostler_core::name_of;
use ostler_core::text::{count, first_line, short_sha};
use ostler_engine::record::SessionView;
use ostler_engine::{CostReport, RunView};

pub(super) const CHART_DAYS: u32 = 30;

pub(super) struct Bar {
    pub day: String,
    pub spent: MicroUsd,
    /// Of the highest.
    pub percent: u64,
}

/// One for every day, oldest first.
pub(super) fn bars(report: &CostReport, zone: jiff::tz::TimeZone) -> Vec<Bar> {
    let highest = report.by_day.iter().map(|line| line.priced_micro_usd).max().unwrap_or(0).max(1);
    let today = jiff::Timestamp::now().to_zoned_datetime(zone).date();
    let bar = |ago: u32| {
        let day = today.saturating_sub(i64::from(ago).days()).to_string();
        let spent = report.by_day.iter().find(|line| line.name == day).map_or(0, |line| line.priced_micro_usd);
        Bar { day, spent: MicroUsd(spent), percent: spent.saturating_mul(100).div_ceil(highest) }
    };
    (0..=CHART_DAYS).rev().map(bar).collect()
}

/// Runs and commits lie on the trunk of the picture, and sessions branch from their runs.
pub(super) struct Node {
    pub is_branch: bool,
    pub tone: &'static str,
    pub label: String,
    pub detail: String,
    pub link: String,
}

pub(super) fn nodes(run: &RunView, sessions: &[SessionView], is_undone: bool) -> Vec<Node> {
    let node = |is_branch, tone, label: String, detail: &str, link| Node {
        is_branch,
        tone,
        label,
        detail: first_line(detail, 34)
            .map(|start| if start == detail { start } else { start + "…" })
            .unwrap_or_default(),
        link,
    };
    let relation = [("revises", &run.follows), ("reverts", &run.reverts)]
        .into_iter()
        .find_map(|(verb, other)| Some(format!(", {verb} {}", short_sha(other.as_ref()?))));
    let mut nodes = vec![node(
        false,
        "working",
        format!("Run {}{}", run.id, relation.unwrap_or_default()),
        &run.title,
        format!("runs/{}", run.id),
    )];
    nodes.extend(sessions.iter().map(|session| {
        let label = format!("{} by {}", session.stage.as_deref().unwrap_or("session"), session.agent);
        let detail = format!(
            "{}{}",
            count(session.events as usize, "event"),
            if session.resumes.is_some() { ", resumed" } else { "" }
        );
        node(true, "idle", label, &detail, format!("sessions/{}", session.session))
    }));
    nodes.extend(run.verdict.iter().map(|verdict| {
        let tone = if verdict.outcome == ostler_core::verdict::Outcome::Verified { "done" } else { "failed" };
        node(
            true,
            tone,
            format!("Verdict: {}", name_of(verdict.outcome)),
            &format!("on {}", short_sha(&verdict.head)),
            format!("runs/{}", run.id),
        )
    }));
    nodes.extend(run.landed.iter().map(|commit| {
        node(
            false,
            "done",
            format!("Landed as {}", short_sha(commit)),
            &format!("on {}", run.base_branch),
            format!("runs/{}/evidence", run.id),
        )
    }));
    nodes.extend(is_undone.then(|| {
        node(
            false,
            "blocked",
            "Undone".into(),
            if run.rolled_back { "The branch was wound back" } else { "Its revert has landed" },
            format!("log?run={}", run.id),
        )
    }));
    nodes
}
