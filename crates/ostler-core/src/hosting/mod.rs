//! What a team server keeps: who may do what, repositories, and the talk around intents and proposals.

mod access;
mod address;
mod pull;
mod thread;

pub use access::{Org, Person, Quota, Role, Scope, Seat, Token, Usage, is_handle};
pub use address::is_public;
pub use pull::{Heard, Merging, PullPlace, VERDICT_NAME, is_verdict};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use thread::{Closing, Merged, Offer, Remark, Report, ReportState, Review, Thread};

use crate::Millis;

/// Something that is stored whole, under a key.
pub trait Record: Serialize + DeserializeOwned {
    const KIND: &'static str;

    /// What it belongs to, and its key there.
    fn place(&self) -> (String, String);

    /// What it is found by, apart from its place.
    fn tag(&self) -> String {
        String::new()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repo {
    pub id: String,
    pub org: String,
    pub name: String,
    pub description: String,
    pub created_at: Millis,
    /// It is always protected.
    pub default_branch: String,
    /// More branches that only a merge may move. A `*` at the end matches anything.
    pub protected: Vec<String>,
    /// A test command, as `--check` gives one.
    pub check: Option<String>,
    pub upstream: Option<Upstream>,
    /// On disk, when it was last measured.
    pub bytes: u64,
}

/// The forge where a mirrored repository really lives.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upstream {
    pub url: String,
    /// `github` or `gitea`.
    pub kind: String,
    pub token: String,
    /// What its webhooks are signed with.
    pub secret: String,
    /// Why the last look at it failed.
    pub trouble: Option<String>,
}

impl Repo {
    pub const FOLDER: &str = "hosted";

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.org, self.name)
    }

    /// Within the state folder, so that a backup can be restored anywhere.
    pub fn git_dir(&self) -> String {
        format!("{}/{}.git", Self::FOLDER, self.id)
    }

    pub fn protects(&self, branch: &str) -> bool {
        let matches =
            |pattern: &String| pattern.strip_suffix('*').map_or(pattern == branch, |start| branch.starts_with(start));
        branch == self.default_branch || self.protected.iter().any(matches)
    }
}

impl Record for Repo {
    const KIND: &'static str = "repo";

    fn place(&self) -> (String, String) {
        (self.org.clone(), self.name.clone())
    }

    fn tag(&self) -> String {
        self.id.clone()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hook {
    pub repo: String,
    pub id: u64,
    pub url: String,
    pub secret: String,
    /// GitHub's names for them, or `*`.
    pub events: Vec<String>,
    /// The last operation that it has been told of.
    pub told: u64,
    /// Why the last try at a delivery failed.
    pub trouble: Option<String>,
}

impl Record for Hook {
    const KIND: &'static str = "hook";

    fn place(&self) -> (String, String) {
        (self.repo.clone(), self.id.to_string())
    }
}

/// What a server adds to the operation log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Happening {
    pub org: String,
    pub repo: Option<String>,
    /// A kind and perhaps an action, as in `issues.opened`.
    pub what: String,
    pub detail: serde_json::Value,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_branch_and_those_that_are_named_are_protected() {
        let repo = Repo {
            default_branch: "main".into(),
            protected: vec!["release/*".into(), "stable".into()],
            ..Repo::default()
        };
        let branches = ["main", "release/1/2", "stable", "x/main", "stable2", "release"];
        assert_eq!(branches.map(|branch| repo.protects(branch)), [true, true, true, false, false, false]);
    }
}
