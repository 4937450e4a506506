//! The base's own commit hooks, run in a sandbox.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ostler_sandbox::{Access, open_untrusted, read_untrusted, shell, write_within};

use crate::workspace::Placement;
use crate::{Project, Result, Verifier, Workspace};

const TIMEOUT: Duration = Duration::from_secs(15 * 60);
const MESSAGE_BYTES_MAX: u64 = 1 << 20;

/// The change is staged, as it would be for `git commit`. What a hook edits was not verified, and so cannot land.
const PRE_COMMIT: &str = r#"git reset -q --soft "$2" && tree=$(git write-tree) && "$1" || exit
git diff --quiet && [ "$(git write-tree)" = "$tree" ] || { echo "It changed these files:"; git diff --name-only "$tree"; exit 1; }"#;
const COMMIT_MSG: &str = r#"hook=$1; shift; for message; do "$hook" "$message" || { echo "Amend the commit: $(head -n 1 "$message")"; exit 1; }; done"#;

enum Hook {
    /// At this path in the base.
    Tracked(PathBuf),
    /// The user's own file, which may need its neighbours.
    Local(PathBuf),
}

impl Verifier {
    /// Runs `pre-commit` on the change from `onto` to `commit`, and `commit-msg` on each message, which it may edit.
    /// Gives the words of the one that refuses, if any does.
    pub async fn run_hooks(
        &self,
        project: &Project,
        folder: &Path,
        (onto, commit): (&str, &str),
        messages: &mut [&mut String],
    ) -> Result<Option<String>> {
        let hooks: Vec<_> = ["pre-commit", "commit-msg"]
            .into_iter()
            .filter_map(|name| Some((name, self.find_hook(project, &folder.join(name))?)))
            .collect();
        if hooks.is_empty() {
            return Ok(None);
        }
        let installed = self.install_for(project, commit).await?;
        let workspace = self.furnish(project, &Placement::at(commit, project), &installed, Access::Throwaway).await?;
        let (outside, inside) = (workspace.scratch.exchange(), self.sandbox.exchange(&workspace.scratch));
        let files: Vec<PathBuf> = (0..messages.len()).map(|number| format!("message-{number}").into()).collect();
        for (file, message) in files.iter().zip(&*messages) {
            write_within(&outside, file, &mut message.as_bytes(), 0o644)?;
        }
        for (name, hook) in hooks {
            let (script, arguments) = match name {
                "pre-commit" => (PRE_COMMIT, vec![onto.to_owned()]),
                _ => (COMMIT_MSG, files.iter().map(|file| inside.join(file).display().to_string()).collect()),
            };
            let program = self.lay_hook(project, &workspace, commit, hook).await?.display().to_string();
            let argv = shell(script).into_iter().chain([name.into(), program]).chain(arguments).collect();
            let finished = self.run_to_end(workspace.job(argv), TIMEOUT, |_| {}).await?;
            if !finished.passed() {
                return Ok(Some(format!(
                    "the {name} hook refuses the change ({})\n{}",
                    finished.ending(),
                    finished.output
                )));
            }
        }
        for (file, message) in files.iter().zip(messages) {
            let edited = read_untrusted(&outside.join(file), MESSAGE_BYTES_MAX)?;
            if edited != **message {
                **message = ostler_core::text::plain(&self.redactor.redact(&edited));
            }
        }
        Ok(None)
    }

    fn find_hook(&self, project: &Project, file: &Path) -> Option<Hook> {
        let real = file.canonicalize().unwrap_or(file.into());
        let tracked =
            real.strip_prefix(&self.repo.worktree).ok().and_then(|path| Some((path, project.files.get(path)?)));
        match tracked {
            Some((path, entry)) => (entry.mode == "100755").then(|| Hook::Tracked(path.into())),
            None => fs::metadata(&real)
                .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
                .then_some(Hook::Local(real)),
        }
    }

    /// Gives its path in the sandbox. It keeps its place in the tree where it can, since a hook may look for files beside it.
    async fn lay_hook(&self, project: &Project, workspace: &Workspace, commit: &str, hook: Hook) -> Result<PathBuf> {
        let in_tree = (workspace.checkout.path().to_owned(), self.sandbox.workspace(workspace.checkout.path()));
        let apart = (workspace.scratch.exchange(), self.sandbox.exchange(&workspace.scratch));
        let files = self.files(commit).await?;
        match hook {
            Hook::Tracked(path) if files.get(&path) == project.files.get(&path) => Ok(in_tree.1.join(path)),
            Hook::Tracked(path) => {
                let text = self.mirror.read(&[&project.files[&path].id]).await?.remove(0).unwrap_or_default();
                write_within(&apart.0, &path, &mut &text[..], 0o755)?;
                Ok(apart.1.join(path))
            }
            Hook::Local(file) => {
                let folder = file.parent().unwrap_or(&file);
                let inside_tree = folder.strip_prefix(&self.repo.worktree).ok().filter(|path| {
                    !path.starts_with(".git") && !files.contains_key(&path.join(crate::file_name(&file)))
                });
                let ((outside, inside), place) =
                    inside_tree.map_or((apart, Path::new("hooks")), |path| (in_tree, path));
                // Beside a hook that a link leads to, there could be anything of the user's.
                let is_hooks_folder = ["hooks", "_"].iter().any(|name| crate::file_name(folder).ends_with(name));
                let neighbours = fs::read_dir(folder)?
                    .flatten()
                    .map(|entry| entry.path())
                    .filter(|path| *path == file || is_hooks_folder);
                for path in neighbours {
                    let target = place.join(crate::file_name(&path));
                    if let Some(mut content) =
                        open_untrusted(&path).ok().filter(|_| outside.join(&target).symlink_metadata().is_err())
                    {
                        write_within(&outside, &target, &mut content, 0o755)?;
                    }
                }
                Ok(inside.join(place).join(crate::file_name(&file)))
            }
        }
    }
}
