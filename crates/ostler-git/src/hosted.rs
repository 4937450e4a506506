//! A team server's bare repositories, and what is pushed to them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::command::{Git, fields};
use crate::history::{COMMIT_LOG, PATCH_LOG};
use crate::{Commit, Result, UserRepo};

/// What old histories hold, and no git is harmed by.
const TOLERATED: [&str; 7] = [
    "zeroPaddedFilemode",
    "badTimezone",
    "missingEmail",
    "badEmail",
    "missingSpaceBeforeDate",
    "missingSpaceBeforeEmail",
    "zeroPaddedDate",
];

/// The settings by which `command` refuses objects that are malformed.
pub(crate) fn checking_objects(command: &str) -> impl Iterator<Item = String> {
    TOLERATED
        .iter()
        .map(move |fault| format!("{command}.fsck.{fault}=ignore"))
        .chain([format!("{command}.fsckObjects=true")])
}

pub struct Hosted(pub UserRepo);

/// One ref that a push asks to move. A side that is absent is `None`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    pub reference: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// A push whose objects git still keeps apart.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Arrival {
    pub updates: Vec<Update>,
    pub quarantine: Option<PathBuf>,
    pub options: Vec<String>,
}

impl Update {
    /// From a line that git gives its pre-receive hook.
    pub fn parse(line: &str) -> Option<Self> {
        let [before, after, reference] = Vec::from_iter(line.splitn(3, ' '))[..] else { return None };
        let side = |id: &str| id.bytes().any(|digit| digit != b'0').then(|| id.into());
        Some(Self { reference: reference.into(), before: side(before), after: side(after) })
    }

    pub fn branch(&self) -> Option<&str> {
        self.reference.strip_prefix("refs/heads/")
    }
}

impl Hosted {
    fn git(&self) -> Git {
        self.0.shared_git()
    }

    pub async fn create(&self, default_branch: &str) -> Result<()> {
        Git::bare()
            .args(["init", "-q", "--bare", "--template=", "-b", default_branch])
            .args([&self.0.git_dir])
            .run()
            .await
    }

    /// Their names and objects.
    pub async fn refs(&self) -> Result<Vec<(String, String)>> {
        let listed = self.git().args(["for-each-ref", "--format=%(refname) %(objectname)"]).line().await?;
        Ok(listed.lines().filter_map(|line| line.split_once(' ')).map(|(name, id)| (name.into(), id.into())).collect())
    }

    /// Takes these refs from `source`, wherever they point there by now.
    pub async fn copy_from(&self, source: &Self, refs: &[(String, String)]) -> Result<()> {
        let fetch = self
            .git()
            .args(["fetch", "-q", "--no-tags", "--no-write-fetch-head", "--stdin", "--"])
            .args([&source.0.git_dir]);
        if refs.is_empty() {
            Ok(())
        } else {
            fetch.input(String::from_iter(refs.iter().map(|(name, id)| format!("+{id}:{name}\n")))).run().await
        }
    }

    pub async fn tidy(&self) -> Result<()> {
        self.git().setting("gc.auto=2000").setting("gc.autoDetach=false").args(["gc", "--auto", "--quiet"]).run().await
    }

    /// Git's own HTTP back end, for the request that `variables` describe. `hooks` is the server's own folder.
    pub fn back_end(
        &self,
        variables: &[(&str, String)],
        hooks: &Path,
        bytes_max: u64,
    ) -> Result<tokio::process::Child> {
        let settings = [
            format!("core.hooksPath={}", hooks.display()),
            format!("receive.maxInputSize={}", bytes_max.max(1)),
            "receive.autogc=false".into(),
            "receive.advertisePushOptions=true".into(),
            "uploadpack.allowFilter=true".into(),
        ];
        let settings = settings.into_iter().chain(checking_objects("receive"));
        let git = settings.fold(self.0.git_in(&self.0.git_dir), |git, setting| git.setting(&setting));
        let git = git.env("GIT_PROJECT_ROOT", &self.0.git_dir).env("GIT_HTTP_EXPORT_ALL", "1");
        variables
            .iter()
            .fold(git, |git, (name, value)| git.env(name, value))
            .args(["http-backend"])
            .input([])
            .apart()
            .spawn()
    }

    fn with(&self, arrival: &Arrival) -> Git {
        arrival.quarantine.iter().fold(self.git(), |git, folder| git.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", folder))
    }

    /// A log of what `updates` bring that the refs of `known` lack.
    fn log(git: Git, arrival: &Arrival, flags: &[&str], known: &[&str], is_meant: fn(&Update) -> bool) -> Git {
        let tips = arrival.updates.iter().filter(|update| is_meant(update)).filter_map(|update| update.after.as_ref());
        // What is no commit, and no tag of one, makes it fail.
        git.args(flags)
            .args(["--stdin", "--not"])
            .args(known)
            .input(String::from_iter(tips.map(|tip| format!("{tip}^{{commit}}\n"))))
    }

    /// Newest first. Those of notes are left out.
    pub async fn new_commits(&self, arrival: &Arrival) -> Result<Vec<Commit>> {
        let is_history = |update: &Update| !update.reference.starts_with("refs/notes/");
        Ok(Commit::all_in(
            &Self::log(self.with(arrival), arrival, &COMMIT_LOG, &["--branches", "--tags"], is_history).bytes().await?,
        ))
    }

    /// Visits the patches of all that is new, and then the tags' messages as if they were commits'.
    pub async fn new_patches(&self, arrival: &Arrival, mut visit: impl FnMut(&str, bool)) -> Result<()> {
        // A merge's patch passes over binary files in spite of `--text`.
        let attributes = tempfile::NamedTempFile::new()?;
        std::fs::write(&attributes, "* diff\n")?;
        let git = self.with(arrival).setting(&format!("core.attributesFile={}", attributes.path().display()));
        Self::log(git, arrival, &PATCH_LOG, &["--all"], |_| true).each_line(&mut visit).await?;
        let tags = arrival
            .updates
            .iter()
            .filter(|update| update.reference.starts_with("refs/tags/"))
            .filter_map(|update| update.after.as_ref());
        let tags = String::from_iter(tags.map(|tag| format!("{tag}^{{tag}}\n")));
        if tags.is_empty() {
            return Ok(());
        }
        let read = |line: &str, goes_on: bool| match line.strip_prefix("ostler-tag ") {
            Some(id) => [format!("commit {id}"), format!(" {id}")].iter().for_each(|line| visit(line, false)),
            None => visit(&format!(" {line}"), goes_on),
        };
        self.with(arrival).args(["cat-file", "--batch=ostler-tag %(objectname)"]).input(tags).each_line(read).await
    }

    /// Their names and commits.
    pub async fn branches(&self) -> Result<Vec<(String, String)>> {
        Ok(self
            .refs()
            .await?
            .into_iter()
            .filter_map(|(name, id)| Some((name.strip_prefix("refs/heads/")?.into(), id)))
            .collect())
    }

    /// `None` for a name that no branch has, whatever it holds.
    pub async fn branch(&self, name: &str) -> Result<Option<String>> {
        if is_plain_name(name) { self.0.branch_tip(name).await } else { Ok(None) }
    }

    pub async fn set_default_branch(&self, branch: &str) -> Result<()> {
        self.git().args(["symbolic-ref", "HEAD", &format!("refs/heads/{branch}")]).run().await
    }

    pub async fn set_ref(&self, reference: &str, commit: &str) -> Result<()> {
        self.git().args(["update-ref", reference, commit]).run().await
    }

    pub async fn delete_ref(&self, reference: &str, commit: &str) -> Result<()> {
        self.git().args(["update-ref", "-d", reference, commit]).run().await
    }

    pub async fn merges_cleanly(&self, base: &str, head: &str) -> Result<bool> {
        let merge =
            self.0.git().args(["merge-tree", "--write-tree", "--allow-unrelated-histories", "--name-only", base, head]);
        Ok(merge.line_if_any().await?.is_some())
    }

    pub async fn merge_base(&self, one: &str, other: &str) -> Result<Option<String>> {
        self.git().args(["merge-base", one, other]).line_if_any().await
    }

    /// Stops at `bytes_max`, and is then `None`.
    pub async fn diff(&self, from: &str, to: &str, bytes_max: u64) -> Result<Option<Vec<u8>>> {
        let mut child = self.git().args(["diff-tree", "-r", "-M", "--patch", from, to]).spawn()?;
        let (mut patch, stdout) = (Vec::new(), child.stdout.take().expect("it is piped"));
        tokio::io::copy(&mut tokio::io::AsyncReadExt::take(stdout, bytes_max + 1), &mut patch).await?;
        let is_whole = child.wait().await?.success() && patch.len() as u64 <= bytes_max;
        Ok(is_whole.then_some(patch))
    }

    /// Each path that differs, with the lines added and removed.
    pub async fn changed_files(&self, from: &str, to: &str) -> Result<Vec<(String, u64, u64)>> {
        let listed = self.git().args(["diff-tree", "-r", "-z", "--numstat", from, to]).remembered().await?;
        let file = |field| {
            let line = String::from_utf8_lossy(field);
            let [added, removed, path] = Vec::from_iter(line.splitn(3, '\t'))[..] else { return None };
            Some((path.into(), added.parse().unwrap_or(0), removed.parse().unwrap_or(0)))
        };
        Ok(fields(&listed).filter_map(file).collect())
    }

    /// Its name and its bytes.
    pub async fn readme(&self, commit: &str, bytes_max: u64) -> Result<Option<(String, Vec<u8>)>> {
        let listed = self
            .git()
            .args(["ls-tree", "-z", "--format=%(objectname) %(objectsize) %(path)", commit])
            .remembered()
            .await?;
        let found = fields(&listed).find_map(|field| {
            let [id, size, name] = Vec::from_iter(std::str::from_utf8(field).ok()?.splitn(3, ' '))[..] else {
                return None;
            };
            (name.to_lowercase().starts_with("readme") && size.parse::<u64>().ok()? <= bytes_max).then_some((id, name))
        });
        let Some((id, name)) = found else { return Ok(None) };
        Ok(crate::History::User(&self.0).read(&[id]).await?.pop().flatten().map(|bytes| (name.into(), bytes)))
    }
}

/// Whether git would read it as a name, and not as a pattern, a path or an expression.
pub fn is_plain_name(name: &str) -> bool {
    let is_special = |c: char| c.is_control() || "*?[\\ :~^".contains(c);
    (1..1000).contains(&name.len())
        && !name.contains(is_special)
        && !name.starts_with(['-', '/'])
        && !name.contains("..")
        && !name.contains("@{")
}
