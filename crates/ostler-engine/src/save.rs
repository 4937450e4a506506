//! Saves what an agent left in a checkout.

use std::collections::BTreeSet;
use std::time::Duration;

use ostler_core::run::{Run, Save};
use ostler_core::text;
use ostler_git::{Checkout, EXPORT_SCRIPT, Exported};
use ostler_sandbox::{Job, Scratch, open_untrusted, read_untrusted, shell};
use ostler_verify::Verifier;

use crate::context::Context;
use crate::{Problem, Result};

/// It marks a draft, which never joins the branch.
const DRAFT_SUBJECT: &str = "Autosave";

/// Packing a few commits takes seconds, and a git directory that an agent has booby-trapped may take for ever.
const EXPORT_TIME_MAX: Duration = Duration::from_secs(120);

/// A list of paths, of which a large repository has some megabytes.
const LISTING_BYTES_MAX: u64 = 32 << 20;

pub(crate) struct Saver<'a> {
    pub context: &'a Context,
    /// As it was when the checkout was handed out, or last saved.
    pub run: &'a Run,
    pub checkout: &'a Checkout,
}

impl Saver<'_> {
    /// While the agent works: its files, as a draft. `None` if they are as in `last`.
    pub async fn autosave(&self, last: &str) -> Result<Option<Save>> {
        let (Verifier { mirror, identity, .. }, work) = (&self.context.verifier, &self.run.work);
        let tree = self.checkout.snapshot(&work.head, "", false).await?;
        if tree == mirror.tree_of(last).await? {
            return Ok(None);
        }
        Ok(Some(Save {
            draft: Some(mirror.commit(&tree, &[&work.head], DRAFT_SUBJECT, identity).await?),
            ..work.clone()
        }))
    }

    /// Once nothing runs in the checkout: its commits, and on top of them whatever is uncommitted. That becomes a
    /// commit of the branch if there is a `subject` for it, and otherwise a draft.
    ///
    /// Also gives a note where something of the agent's is not part of the work.
    pub async fn save(&self, subject: Option<&str>) -> Result<(Save, Option<&'static str>)> {
        let (Verifier { mirror, identity, .. }, work) = (&self.context.verifier, &self.run.work);
        let untouched = || (Exported { head: None, refs: work.aside.clone() }, String::new());
        let (mut note, mut head) = (None, &work.head);
        let (exported, staged) = if self.checkout.may_have_commits() { self.export().await } else { Ok(untouched()) }
            .unwrap_or_else(|_| {
                note = Some("The agent's commits could not be read, so its files were kept without them.");
                untouched()
            });
        match &exported.head {
            Some(tip) if self.continues_the_work(tip).await? => head = tip,
            Some(_) => {
                note = Some(
                    "The agent rewrote history from before the run, so its files were kept and its commits were not.",
                )
            }
            None => {}
        }
        let (tree, committed) = tokio::try_join!(self.checkout.snapshot(head, &staged, true), mirror.tree_of(head))?;
        let named = |wanted: &'static str| {
            exported.refs.iter().filter(move |(name, _)| name == wanted).map(|(_, commit)| commit.as_str())
        };
        let mut save = Save { head: head.clone(), ..Save::default() };
        if let Some(subject) = subject {
            let parents: Vec<&str> = [head.as_str()].into_iter().chain(named("MERGE_HEAD").take(1)).collect();
            if tree != committed || parents.len() > 1 {
                save.head = mirror.commit(&tree, &parents, &self.run.stamp(subject), identity).await?;
            }
            note = note.or(named("refs/stash")
                .next()
                .map(|_| "The agent finished with changes in its stash, which are not part of the work."));
        } else {
            save.aside = self.aside(&exported, head);
            if tree != committed {
                save.draft = Some(mirror.commit(&tree, &[head], DRAFT_SUBJECT, identity).await?);
            }
        }
        let tips = exported.refs.iter().map(|(_, commit)| commit).chain(&exported.head);
        let kept: BTreeSet<&str> = tips.chain([&save.head]).chain(&save.draft).map(String::as_str).collect();
        mirror.keep(&self.run.order.id, &Vec::from_iter(kept)).await?;
        Ok((save, note))
    }

    /// The user's own uncommitted changes, where the run began with those, must stay in the history.
    async fn continues_the_work(&self, tip: &str) -> Result<bool> {
        let (order, mirror) = (&self.run.order, &self.context.verifier.mirror);
        if mirror.descends_from(tip, &order.start).await? {
            return Ok(true);
        }
        let Ok(base) = self.context.base_tip(&order.base_branch).await else { return Ok(false) };
        Ok(order.start == order.base
            && !mirror.descends_from(&order.base, &base).await?
            && mirror.descends_from(tip, &base).await?)
    }

    /// The run's own branch follows HEAD. Where the agent had left it, as in a rebase, it comes back under another name.
    fn aside(&self, exported: &Exported, head: &str) -> Vec<(String, String)> {
        let (own, base) =
            (format!("refs/heads/{}", self.run.branch()), format!("refs/heads/{}", self.run.order.base_branch));
        let others = exported.refs.iter().filter(|(name, commit)| *name != base && (*name != own || commit != head));
        others
            .map(|(name, commit)| {
                (
                    if *name == own { format!("{own}-before-{}", text::short_sha(commit)) } else { name.clone() },
                    commit.clone(),
                )
            })
            .collect()
    }

    /// The agent's git directory is only ever read by a git inside a sandbox. Also gives the new paths that it staged.
    pub async fn export(&self) -> Result<(Exported, String)> {
        let verifier = &self.context.verifier;
        let (scratch, mut argv) = (Scratch::new(&verifier.shared.scratch)?, shell(EXPORT_SCRIPT));
        argv.extend([
            "export".into(),
            // The checkout lacks the head where that is a person's edit to the tests.
            format!("{} {}", self.run.work.head, self.run.order.start),
            verifier.sandbox.exchange(&scratch).display().to_string(),
        ]);
        let job = Job { mounts: vec![verifier.shared_objects()], ..Job::new(self.checkout.path(), &scratch, argv) };
        if !verifier.run_to_end(job, EXPORT_TIME_MAX, |_| {}).await?.passed() {
            return Err(Problem::internal("git could not read the agent's commits"));
        }
        let listing = |name: &str| read_untrusted(&scratch.exchange().join(name), LISTING_BYTES_MAX);
        let exported =
            self.checkout.import_commits(&listing("tips")?, open_untrusted(&scratch.exchange().join("pack"))?).await?;
        Ok((exported, listing("staged")?))
    }
}
