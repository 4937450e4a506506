//! An issue or a pull request. It holds the words. A pull request's verdict and landing are its run's.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Person, Record};
use crate::Millis;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    pub repo: String,
    pub number: u64,
    pub title: String,
    pub body: String,
    pub author: Person,
    pub created_at: Millis,
    pub updated_at: Millis,
    pub closed: Option<Closing>,
    pub remarks: u64,
    pub remark_bytes: u64,
    /// Set for a pull request.
    pub offer: Option<Offer>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closing {
    pub at: Millis,
    pub is_completed: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub branch: String,
    pub base_branch: String,
    pub head: String,
    /// The last commit that it shares with its base.
    pub base: String,
    pub is_draft: bool,
    /// The run that verifies `head`, and lands it.
    pub run: Option<String>,
    /// How many runs it has had.
    pub runs: u32,
    /// The tip of the base when that run began.
    pub tried_on: String,
    /// A digest of what else that run was made from.
    pub basis: String,
    /// The users who pushed its commits.
    pub pushers: Vec<String>,
    /// How many remarks came before it was given this base. An approval among them was of another change.
    pub retargeted_after: u64,
    pub merged: Option<Merged>,
    /// The verdict that was last made known, here and on a mirror's forge.
    pub posted: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Merged {
    pub commit: String,
    pub by: Person,
}

impl Thread {
    /// `open`, `closed` or `merged`.
    pub fn state(&self) -> &'static str {
        match (&self.closed, &self.offer) {
            (None, _) => "open",
            (_, Some(Offer { merged: Some(_), .. })) => "merged",
            _ => "closed",
        }
    }

    /// The numbers that its body says that it closes, fixes or resolves.
    pub fn closes(&self) -> Vec<u64> {
        const KEYWORDS: [&str; 9] =
            ["close", "closes", "closed", "fix", "fixes", "fixed", "resolve", "resolves", "resolved"];
        let is_keyword =
            |word: &str| KEYWORDS.contains(&&*word.trim_matches(|c: char| c.is_ascii_punctuation()).to_lowercase());
        let words = Vec::from_iter(self.body.split_whitespace());
        let number =
            |word: &str| word.strip_prefix('#')?.trim_end_matches(|c: char| c.is_ascii_punctuation()).parse().ok();
        words.windows(2).filter(|pair| is_keyword(pair[0])).filter_map(|pair| number(pair[1])).take(50).collect()
    }

    /// Those who approve of its head, and those who ask for changes. Each user's latest decision counts.
    pub fn decisions(&self, remarks: &[Remark]) -> (Vec<String>, Vec<String>) {
        let (mut approvers, mut objectors) = (Vec::new(), Vec::new());
        let Some(offer) = &self.offer else { return (approvers, objectors) };
        for Remark { author: Person { user, agent, .. }, review, commit, index, .. } in remarks {
            // An agent can object for its user, and can neither approve nor withdraw for them.
            let objects = match review {
                Some(Review::ChangesRequested) => true,
                Some(Review::Approved) if agent.is_none() => false,
                _ => continue,
            };
            [&mut approvers, &mut objectors].into_iter().for_each(|list| list.retain(|other| other != user));
            if objects {
                objectors.push(user.clone());
            } else if *user != self.author.user
                && !offer.pushers.contains(user)
                && commit.as_ref() == Some(&offer.head)
                && *index > offer.retargeted_after
            {
                approvers.push(user.clone());
            }
        }
        (approvers, objectors)
    }
}

impl Record for Thread {
    const KIND: &'static str = "thread";

    fn place(&self) -> (String, String) {
        (self.repo.clone(), self.number.to_string())
    }

    fn tag(&self) -> String {
        format!("{} {}", if self.offer.is_some() { "pull" } else { "issue" }, self.state())
    }
}

/// A comment, or a review.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remark {
    pub repo: String,
    pub thread: u64,
    /// Counted from 1 in its thread.
    pub index: u64,
    pub author: Person,
    pub at: Millis,
    pub body: String,
    pub review: Option<Review>,
    /// The head that a review is of.
    pub commit: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Review {
    Approved,
    ChangesRequested,
    Commented,
}

impl Record for Remark {
    const KIND: &'static str = "remark";

    fn place(&self) -> (String, String) {
        (format!("{}#{}", self.repo, self.thread), self.index.to_string())
    }

    fn tag(&self) -> String {
        if self.review.is_some() { "review" } else { "comment" }.into()
    }
}

/// The latest result of one name for a commit: an outside system's, or the server's own verdict.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub repo: String,
    pub commit: String,
    pub name: String,
    pub state: ReportState,
    pub description: String,
    pub url: Option<String>,
    pub by: Person,
    pub at: Millis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReportState {
    Success,
    Pending,
    Error,
    Failure,
}

impl Record for Report {
    const KIND: &'static str = "report";

    fn place(&self) -> (String, String) {
        (format!("{}@{}", self.repo, self.commit), self.name.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_persons_approval_of_someone_elses_head_counts() {
        let person = |name: &str| {
            let (user, agent) = name.split_once('/').map_or((name, None), |(user, agent)| (user, Some(agent.into())));
            Person { user: user.into(), agent, model: None }
        };
        let offer = Offer { head: "new".into(), pushers: vec!["pusher".into()], ..Offer::default() };
        let thread = Thread { author: person("author"), offer: Some(offer), ..Thread::default() };
        let (yes, no) = (Review::Approved, Review::ChangesRequested);
        let reviews = [
            ("author", yes, "new"),
            ("pusher", yes, "new"),
            ("stale", yes, "old"),
            ("turned", yes, "new"),
            ("turned", no, "old"),
            ("turned/bot", yes, "new"),
            ("won", no, "old"),
            ("won", yes, "new"),
            ("won", Review::Commented, "new"),
        ];
        let remarks = reviews.map(|(name, review, commit)| Remark {
            repo: String::new(),
            thread: 1,
            index: 1,
            author: person(name),
            at: 0,
            body: String::new(),
            review: Some(review),
            commit: Some(commit.into()),
        });
        assert_eq!(thread.decisions(&remarks), (vec!["won".into()], vec!["turned".into()]));
    }

    #[test]
    fn a_body_names_what_it_closes() {
        let body = "Fixes #1, and (closes: #22). See #3; prefix #4; resolves other/repo#5".into();
        assert_eq!(Thread { body, ..Thread::default() }.closes(), [1, 22]);
    }
}
