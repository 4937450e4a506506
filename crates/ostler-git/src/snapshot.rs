//! Gets work out of a checkout without trusting anything in it.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::checkout::copy_index;
use crate::{Checkout, Error, Result};

/// Runs inside a sandbox, in the checkout. `$1` is a commit that Ostler has, and `$2` the file to write for
/// [`Checkout::import_commits`]: HEAD, the other branches and stashes, a blank line, and a pack.
pub const EXPORT_SCRIPT: &str = r#"set -e
export GIT_DIR=.git GIT_NO_REPLACE_OBJECTS=1
tips=$(git rev-parse --verify 'HEAD^{commit}'; git rev-parse --branches; git rev-list -g refs/stash -- 2>/dev/null || :)
{ printf '%s\n\n' "$tips"; printf '%s\n^%s\n' "$tips" "$1" | git pack-objects -q --revs --stdout; } >"$2""#;

/// More branches and stashes than an agent makes in earnest.
const TIPS_MAX: usize = 1000;

impl Checkout {
    /// False only when the checkout's git directory surely holds no commit beyond those that it was given.
    pub fn may_have_commits(&self) -> bool {
        // Every move of HEAD or a branch starts a reflog.
        fs::symlink_metadata(self.path().join(".git/logs")).is_ok()
    }

    /// Reads the output of [`EXPORT_SCRIPT`], checks every object in it, and gives the tips with HEAD first.
    pub async fn import_commits(&self, mut export: File) -> Result<Vec<String>> {
        let lines = BufReader::new(std::io::Read::take(&export, 65 * TIPS_MAX as u64)).lines();
        let is_id = |line: &String| line.len() >= 40 && line.bytes().all(|byte| byte.is_ascii_hexdigit());
        let tips: Vec<String> = lines.map_while(|line| line.ok().filter(is_id)).collect();
        export.seek(SeekFrom::Start(tips.iter().map(|tip| tip.len() as u64 + 1).sum::<u64>() + 1))?;
        self.mirror.git().args(["index-pack", "--strict", "--stdin"]).input_file(export).run().await?;
        match tips.is_empty() {
            true => Err(Error::Failed { command: "pack-objects".into(), stderr: "no commit was exported".into() }),
            false => Ok(tips),
        }
    }

    /// The tree of the files on disk: those that `head` tracks, and those that are not ignored.
    ///
    /// With `at_rest`, nothing runs in the checkout any more, so obstacles to reading it are removed.
    pub async fn snapshot(&self, head: &str, at_rest: bool) -> Result<String> {
        // A copy, because the slot's own index must only ever describe files that Ostler wrote.
        let name = if at_rest { "final-index" } else { "autosave-index" };
        let _ = fs::remove_file(self.slot.join(format!("{name}.lock")));
        copy_index(&self.slot.join("index"), &self.slot.join(name))?;
        let git = || self.git_with_index(name);
        if at_rest {
            let tree = self.path().to_owned();
            tokio::task::spawn_blocking(move || open_up(&tree, true)).await.map_err(std::io::Error::other)??;
        }
        // Not `git add`, which runs git inside a submodule's folder, under that folder's config.
        git().args(["read-tree", "--reset", head]).run().await?;
        let list = git().args(["ls-files", "-z", "--modified", "--others", "--exclude-standard", "--exclude-from"]);
        let listed = list.args([self.slot.join("excludes")]).paths().await?;
        let (present, gone): (BTreeSet<PathBuf>, BTreeSet<PathBuf>) =
            listed.into_iter().partition(|path| is_file_within(self.path(), path));
        for (paths, action) in [(gone, &["--force-remove"][..]), (present, &["--add", "--replace", "--remove"])] {
            if !paths.is_empty() {
                git().args(["update-index"]).args(action).args(["-z", "--stdin"]).input_paths(paths).run().await?;
            }
        }
        git().args(["write-tree"]).line().await
    }
}

/// A file or a link, reached through real folders only.
fn is_file_within(root: &Path, path: &Path) -> bool {
    let kind = |path: &Path| fs::symlink_metadata(root.join(path)).map(|metadata| metadata.file_type());
    path.ancestors().skip(1).all(|folder| kind(folder).is_ok_and(|kind| kind.is_dir()))
        && kind(path).is_ok_and(|kind| kind.is_file() || kind.is_symlink())
}

/// Makes every file readable, and removes pipes, which would block git, and nested `.git` entries, which would hide
/// the files beside them.
fn open_up(folder: &Path, top: bool) -> std::io::Result<()> {
    let allow = |path: &Path, mode: u32, needed: u32| match mode & needed == needed {
        true => Ok(()),
        false => fs::set_permissions(path, Permissions::from_mode(mode | needed)),
    };
    allow(folder, fs::symlink_metadata(folder)?.permissions().mode(), 0o700)?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        match entry.file_name() == ".git" {
            true if top => {}
            true if kind.is_dir() => open_up(&path, false).and_then(|()| fs::remove_dir_all(&path))?,
            false if kind.is_dir() => open_up(&path, false)?,
            false if kind.is_file() => allow(&path, entry.metadata()?.permissions().mode(), 0o400)?,
            false if kind.is_symlink() => {}
            _ => fs::remove_file(path)?,
        }
    }
    Ok(())
}
