//! The cost report.

use console::style;
use ostler_core::money::MicroUsd;
use ostler_core::text::plain;
use ostler_engine::{CostLine, CostReport, TrackRecord};

pub fn cost(report: &CostReport) -> String {
    let line = |line: &CostLine| {
        let cost = match (line.cost_micro_usd, MicroUsd(line.priced_micro_usd)) {
            (None, MicroUsd(0)) => "unknown".into(),
            (None, priced) => format!("over {priced}"),
            (Some(_), cost) if line.estimated => format!("about {cost}"),
            (Some(_), cost) => cost.to_string(),
        };
        format!(
            "{cost:>14}  {:>8}  {:>12}  {:>10}  {}\n",
            line.requests,
            line.tokens_in,
            line.tokens_out,
            plain(&line.name)
        )
    };
    let header = format!("{:>14}  {:>8}  {:>12}  {:>10}", "COST", "REQUESTS", "TOKENS IN", "TOKENS OUT");
    let mut page = format!("{}\n{}", style(header).dim(), line(&report.total));
    let groups = [
        ("day", &report.by_day),
        ("agent", &report.by_agent),
        ("model", &report.by_model),
        ("repository", &report.by_repository),
    ];
    for (name, lines) in groups.into_iter().filter(|(_, lines)| !lines.is_empty()) {
        page += &format!("{}\n{}", style(format!("By {name}")).bold(), lines.iter().map(line).collect::<String>());
    }
    let record = |record: &TrackRecord| {
        let unknown = if record.verified == 0 { "-" } else { "unknown" };
        let each = record.micro_usd_per_verified.map_or(unknown.into(), |cost| MicroUsd(cost).to_string());
        vec![
            record.agent.clone(),
            format!("{} of {} ({:.0}%)", record.verified, record.runs, record.verified_rate * 100.0),
            each,
        ]
    };
    if !report.track_records.is_empty() {
        let table = super::group::table(
            &["AGENT", "VERIFIED", "COST PER VERIFIED CHANGE"],
            report.track_records.iter().map(record),
        );
        page += &format!("\n{}\n{table}", style("In this repository").bold());
    }
    page + &format!(
        "\nThe last 24 hours used {} of the daily ceiling of {}.",
        MicroUsd(report.last_24_hours_micro_usd),
        MicroUsd(report.daily_ceiling_micro_usd)
    )
}
