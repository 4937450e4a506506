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

    /// Safe while it is pushed to.
    pub async fn copy(&self, to: &Path) -> Result<()> {
        let clone = ["clone", "-q", "--mirror", "--no-local", "--template=", "--"];
        Git::bare().args(clone).args([&self.0.git_dir, to]).run().await?;
        Git::owned(to).args(["config", "--remove-section", "remote.origin"]).run().await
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
            "receive.fsckObjects=true".into(),
            "receive.autogc=false".into(),
            "receive.advertisePushOptions=true".into(),
            "uploadpack.allowFilter=true".into(),
        ];
        let settings = settings.into_iter().chain(TOLERATED.map(|fault| format!("receive.fsck.{fault}=ignore")));
        let git = settings.fold(self.0.git_in(&self.0.git_dir), |git, setting| git.setting(&setting));
        let git = git.env("GIT_PROJECT_ROOT", &self.0.git_dir).env("GIT_HTTP_EXPORT_ALL", "1");
        variables.iter().fold(git, |git, (name, value)| git.env(name, value)).args(["http-backend"]).input([]).spawn()
    }

    /// A log of what `updates` bring that the refs of `known` lack.
    fn log(&self, arrival: &Arrival, flags: &[&str], known: &[&str], is_meant: fn(&Update) -> bool) -> Git {
        let tips = arrival.updates.iter().filter(|update| is_meant(update)).filter_map(|update| update.after.as_ref());
        let git = arrival
            .quarantine
            .iter()
            .fold(self.git(), |git, folder| git.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", folder));
        // What is no commit, and no tag of one, makes it fail.
        git.args(flags)
            .args(["--stdin", "--not"])
            .args(known)
            .input(String::from_iter(tips.map(|tip| format!("{tip}^{{commit}}\n"))))
    }

    /// Newest first. Those of notes are left out.
    pub async fn new_commits(&self, arrival: &Arrival) -> Result<Vec<Commit>> {
        let is_history = |update: &Update| !update.reference.starts_with("refs/notes/");
        Ok(Commit::all_in(&self.log(arrival, &COMMIT_LOG, &["--branches", "--tags"], is_history).bytes().await?))
    }

    /// Visits the patches of all that is new.
    pub async fn new_patches(&self, arrival: &Arrival, visit: impl FnMut(&str)) -> Result<()> {
        self.log(arrival, &PATCH_LOG, &["--all"], |_| true).each_line(visit).await
    }

    /// Their names and commits.
    pub async fn branches(&self) -> Result<Vec<(String, String)>> {
        let listed = self
            .git()
            .args(["for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads"])
            .line()
            .await?;
        Ok(listed
            .lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(name, commit)| (name.into(), commit.into()))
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
