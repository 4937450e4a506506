//! Users, organisations and tokens.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Record;
use crate::Millis;

/// The first step of a path that is the server's own, and the log's own actors.
const RESERVED: [&str; 12] = [
    "api", "assets", "healthz", "readyz", "metrics", "login", "logout", "ostler", "operator", "person", "agent",
    "recorder",
];

/// Whether it can name a user or an organisation.
pub fn is_handle(name: &str) -> bool {
    (1..=39).contains(&name.len())
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
        && !RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(name))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Scope {
    #[serde(rename = "repo:read")]
    RepoRead,
    #[serde(rename = "repo:write")]
    RepoWrite,
    #[serde(rename = "repo:admin")]
    RepoAdmin,
    #[serde(rename = "checks:write")]
    ChecksWrite,
    #[serde(rename = "org:admin")]
    OrgAdmin,
    #[serde(rename = "metrics:read")]
    MetricsRead,
    #[serde(rename = "worker")]
    Worker,
}

impl Scope {
    pub fn covers(self, needed: Self) -> bool {
        self == needed || needed < self && self <= Self::RepoAdmin
    }

    /// A token never gives its user more than their role does.
    pub fn least_role(self) -> Role {
        match self {
            Self::RepoRead | Self::MetricsRead => Role::Reader,
            Self::RepoWrite | Self::ChecksWrite => Role::Writer,
            Self::RepoAdmin | Self::OrgAdmin | Self::Worker => Role::Admin,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Reader,
    Writer,
    Admin,
}

/// A user, and the agent that acted for them, if one did.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Person {
    pub user: String,
    pub agent: Option<String>,
    pub model: Option<String>,
}

impl std::fmt::Display for Person {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.user)?;
        self.agent.iter().try_for_each(|agent| write!(f, "/{agent}"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    /// The SHA-256 of its text, which is not kept.
    pub digest: String,
    pub holder: Person,
    pub scopes: Vec<Scope>,
    pub created_at: Millis,
    pub expires_at: Millis,
    /// The digest of the token that made it. It ends with that one.
    pub parent: Option<String>,
}

impl Token {
    pub fn id(&self) -> &str {
        &self.digest[..12]
    }

    pub fn allows(&self, needed: Scope) -> bool {
        self.scopes.iter().any(|scope| scope.covers(needed))
    }
}

impl Record for Token {
    const KIND: &'static str = "token";

    fn place(&self) -> (String, String) {
        (String::new(), self.digest.clone())
    }

    fn tag(&self) -> String {
        self.holder.user.clone()
    }
}

/// A namespace. Each user has one of their own name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Org {
    pub name: String,
    pub is_user: bool,
    pub created_at: Millis,
    /// A file with a `[land]` table, which no repository can go below.
    pub policy: String,
    /// How long payloads are kept. Zero is for ever, and with none the server's setting holds.
    pub keep_days: Option<f64>,
    /// Why nothing may be pushed, checked or merged.
    pub stopped: Option<String>,
    pub quota: Quota,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub repos: u64,
    pub git_mib: u64,
    /// Of events, comments and other text, in one day.
    pub daily_mib: u64,
}

impl Default for Quota {
    fn default() -> Self {
        Self { repos: 500, git_mib: 20 << 10, daily_mib: 1 << 10 }
    }
}

impl Record for Org {
    const KIND: &'static str = "org";

    fn place(&self) -> (String, String) {
        (String::new(), self.name.clone())
    }
}

/// How much text an organisation has sent on one day, counted from the Unix epoch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub org: String,
    pub day: u64,
    pub bytes: u64,
}

impl Record for Usage {
    const KIND: &'static str = "usage";

    fn place(&self) -> (String, String) {
        (String::new(), self.org.clone())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub org: String,
    pub user: String,
    pub role: Role,
}

impl Record for Seat {
    const KIND: &'static str = "seat";

    fn place(&self) -> (String, String) {
        (self.org.clone(), self.user.clone())
    }

    fn tag(&self) -> String {
        self.user.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::Scope::*;

    #[test]
    fn only_the_scopes_of_a_repository_include_each_other() {
        let all = [RepoRead, RepoWrite, RepoAdmin, ChecksWrite, OrgAdmin, MetricsRead];
        let pairs = all.into_iter().flat_map(|held| all.map(|needed| (held, needed)));
        let included = Vec::from_iter(pairs.filter(|(held, needed)| held != needed && held.covers(*needed)));
        assert_eq!(included, [(RepoWrite, RepoRead), (RepoAdmin, RepoRead), (RepoAdmin, RepoWrite)]);
    }
}
