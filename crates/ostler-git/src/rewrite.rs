//! Makes commits again in Ostler's copy: reworded, signed, or turned round.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::command::Git;
use crate::{Commit, Identity, Merge, Mirror, Result, UserRepo};

/// Enough to touch a hardware key, or to type a passphrase.
const SIGNING_TIME_MAX: Duration = Duration::from_secs(60);

/// How the user's own `git commit` would behave.
#[derive(Debug, Clone)]
pub struct CommitSettings {
    pub hooks: PathBuf,
    pub signs: bool,
    pub has_key: bool,
}

impl UserRepo {
    pub async fn commit_settings(&self) -> Result<CommitSettings> {
        let query = ["config", "--show-scope", "--path", "--get-regexp", r"^(core\.hookspath|user\.signingkey)$"];
        let signs = ["config", "--bool", "commit.gpgsign"];
        let (listed, signs) =
            tokio::try_join!(self.shared_git().args(query).line_if_any(), self.shared_git().args(signs).line_if_any())?;
        let own = listed.iter().flat_map(|listed| listed.lines()).filter_map(|line| line.split_once('\t'));
        // The command scope holds Ostler's own overrides.
        let settings: BTreeMap<&str, &str> =
            own.filter(|(scope, _)| *scope != "command").filter_map(|(_, rest)| rest.split_once(' ')).collect();
        let hooks =
            settings.get("core.hookspath").map_or_else(|| self.git_dir.join("hooks"), |path| self.worktree.join(path));
        Ok(CommitSettings {
            hooks,
            signs: signs.as_deref() == Some("true"),
            has_key: settings.contains_key("user.signingkey"),
        })
    }
}

impl Mirror {
    /// Writes `commits`, which are newest first, again with `messages`, signed by `signer` if there is one. Trees,
    /// authors and dates stay, and so does any commit that needs no change. Gives the new id of each old one.
    pub async fn rewrite(
        &self,
        commits: &[Commit],
        messages: Vec<String>,
        signer: Option<(&UserRepo, &Identity)>,
    ) -> Result<BTreeMap<String, String>> {
        let mut ids = BTreeMap::<String, String>::new();
        for (commit, message) in commits.iter().zip(messages).rev() {
            let parents = commit.parents.iter().map(|parent| ids.get(parent).unwrap_or(parent).clone()).collect();
            let mut again = Commit { parents, message, ..commit.clone() };
            let id = match signer {
                None if again == *commit => again.id,
                None => write(&again, self.git().args(["commit-tree"])).await?,
                Some((repo, Identity { name, email })) => {
                    (again.committer[0], again.committer[1]) = (name.clone(), email.clone());
                    let git = repo.git_in(if repo.worktree.exists() { &repo.worktree } else { &repo.git_dir });
                    let git = git.env("GIT_OBJECT_DIRECTORY", self.root.join("work.git/objects"));
                    write(&again, git.limited_to(SIGNING_TIME_MAX).args(["commit-tree", "-S"])).await?
                }
            };
            ids.insert(commit.id.clone(), id);
        }
        Ok(ids)
    }

    /// `commits`, which are newest first and none of them a merge, applied one by one to `onto`. `None` on a conflict.
    pub async fn rebase(&self, commits: &[Commit], onto: &str, identity: &Identity) -> Result<Option<String>> {
        let mut tip = onto.to_owned();
        for commit in commits.iter().rev() {
            let Merge::Clean { commit: applied } = self.apply(&tip, (&commit.parents[0], &commit.id), identity).await?
            else {
                return Ok(None);
            };
            let again = Commit { tree: format!("{applied}^{{tree}}"), parents: vec![tip], ..commit.clone() };
            tip = write(&again, self.git().args(["commit-tree"])).await?;
        }
        Ok(Some(tip))
    }

    /// The tree of `tip` with the change from `before` to `after`, in a commit that stands for nothing else.
    async fn apply(&self, tip: &str, (before, after): (&str, &str), identity: &Identity) -> Result<Merge> {
        // With `before` as the parent of both, it is the base of the merge.
        let on_before =
            async |commit: &str| self.commit(&format!("{commit}^{{tree}}"), &[before], "apply", identity).await;
        let (ours, theirs) = tokio::try_join!(on_before(tip), on_before(after))?;
        self.merge(&ours, &theirs, "apply", identity).await
    }

    /// A commit on `tip` that takes back the change from `before` to `after`, and nothing else.
    pub async fn revert(
        &self,
        tip: &str,
        (before, after): (&str, &str),
        message: &str,
        identity: &Identity,
    ) -> Result<Merge> {
        match self.apply(tip, (after, before), identity).await? {
            Merge::Clean { commit } => Ok(Merge::Clean {
                commit: self.commit(&format!("{commit}^{{tree}}"), &[tip], message, identity).await?,
            }),
            conflict => Ok(conflict),
        }
    }
}

async fn write(commit: &Commit, mut git: Git) -> Result<String> {
    for (role, [name, email, date]) in [("AUTHOR", &commit.author), ("COMMITTER", &commit.committer)] {
        let name = Some(name.trim()).filter(|name| !name.is_empty()).unwrap_or("unknown");
        git = git.env(&format!("GIT_{role}_NAME"), name).env(&format!("GIT_{role}_EMAIL"), email);
        git = if date.is_empty() { git } else { git.env(&format!("GIT_{role}_DATE"), format!("@{date}")) };
    }
    git.args([&commit.tree])
        .args(commit.parents.iter().flat_map(|parent| ["-p", parent]))
        .input(&*commit.message)
        .line()
        .await
}
