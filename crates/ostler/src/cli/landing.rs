//! The commands that land a change, offer it, send it back, and undo it.

use clap::{Args, Subcommand};

use super::{Answer, Caps, Judging, Target};

#[derive(Subcommand)]
pub enum Landing {
    /// Land a verified run on its base branch, if the policy allows it
    Land {
        #[command(flatten)]
        target: Target,
        /// Give the same answer, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Take a landed change back: by winding the branch back, or else by proposing a revert
    Undo {
        /// A commit of the change, or its run's id
        #[arg(value_name = "REV")]
        revision: String,
        /// Land the revert, if it comes to one
        #[arg(long)]
        land: bool,
        /// The subject of the revert's commit
        #[arg(short = 'm', long, value_name = "TEXT")]
        subject: Option<String>,
    },
    /// Open a pull request for a verified run, or see how its pull request stands
    Publish(Target),
    /// Send a verified change back to its agent, with review comments, failed checks and what kept it from landing
    #[command(mut_args(super::for_the_new_run))]
    Revise {
        #[command(flatten)]
        answer: Answer,
        /// What else to change
        #[arg(short = 'm', long, value_name = "TEXT")]
        note: Option<String>,
        #[command(flatten)]
        caps: Caps,
    },
    /// Offer a branch of your own for landing, under the same checks and policy
    Propose {
        /// [default: HEAD]
        #[arg(value_name = "REV")]
        revision: Option<String>,
        /// The branch to land on [default: the current one if REV is another, else the default branch]
        #[arg(long, value_name = "BRANCH")]
        base: Option<String>,
        #[command(flatten)]
        publishing: Publishing,
        #[command(flatten)]
        judging: Judging,
    },
}

#[derive(Args)]
pub struct Publishing {
    /// Land the change once it is verified
    #[arg(long)]
    pub land: bool,
    /// Push the change once it is verified, and open a pull request
    #[arg(long, overrides_with = "no_pr")]
    pr: bool,
    /// Open none, whatever the settings say
    #[arg(long)]
    no_pr: bool,
}

impl Publishing {
    pub fn pr(&self) -> Option<bool> {
        (self.pr || self.no_pr).then_some(self.pr)
    }
}
