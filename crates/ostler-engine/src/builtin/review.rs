//! The review stage: a fresh agent, on a copy that is thrown away.

use ostler_core::run::Reason;
use ostler_core::text;
use ostler_protocol::{Brief, ReviewFinding, Severity};
use ostler_sandbox::read_untrusted;
use serde::Deserialize;

use super::stage::{FINDINGS_FILE, Stage};
use super::{Flow, Harness, Stop};

/// Room for a thousand findings.
const FINDINGS_BYTES_MAX: u64 = 1 << 20;
/// A longer list is read by nobody. Blockers are kept first.
const FINDINGS_MAX: usize = 100;
const TRIES: usize = 2;

#[derive(Deserialize)]
struct Written {
    severity: String,
    title: String,
    file: Option<String>,
}

impl Harness<'_> {
    pub(super) async fn review(&self, round: u32) -> Flow<Vec<ReviewFinding>> {
        let (brief, mut fault) =
            (Brief { work_due: true, corrections: Vec::new(), frozen_files: Vec::new() }, String::new());
        for _ in 0..TRIES {
            let (workspace, _) = self.run_stage(Stage::Review, &brief).await?;
            let written = read_untrusted(&workspace.scratch.exchange().join(FINDINGS_FILE), FINDINGS_BYTES_MAX);
            fault = match written.map(|text| serde_json::from_str::<Vec<Written>>(text.trim_start_matches('\u{feff}')))
            {
                Ok(Ok(written)) => return Ok(self.findings(written, round)),
                Ok(Err(error)) => format!("its findings are not a JSON array of {{severity, title}}: {error}"),
                Err(_) => "it wrote no findings to $OSTLER_FINDINGS".into(),
            };
        }
        self.driver.interrupt(
            Reason::ReviewMissing,
            self.context.redact(&format!("the change is not reviewed: in {TRIES} tries, {fault}")),
        );
        Err(Stop::Told)
    }

    fn findings(&self, written: Vec<Written>, round: u32) -> Vec<ReviewFinding> {
        let line =
            |text: &str| text::first_line(&self.context.redact(text).replace('\n', " "), 1000).unwrap_or_default();
        let convert = |written: Written| {
            // A severity of the reviewer's own invention must not let a fault through.
            let severity = match written.severity.trim().to_lowercase().as_str() {
                "info" => Severity::Info,
                "minor" | "low" | "nit" => Severity::Minor,
                _ => Severity::Blocker,
            };
            ReviewFinding {
                round,
                severity,
                title: line(&written.title),
                file: written.file.as_deref().map(line),
                resolved: false,
            }
        };
        let mut findings: Vec<ReviewFinding> = written.into_iter().map(convert).collect();
        findings.sort_by_key(|finding| finding.severity != Severity::Blocker);
        findings.truncate(FINDINGS_MAX);
        findings
    }
}
