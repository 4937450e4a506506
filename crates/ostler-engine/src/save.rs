//! Saves what an agent left in a checkout.

use std::time::Duration;

use ostler_core::run::{Order, Save};
use ostler_git::{Checkout, EXPORT_SCRIPT};
use ostler_sandbox::{Job, Scratch, open_untrusted, shell};
use ostler_verify::Verifier;

use crate::{Problem, Result};

/// It marks a draft, which never joins the branch.
const DRAFT_SUBJECT: &str = "Autosave";

/// Packing a few commits takes seconds, and a git directory that an agent has booby-trapped may take for ever.
const EXPORT_TIME_MAX: Duration = Duration::from_secs(120);

pub(crate) struct Saver<'a> {
    pub verifier: &'a Verifier,
    pub order: &'a Order,
    pub checkout: &'a Checkout,
    /// The commit that the checkout was handed out at.
    pub head: &'a str,
}

impl Saver<'_> {
    /// While the agent works: its files, as a draft. `None` if they are as in `last`.
    pub async fn autosave(&self, last: &str) -> Result<Option<Save>> {
        let tree = self.checkout.snapshot(self.head, false).await?;
        if tree == self.verifier.mirror.tree_of(last).await? {
            return Ok(None);
        }
        let draft = self.verifier.mirror.commit(&tree, &[self.head], DRAFT_SUBJECT, &self.verifier.identity).await?;
        Ok(Some(Save { head: self.head.into(), draft: Some(draft) }))
    }

    /// Once nothing runs in the checkout: its commits, and on top of them whatever is uncommitted. That becomes a
    /// commit of the branch if there is a `subject` for it, and otherwise a draft.
    ///
    /// Also gives a note if the agent's commits could not be kept as they were.
    pub async fn save(&self, subject: Option<&str>) -> Result<(Save, Option<&'static str>)> {
        let mirror = &self.verifier.mirror;
        let tips = if self.checkout.may_have_commits() { self.export().await } else { Ok(Vec::new()) };
        let (head, note) = match tips.as_ref().map(|tips| tips.first()) {
            Ok(None) => (self.head, None),
            Ok(Some(tip)) if mirror.descends_from(tip, &self.order.start).await? => (tip.as_str(), None),
            Ok(Some(_)) => (
                self.head,
                Some("The agent rewrote history from before the run, so its files were kept and its commits were not."),
            ),
            Err(_) => (self.head, Some("The agent's commits could not be read, so its files were kept without them.")),
        };
        let (tree, committed) = tokio::try_join!(self.checkout.snapshot(head, true), mirror.tree_of(head))?;
        let mut save = Save { head: head.into(), draft: None };
        if tree != committed {
            let commit =
                mirror.commit(&tree, &[head], subject.unwrap_or(DRAFT_SUBJECT), &self.verifier.identity).await?;
            if subject.is_some() { save.head = commit } else { save.draft = Some(commit) }
        }
        let mut kept: Vec<&str> =
            tips.iter().flatten().chain([&save.head]).chain(&save.draft).map(String::as_str).collect();
        kept.sort_unstable();
        kept.dedup();
        mirror.keep(&self.order.id, &kept).await?;
        Ok((save, note))
    }

    /// The agent's git directory is only ever read by a git inside a sandbox.
    async fn export(&self) -> Result<Vec<String>> {
        let (sandbox, scratch) = (&self.verifier.sandbox, Scratch::new(&self.verifier.shared.scratch)?);
        let mut argv = shell(EXPORT_SCRIPT);
        argv.extend([
            "export".into(),
            self.head.into(),
            sandbox.exchange(&scratch).join("commits").display().to_string(),
        ]);
        let job =
            Job { mounts: vec![self.verifier.shared_objects()], ..Job::new(self.checkout.path(), &scratch, argv) };
        if !self.verifier.run_to_end(job, EXPORT_TIME_MAX, |_| {}).await?.passed() {
            return Err(Problem::internal("git could not read the agent's commits"));
        }
        Ok(self.checkout.import_commits(open_untrusted(&scratch.exchange().join("commits"))?).await?)
    }
}
