//! From a line of code to its task, its run, its verdict and the tool calls that touched its file.

use ostler_git::{History, UserRepo};
use ostler_record::{Kind, Status};
use serde::Serialize;

use super::evidence::statements;
use super::{Archive, Bundle, Fit};
use crate::{Caller, Problem, Result};

/// The latest ones are kept. They are the likeliest to have written the line.
const CALLS_MAX: usize = 50;
const INPUT_BYTES_MAX: usize = 2000;

#[derive(Debug, Clone, Serialize)]
pub struct Why {
    /// Its path and number in the commit that last changed it.
    pub file: String,
    pub line: u32,
    pub text: String,
    pub commit: String,
    pub author: String,
    /// `None` where no agent is on record for the line.
    pub record: Option<Bundle>,
    pub tool_calls: Vec<ToolCall>,
    pub earlier_tool_calls: usize,
}

#[derive(Debug, Clone, Serialize)]
pub struct ToolCall {
    pub session: String,
    pub event: u64,
    pub at: u64,
    pub name: String,
    pub status: Status,
    pub input: String,
}

impl Archive {
    pub async fn why(&self, file: &str, line: u32, caller: &Caller) -> Result<Why> {
        let repo = UserRepo::discover(&caller.directory, &caller.environment).await?;
        let blame = repo.blame(&caller.directory, file, line).await.map_err(|error| match error {
            ostler_git::Error::Failed { stderr, .. } => Problem::usage(stderr.trim_start_matches("fatal: ")),
            other => other.into(),
        })?;
        let uncommitted = || Problem::refused(format!("line {line} of {file} is not committed yet"));
        let commit = History::User(&repo).commit(&blame.commit.ok_or_else(uncommitted)?).await?;
        let blob = repo.object_id(&format!("{}:{}", commit.id, blame.path)).await?.unwrap_or_default();
        let found = statements(&repo, &commit).await?;
        let has_statement = !found.is_empty();
        // A squash can hold a person's lines as well, or those of several runs.
        let mut statement = None;
        for (fit, evidence, envelope) in found {
            let holds_line = |added: Option<&Vec<(u32, u32)>>| {
                added.into_iter().flatten().any(|(first, last)| (*first..=*last).contains(&blame.line))
            };
            let is_the_runs = match (fit, evidence.lines.get(&blob)) {
                (Fit::Commit | Fit::Part, _) | (Fit::Patch, None) => true,
                // The file was changed further. Where the verified tree is gone, the doubt shows in the fit.
                (Fit::Differs, None) if evidence.tree.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
                    !History::User(&repo)
                        .patch(&evidence.tree, &commit.id)
                        .await
                        .is_ok_and(|since| holds_line(since.added.get(&blob)))
                }
                (_, added) => holds_line(added),
            };
            statement = statement.or(is_the_runs.then_some((fit, evidence, envelope)));
        }
        let is_disowned = has_statement && statement.is_none();
        let record = Some(self.bundle(&commit, statement)?).filter(|bundle| !is_disowned && !bundle.is_empty());
        let mut tool_calls = std::collections::VecDeque::new();
        let mut earlier_tool_calls = 0;
        for session in record.iter().flat_map(|bundle| &bundle.sessions) {
            self.each_event(&session.session, |event, ostler_record::Event { header, payload }| {
                let input =
                    payload.lines().next().filter(|input| header.kind == Kind::ToolCall && names(input, &blame.path));
                let Some(input) = input.map(|input| input[..input.floor_char_boundary(INPUT_BYTES_MAX)].into()) else {
                    return;
                };
                let (session, at, name, status) = (session.session.clone(), header.at, header.name, header.status);
                tool_calls.push_back(ToolCall { session, event, at, name, status, input });
                earlier_tool_calls += tool_calls.drain(..tool_calls.len().saturating_sub(CALLS_MAX)).count();
            })?;
        }
        let (author, tool_calls) = (commit.author_name().into(), tool_calls.into());
        Ok(Why {
            file: blame.path,
            line: blame.line,
            text: blame.text,
            commit: commit.id,
            author,
            record,
            tool_calls,
            earlier_tool_calls,
        })
    }
}

/// Whether a call's input names the file: by its path, or by the end of it, as after a `cd`.
fn names(input: &str, path: &str) -> bool {
    let is_in_name = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    let name = path.rsplit('/').next().unwrap_or(path);
    input.match_indices(name).any(|(at, _)| {
        let (before, after) = (&input[..at], &input[at + name.len()..]);
        let before = before.rsplit("\\n").next().unwrap_or(before);
        let folders = &before[before.trim_end_matches(|c| is_in_name(c) || c == '/').len()..];
        let written = format!("/{}{name}", folders.trim_start_matches("./"));
        let whole = format!("/{path}");
        let has_path =
            input[..at + name.len()].ends_with(path) && !input[..at + name.len() - path.len()].ends_with(is_in_name);
        !after.starts_with(is_in_name) && (has_path || whole.ends_with(&written))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_is_named_by_its_path_or_its_end_and_by_nothing_like_it() {
        let names = |input: &str| super::names(input, "src/my app/a.rs");
        assert!([r#""/work/src/my app/a.rs""#, "sed -i x a.rs", r"ls\n./a.rs"].into_iter().all(names));
        assert!(!["data.rs", "a.rs.bak", "lib/a.rs"].into_iter().any(names));
    }
}
