//! Takes a number from a command that runs on a tree.

use std::path::Path;
use std::time::Duration;

use ostler_sandbox::{Access, Mount, shell, write_within};

use crate::workspace::Placement;
use crate::{Project, Result, Verifier};

const TIME_MAX: Duration = Duration::from_secs(15 * 60);

impl Verifier {
    /// The number on the command's last line, or why there is none. `script` is the file that the command runs: the
    /// base's version of it counts, so that no change can rewrite its own judge.
    pub async fn measure(
        &self,
        project: &Project,
        commit: &str,
        command: &str,
        script: Option<&Path>,
    ) -> Result<std::result::Result<f64, String>> {
        let _core = self.shared.suites.acquire().await;
        let workspace = self.workspace(project, &Placement::at(commit, project)).await?;
        let (mut job, mut last) = (workspace.job(shell(command)), String::new());
        match script.map(|script| script.strip_prefix(".").unwrap_or(script)) {
            Some(outside) if outside.is_absolute() => job.mounts.push(Mount::new(outside, outside, Access::Read)),
            Some(inside) if let Some(entry) = project.files.get(inside).filter(|entry| entry.is_file()) => {
                let original = self.mirror.read(&[&entry.id]).await?.remove(0).unwrap_or_default();
                write_within(workspace.checkout.path(), inside, &mut &original[..], 0o755)?;
            }
            _ => {}
        }
        let read = |line: &str| last = if line.trim().is_empty() { std::mem::take(&mut last) } else { line.into() };
        let finished = self.run_to_end(job, TIME_MAX, read).await?;
        let words = ostler_core::text::tail(&finished.output, 300);
        Ok(match last.trim().parse::<f64>() {
            _ if !finished.passed() => Err(format!("it failed ({}): {words}", finished.ending())),
            Ok(number) if number.is_finite() => Ok(number),
            _ => Err(format!("its last line is not a number: {words}")),
        })
    }
}
