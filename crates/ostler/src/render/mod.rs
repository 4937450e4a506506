//! Text for people. Whatever an agent could have written is made plain before it is styled.

mod attention;
mod cost;
mod governed;
mod group;
mod landing;
mod log;
mod record;
mod run;
pub mod team;
mod verdict;

pub use attention::{board_row, connection, inbox};
use console::style;
pub use cost::cost;
pub use governed::plan;
pub use group::{group, group_status, news};
pub use landing::{dry_run, landing, undone};
pub use log::{log_entry, milestone};
use ostler_core::text::{plain, visible};
use ostler_engine::{Diagnosis, Health};
pub use record::{bundle, operations, session, sessions, verification, why};
pub use run::{list, run, run_in_full, status_line};
pub use verdict::{markdown, verdict};

/// A label, and text whose further lines are indented under the first.
fn row(label: &str, text: &str) -> String {
    let label = plain(label).replace('\n', " ");
    format!("  {} {}\n", style(format!("{label:<10}")).dim(), plain(text).trim_end().replace('\n', "\n             "))
}

pub fn patch(patch: &str) -> String {
    let paint = |line: &str| {
        let line = visible(line);
        match line.as_bytes() {
            [b'+', b'+', b'+', ..] | [b'-', b'-', b'-', ..] | [b'd', ..] => style(line).bold(),
            [b'+', ..] => style(line).green(),
            [b'-', ..] => style(line).red(),
            [b'@', ..] => style(line).cyan(),
            _ => style(line),
        }
    };
    patch.lines().map(|line| format!("{}\n", paint(line))).collect()
}

pub fn diagnoses(found: &[Diagnosis]) -> String {
    let line = |diagnosis: &Diagnosis| {
        let mark = match diagnosis.status {
            Health::Ok => style("ok  ").green(),
            Health::Warning => style("warn").yellow(),
            Health::Failed => style("FAIL").red().bold(),
        };
        let fix = diagnosis.fix.as_ref().map(|fix| format!("{:16}{}\n", "", plain(fix))).unwrap_or_default();
        format!("{mark}  {:<9} {}\n{fix}", diagnosis.name, plain(&diagnosis.detail))
    };
    found.iter().map(line).collect()
}
