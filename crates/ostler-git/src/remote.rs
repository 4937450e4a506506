//! Fetching from, and pushing to, one remote of the user's.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};

use crate::command::Git;
use crate::notes::Note;
use crate::{Error, History, Identity, NOTES_REF, Result, UserRepo};

/// A large first push takes minutes, and a prompt that nobody sees takes for ever.
const TRANSFER_TIME_MAX: Duration = Duration::from_secs(10 * 60);
const THEIR_NOTES: &str = "refs/ostler/remote-notes";
const NOTES_TRIES_MAX: usize = 4;

pub struct Remote<'a> {
    pub repo: &'a UserRepo,
    pub name: &'a str,
    /// The caller's own, for its proxy, certificates and SSH agent.
    pub environment: &'a BTreeMap<String, String>,
    /// A site, and the token that goes to that site alone.
    pub token: (&'a str, &'a str),
    /// More of git's settings, for that site.
    pub settings: Vec<String>,
}

impl Remote<'_> {
    fn git(&self) -> Git {
        let is_for_transfer = |name: &str| {
            name.to_uppercase().ends_with("_PROXY")
                || ["SSH_", "GIT_SSH", "GIT_SSL_", "SSL_CERT_"].iter().any(|start| name.starts_with(start))
        };
        let passed = self.environment.iter().filter(|(name, _)| is_for_transfer(name));
        let git = passed.fold(self.repo.shared_git(), |git, (name, value)| git.env(name, value));
        let git = self.settings.iter().fold(git, |git, setting| git.setting(setting));
        // In the environment, since a command line is there for all to read.
        let (site, token) = self.token;
        let header = format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{token}")));
        let key = format!("http.{site}/.extraHeader");
        let settings = [("COUNT", "2"), ("KEY_0", &key), ("VALUE_0", ""), ("KEY_1", &key), ("VALUE_1", &header)];
        settings
            .into_iter()
            .fold(git, |git, (name, value)| git.env(&format!("GIT_CONFIG_{name}"), value))
            .limited_to(TRANSFER_TIME_MAX)
    }

    pub async fn tip(&self, reference: &str) -> Result<Option<String>> {
        let listed = self.git().args(["ls-remote", "--", self.name, reference]).line().await?;
        Ok(listed.lines().find_map(|line| line.strip_suffix(reference)?.strip_suffix('\t')).map(Into::into))
    }

    async fn fetch_into(&self, from: &str, to: &str) -> Result<()> {
        let flags =
            ["fetch", "-q", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-prune", "--refmap="];
        self.git().args(flags).args(["--", self.name, &format!("+{from}:{to}")]).run().await
    }

    /// Brings the branch's remote-tracking ref up to date.
    pub async fn fetch(&self, branch: &str) -> Result<()> {
        self.fetch_into(&format!("refs/heads/{branch}"), &format!("refs/remotes/{}/{branch}", self.name)).await
    }

    /// Makes the repository's branches and tags those of the remote, with the heads of these pull requests. Gives the
    /// remote's default branch.
    pub async fn mirror(&self, pulls: &[u64]) -> Result<Option<String>> {
        // A forge can list a pull request before it has the ref, and that would fail the whole fetch.
        let heads = Vec::from_iter(pulls.iter().map(|number| format!("refs/pull/{number}/head")));
        let head = self.git().args(["ls-remote", "--symref", "--", self.name, "HEAD"]).args(&heads).line().await?;
        let refs = head
            .lines()
            .filter_map(|line| line.split('\t').nth(1))
            .filter(|name| heads.iter().any(|head| head == name));
        let refspecs =
            String::from_iter(refs.chain(["refs/heads/*", "refs/tags/*"]).map(|name| format!("+{name}:{name}\n")));
        let git = crate::hosted::checking_objects("fetch").fold(self.git(), |git, setting| git.setting(&setting));
        git.args(["fetch", "-q", "--prune", "--no-write-fetch-head", "--stdin", "--", self.name])
            .input(refspecs)
            .run()
            .await?;
        Ok(head.strip_prefix("ref: refs/heads/").and_then(|rest| rest.split('\t').next()).map(Into::into))
    }

    /// Sets one ref, if it still stands at `expected`.
    async fn push(&self, reference: &str, commit: &str, expected: Option<&str>) -> Result<()> {
        let lease = format!("--force-with-lease={reference}:{}", expected.unwrap_or_default());
        let flags = ["push", "-q", "--no-follow-tags", "--no-verify", "--recurse-submodules=no", &lease];
        self.git().args(flags).args(["--", self.name, &format!("{commit}:{reference}")]).run().await
    }

    /// Pushes `ostler/<name>`, and no other branch. False if it holds a commit that is not among `ours`.
    pub async fn push_branch(&self, name: &str, commit: &str, ours: &[&str]) -> Result<bool> {
        let reference = format!("refs/heads/ostler/{name}");
        match self.tip(&reference).await?.as_deref() {
            Some(tip) if tip == commit => Ok(true),
            Some(tip) if !ours.contains(&tip) && !History::User(self.repo).is_ancestor(tip, commit).await? => Ok(false),
            tip => self.push(&reference, commit, tip).await.map(|()| true),
        }
    }

    /// Adds one note to the remote's own, so that no other run's leaves with it.
    pub async fn push_note(&self, note: &Note) -> Result<()> {
        let mut pushed = Err(Error::Failed { command: "push".into(), stderr: String::new() });
        for _ in 0..NOTES_TRIES_MAX {
            let theirs = self.tip(NOTES_REF).await?;
            match theirs {
                Some(_) => self.fetch_into(NOTES_REF, THEIR_NOTES).await?,
                None => self.repo.shared_git().args(["update-ref", "-d", THEIR_NOTES]).run().await?,
            }
            self.repo.add_notes_to(THEIR_NOTES, std::slice::from_ref(note)).await?;
            pushed = self.push(NOTES_REF, THEIR_NOTES, theirs.as_deref()).await;
            if pushed.is_ok() {
                break;
            }
        }
        pushed?;
        // So that the user's own push of the notes is a fast-forward.
        let merge = ["notes", "--ref", NOTES_REF, "merge", "-q", "-s", "ours", THEIR_NOTES];
        self.repo.shared_git().signed_by(&Identity::default()).args(merge).output().await.map(drop)
    }
}

impl UserRepo {
    /// Their names and URLs.
    pub async fn remotes(&self) -> Result<Vec<(String, String)>> {
        let listed = self
            .shared_git()
            .args(["config", "--get-regexp", r"^remote\..*\.url$"])
            .line_if_any()
            .await?
            .unwrap_or_default();
        let remotes = listed.lines().filter_map(|line| line.strip_prefix("remote.")?.split_once(".url "));
        Ok(remotes.map(|(name, url)| (name.into(), url.into())).collect())
    }

    /// Fails where there is one of that name.
    pub async fn add_remote(&self, name: &str, url: &str) -> Result<()> {
        self.shared_git().args(["remote", "add", "--", name, url]).run().await
    }

    /// Gives a key of the repository's own configuration these values.
    pub async fn configure(&self, key: &str, values: &[&str]) -> Result<()> {
        for (value, manner) in values.iter().zip(["--replace-all"].into_iter().chain(std::iter::repeat("--add"))) {
            self.shared_git().args(["config", "--local", manner, key, value]).run().await?;
        }
        Ok(())
    }

    /// A remote-tracking branch that holds `commit`, if any does.
    pub async fn pushed_to(&self, commit: &str) -> Result<Option<String>> {
        let query = ["for-each-ref", "--count=1", "--format=%(refname:short)", "--contains", commit, "refs/remotes"];
        Ok(Some(self.shared_git().args(query).line().await?).filter(|name| !name.is_empty()))
    }
}
