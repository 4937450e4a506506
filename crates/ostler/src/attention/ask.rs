//! How the agent of a run asks a person, from inside its sandbox.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ostler_engine::attention::{Answer, AskFile};
use ostler_engine::{Problem, Result};
use serde_json::json;

use crate::output::{Exit, Output};

/// `None` outside a run.
pub(super) fn folder() -> Option<PathBuf> {
    std::env::var_os(AskFile::VARIABLE).map(Into::into)
}

/// `None` if no answer came in time.
pub(super) async fn exchange(folder: &Path, request: &AskFile) -> Result<Option<Answer>> {
    let turn = std::fs::File::open(folder)?;
    turn.lock()?;
    // An earlier asker may have been stopped while its request was open. That answer is not this one's.
    while folder.join(AskFile::REQUEST).exists() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let _ = std::fs::remove_file(folder.join(AskFile::ANSWER));
    std::fs::write(folder.join(AskFile::REQUEST), serde_json::to_vec(request)?)?;
    loop {
        tokio::time::sleep(Duration::from_millis(20)).await;
        if let Some(answer) =
            std::fs::read(folder.join(AskFile::ANSWER)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok())
        {
            std::fs::remove_file(folder.join(AskFile::ANSWER))?;
            return Ok(answer);
        }
    }
}

pub(super) async fn ask(prompt: String, is_permission: bool, output: Output) -> Result<Exit> {
    let folder = folder().ok_or_else(|| Problem::usage("only the agent of a run can ask in this way"))?;
    let unanswered = || {
        Problem::refused("nobody answered in time")
            .hint("Use your own judgement, and say in your summary what you assumed.")
    };
    let (words, exit) = match exchange(&folder, &AskFile { prompt, is_permission }).await?.ok_or_else(unanswered)? {
        Answer::Allow => ("allow".into(), Exit::Done),
        Answer::Deny => ("deny".into(), Exit::Failed),
        Answer::Text(words) => (words, Exit::Done),
    };
    output.print(&json!({"answer": words}), |_| words.clone());
    Ok(exit)
}
