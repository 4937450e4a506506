//! The folders that a third-party harness works in, and getting its work out of them.
//!
//! It may work in the checkout, or in a clone of its own. Either way, only git inside a sandbox ever reads that.

use std::path::PathBuf;
use std::time::Duration;

use ostler_core::run::{Run, Save};
use ostler_git::Checkout;
use ostler_sandbox::{Access, Job, Mount, Scratch, shell};
use ostler_verify::Workspace;

use crate::agent::program_file;
use crate::context::Context;
use crate::save::Saver;
use crate::{Problem, Result};

const GIT_TIME_MAX: Duration = Duration::from_secs(300);
/// Far above any change that an agent makes, even with the whole history in it.
const BUNDLE_BYTES_MAX: u64 = 2 << 30;

const FIND_WORK: &str = include_str!("find_work.sh");

pub(crate) struct Desk<'a> {
    context: &'a Context,
    checkout: &'a Checkout,
    scratch: Scratch,
}

impl<'a> Desk<'a> {
    fn root(context: &Context, run: &str) -> PathBuf {
        context.verifier.mirror.root().join("desks").join(run)
    }

    pub fn exists(context: &Context, run: &str) -> bool {
        Self::root(context, run).exists()
    }

    pub fn open(context: &'a Context, run: &str, checkout: &'a Checkout) -> Result<Self> {
        Ok(Self { context, checkout, scratch: Scratch::lasting(Self::root(context, run))? })
    }

    pub fn clear(self) -> Result<()> {
        Ok(self.scratch.discard()?)
    }

    fn folder(&self) -> String {
        self.context.verifier.sandbox.exchange(&self.scratch).display().to_string()
    }

    fn identity(&self) -> impl Iterator<Item = (String, String)> {
        self.context.verifier.identity.variables().into_iter().map(|(name, value)| (name.into(), value.into()))
    }

    /// The harness starts in an empty folder.
    pub fn job<'w>(&'w self, workspace: &'w Workspace, command: &str) -> Job<'w> {
        let mut job =
            Job { scratch: &self.scratch, ..workspace.job(shell(&format!("cd \"$1\" || exit; shift\n{command}"))) };
        job.argv.extend(["harness".into(), self.folder()]);
        job.environment.extend(self.identity());
        job.mounts.extend(
            program_file(command, &self.context.verifier.repo.worktree)
                .map(|file| Mount::new(&file, &file, Access::Read)),
        );
        job
    }

    /// Runs a script in the checkout, with the harness's view. Its first argument is the harness's folder.
    async fn git(&self, run: &Run, script: &str, arguments: &[&str]) -> Result<()> {
        let (verifier, mut argv) = (&self.context.verifier, shell(script));
        argv.extend(["git".into(), self.folder()].into_iter().chain(arguments.iter().map(ToString::to_string)));
        let mut job =
            Job { mounts: vec![verifier.shared_objects()], ..Job::new(self.checkout.path(), &self.scratch, argv) };
        let known = [&*run.work.head, &run.order.start, &run.order.base].join(" ");
        job.environment.extend(self.identity().chain([("KNOWN".into(), known)]));
        let finished = verifier.run_to_end(job, GIT_TIME_MAX, |_| {}).await?;
        finished.passed().then_some(()).ok_or_else(|| Problem::refused(finished.output))
    }

    fn saver<'s>(&'s self, run: &'s Run) -> Saver<'s> {
        Saver { context: self.context, run, checkout: self.checkout }
    }

    /// The commit that `script` puts on a branch of the checkout's.
    async fn commit_from(&self, run: &Run, script: &str, arguments: &[&str]) -> Result<String> {
        self.git(run, &format!("{script}\ngit update-ref refs/heads/for-ostler \"$commit\""), arguments).await?;
        let (exported, _) = self.saver(run).export().await?;
        self.git(run, "git update-ref -d refs/heads/for-ostler", &[]).await?;
        let found = exported.refs.into_iter().find(|(name, _)| name == "refs/heads/for-ostler");
        let (_, commit) = found.ok_or_else(|| Problem::refused("the commit could not be read"))?;
        self.context.verifier.mirror.keep(&run.order.id, &[&commit]).await?;
        Ok(commit)
    }

    /// While the harness waits at the gate: its files, as a draft.
    pub async fn snapshot(&self, run: &Run) -> Result<Save> {
        let draft = self.commit_from(run, &format!("{FIND_WORK}commit=$draft"), &[]).await?;
        Ok(Save { draft: Some(draft), ..run.work.clone() })
    }

    /// Writes the files that a person edited at the gate to where the harness works, and commits them for a later clone.
    pub async fn bring_in_edits(&self, run: &Run) -> Result<()> {
        let (mirror, Some(oracle)) = (&self.context.verifier.mirror, &run.oracle) else { return Ok(()) };
        let names: Vec<String> = oracle.files.iter().map(|file| format!("{}:{file}", oracle.commit)).collect();
        for (file, content) in oracle.files.iter().zip(mirror.read(&names).await?) {
            let Some(content) = content else { continue };
            ostler_sandbox::write_within(&self.scratch.exchange(), ".edited".as_ref(), &mut &content[..], 0o644)?;
            let place = r#"echo "$folders" | while IFS= read -r folder; do
                    mkdir -p "$(dirname "$folder/$2")"; cat "$1/.edited" >"$folder/$2"
                done
                rm "$1/.edited"; export GIT_LITERAL_PATHSPECS=1; git add -f -- "$2"
                git diff --cached --quiet -- "$2" || git commit -qnm "Edit the tests for the task" -- "$2"
                [ "$work" = "$top" ] || git update-ref refs/ostler/unchanged HEAD"#;
            self.git(run, &format!("{FIND_WORK}{place}"), &[file]).await?;
        }
        self.note_as_given(run)
    }

    /// Records that the harness has the run's present head.
    pub fn note_as_given(&self, run: &Run) -> Result<()> {
        Ok(std::fs::write(self.scratch.own("given"), &run.work.head)?)
    }

    /// A person edited the tests, and the harness was gone before it could be told.
    fn lacks_edits(&self, run: &Run) -> bool {
        run.oracle.as_ref().is_some_and(|oracle| oracle.approved_by_person && oracle.commit == run.work.head)
            && std::fs::read_to_string(self.scratch.own("given")).is_ok_and(|given| given != run.work.head)
    }

    /// `path` is resolved as the harness would resolve it, and so can name nothing of the host's.
    pub async fn take_bundle(&self, run: &Run, path: &str, head: &str) -> Result<Save> {
        let script = r#"set -e; case $2 in /*) bundle=$2 ;; *) bundle=$1/$2 ;; esac
            [ -f "$bundle" ] || { echo "there is no bundle at $2"; exit 1; }
            [ "$(wc -c <"$bundle")" -le "$4" ] || { echo "the bundle is larger than $4 bytes"; exit 1; }
            git bundle unbundle "$bundle" | grep -q "^$3 " || { echo "the bundle does not hold $3 at the tip of a ref"; exit 1; }
            commit=$3"#;
        if head.len() < 40 || !head.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Problem::refused("head_sha is not a whole commit id"));
        }
        Ok(Save {
            head: self.commit_from(run, script, &[path, head, &BUNDLE_BYTES_MAX.to_string()]).await?,
            ..Save::default()
        })
    }

    /// Once the harness has gone without delivering: brings a clone's work into the checkout, and saves that. The
    /// work of any second clone is kept on a side branch.
    pub async fn save(&self, run: &Run, subject: Option<&String>) -> Result<Save> {
        let edits = if self.lacks_edits(run) { self.bring_in_edits(run).await } else { Ok(()) };
        let gather = format!(
            r#"{FIND_WORK}for other in $others; do git branch -f "harness-work-$other" "$other"; done
            [ "${{work:-$top}}" = "$top" ] || {{ git reset -q --hard "$draft"; git reset -q HEAD~; }}"#
        );
        if edits.and(self.git(run, &gather, &[]).await).is_err() {
            // What git cannot read is set aside for a person, and not removed.
            let aside = Self::root(self.context, &format!("{}-unread-{}", run.order.id, crate::now()));
            ostler_sandbox::copy_tree(&Self::root(self.context, &run.order.id), &aside).await?;
        }
        Ok(self.saver(run).save(subject.map(String::as_str)).await?.0)
    }
}
