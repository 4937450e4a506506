//! A person's edits to the tests that await their approval.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use ostler_core::run::Decision;
use ostler_core::supervisor::Command;
use ostler_git::Entry;

use crate::driver::Driver;
use crate::{Problem, Result};

/// Paths in the repository, and their text.
pub type TestFiles = BTreeMap<String, String>;

impl Driver {
    pub(crate) async fn proposed_tests(&self) -> Result<TestFiles> {
        let run = self.run();
        let oracle = run.oracle.as_ref().filter(|_| run.decision() == Some(Decision::Tests));
        let oracle =
            oracle.ok_or_else(|| Problem::refused(format!("run {} has no tests that await approval", run.order.id)))?;
        let names: Vec<String> =
            oracle.files.iter().map(|file| format!("{}:{}", oracle.commit, file.replace('\n', " "))).collect();
        let blobs = self.context().await?.verifier.mirror.read(&names).await?;
        let texts = oracle
            .files
            .iter()
            .zip(blobs)
            .filter_map(|(file, blob)| Some((file.clone(), String::from_utf8(blob?).ok()?)));
        Ok(texts.filter(|(file, _)| is_inside(file)).collect())
    }

    /// Commits the edits, and gives the command that approves the result.
    pub(crate) async fn approval_with(&self, mut edited: TestFiles) -> Result<Command> {
        let (proposed, run, context) = (self.proposed_tests().await?, self.run(), self.context().await?);
        edited.retain(|file, text| proposed.get(file) != Some(text));
        let (mirror, Some(oracle), false) = (&context.verifier.mirror, &run.oracle, edited.is_empty()) else {
            return Ok(Command::Approve);
        };
        let (files, mut edits) = (mirror.files(&oracle.commit).await?, Vec::new());
        for (file, text) in &edited {
            is_inside(file)
                .then_some(())
                .ok_or_else(|| Problem::usage(format!("{file} is not a path inside the repository")))?;
            let mode =
                files.get(Path::new(file)).filter(|entry| entry.is_file()).map_or("100644", |entry| &entry.mode).into();
            edits.push((Path::new(file), Some(Entry { mode, id: mirror.write_blob(text.clone().into()).await? })));
        }
        let tree = mirror.edit_tree(&oracle.commit, &edits).await?;
        let commit =
            mirror.commit(&tree, &[&run.work.head], "Edit the tests for the task", &context.verifier.identity).await?;
        mirror.keep(&run.order.id, &[&commit]).await?;
        Ok(Command::ApproveEdited { commit, files: edited.into_keys().collect() })
    }
}

pub(crate) fn is_inside(file: &str) -> bool {
    Path::new(file).components().all(|part| matches!(part, Component::Normal(name) if name != ".git"))
}
