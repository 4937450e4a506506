//! The commands of the team server.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use ostler_core::Millis;
use ostler_core::hosting::{ReportState, Role, Scope};

#[derive(Subcommand)]
pub enum Team {
    /// Be a team's server, which git and gh can use as they would GitHub
    Serve {
        /// Such as 0.0.0.0:443
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
        listen: String,
        /// The address that clients use, where that is not ADDR
        #[arg(long)]
        url: Option<String>,
        /// A certificate chain, as PEM [default: one that the server makes, and keeps]
        #[arg(long, value_name = "FILE", requires = "tls_key")]
        tls_cert: Option<PathBuf>,
        /// Its private key
        #[arg(long, value_name = "FILE", requires = "tls_cert")]
        tls_key: Option<PathBuf>,
        /// A PostgreSQL database for a new state folder, in place of SQLite. It is remembered
        #[arg(long, value_name = "URL", env = "OSTLER_STORE", hide_env_values = true)]
        store: Option<String>,
        /// Hand runs and verifications to workers, through the Temporal server there
        #[arg(long, value_name = "ADDR")]
        temporal: Option<String>,
    },
    /// Take runs and verifications from the server that you are logged in to
    Worker(Worker),
    /// Manage the database
    #[command(subcommand)]
    Store(Store),
    /// Copy the server's state into a new folder, while it runs
    Backup {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Put a backup in place. A running server starts again on it
    Restore {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Set aside the state that is there
        #[arg(long)]
        replace: bool,
    },
    /// Make, list and revoke a server's tokens
    #[command(subcommand)]
    Token(Token),
    /// Manage a server's organisations
    #[command(subcommand)]
    Org(Org),
    /// Show and set up a repository on the server
    Repo {
        #[command(flatten)]
        place: Place,
        #[command(subcommand)]
        command: Repo,
    },
    /// See the server's verdict on a pull request, and decide on it
    Pr {
        #[command(flatten)]
        place: Place,
        #[command(subcommand)]
        command: Pr,
    },
    /// Give the server an outside system's result for a commit
    Report(Report),
    /// For git: supply the token of `ostler login`
    #[command(hide = true)]
    Credential { action: String },
    #[command(hide = true)]
    PreReceive,
}

#[derive(Args)]
pub struct Worker {
    /// The Temporal server, such as 127.0.0.1:7233
    #[arg(long, value_name = "ADDR")]
    pub temporal: String,
    /// Take the work of repositories that ask for this label. May be repeated
    #[arg(long, default_value = ostler_engine::workers::DEFAULT_LABEL)]
    pub label: Vec<String>,
    /// How many runs at once, for each label
    #[arg(long, value_name = "N", default_value = "8")]
    pub runs: std::num::NonZeroUsize,
    /// What runs and Temporal call it [default: the machine's name]
    #[arg(long)]
    pub name: Option<String>,
}

#[derive(Subcommand)]
pub enum Store {
    /// Move the state from SQLite into an empty PostgreSQL database, and verify it there
    Move {
        /// Such as postgres://ostler@db.example.com/ostler
        #[arg(env = "OSTLER_STORE", hide_env_values = true)]
        url: String,
    },
}

#[derive(Args)]
pub struct Place {
    /// The repository on the server [default: the one that a remote here points to]
    #[arg(short = 'R', long, value_name = "OWNER/NAME", global = true)]
    pub repo: Option<String>,
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a new token. On the server's own machine this needs no login, and creates the user
    Create {
        /// [default: you]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// repo:read, repo:write, repo:admin, checks:write, org:admin, metrics:read or worker. May be repeated
        #[arg(long, value_delimiter = ',', default_value = "repo:write", value_parser = named::<Scope>)]
        scope: Vec<Scope>,
        /// The agent that will use it. An agent's token cannot approve
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
        /// That agent's model
        #[arg(long, requires = "agent")]
        model: Option<String>,
        /// Such as 12h or 30d [default: 90d]
        #[arg(long, value_name = "DUR", value_parser = super::duration)]
        expires: Option<Millis>,
    },
    /// List tokens, without their text
    List,
    /// End a token, and those that it made
    Revoke { id: String },
}

#[derive(Subcommand)]
pub enum Org {
    /// Create an organisation, on the server's own machine
    Create {
        name: String,
        /// Its first admin
        #[arg(long, value_name = "USER")]
        admin: String,
    },
    /// List organisations, and users' own namespaces
    List,
    /// Show its members, settings, quotas and use
    Show { name: String },
    /// Add a member, change their role, or remove them
    Member {
        name: String,
        user: String,
        /// reader, writer or admin
        #[arg(long, default_value = "writer", value_parser = named::<Role>)]
        role: Role,
        /// Remove them
        #[arg(long, conflicts_with = "role")]
        remove: bool,
    },
    /// Change its policy floor, its retention window or its quotas
    Set {
        name: String,
        /// A file with a [land] table, which no repository can go below
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        /// How long payloads are kept. 0 is for ever
        #[arg(long, value_name = "N")]
        keep_days: Option<f64>,
        /// Repositories
        #[arg(long, value_name = "N")]
        max_repos: Option<u64>,
        /// MiB of git, in all
        #[arg(long, value_name = "N")]
        max_git_mib: Option<u64>,
        /// MiB of text and events in a day
        #[arg(long, value_name = "N")]
        max_daily_mib: Option<u64>,
    },
    /// Stop all its pushes, checks, merges and comments
    Stop {
        name: String,
        /// Why. Each refusal says it
        #[arg(short = 'm', long, value_name = "TEXT", default_value = "no reason was given")]
        reason: String,
    },
    /// Lift a stop
    Resume { name: String },
    /// Print its audit log as JSON lines, oldest first
    Audit {
        name: String,
        /// Only what came after this entry
        #[arg(long, default_value_t = 0, value_name = "SEQ")]
        after: u64,
    },
}

#[derive(Subcommand)]
pub enum Repo {
    /// List the repositories that you can see
    List,
    /// Show its settings, and how its mirroring goes
    Show,
    /// Change its settings
    Set {
        /// A test command, beside those of ostler.toml. Empty for none
        #[arg(long, value_name = "CMD")]
        check: Option<String>,
        /// The branches that only a merge may move, beside the default one. It replaces the list. A * at the end matches anything
        #[arg(long, value_name = "BRANCH", num_args = 0..)]
        protect: Option<Vec<String>>,
        /// A branch that has been pushed
        #[arg(long, value_name = "BRANCH")]
        default_branch: Option<String>,
    },
    /// Bind a commit that has no intent to an issue, once
    Bind {
        #[arg(value_name = "REV")]
        revision: String,
        issue: u64,
    },
    /// Have a mirror look at its forge now
    Sync,
}

#[derive(Subcommand)]
pub enum Pr {
    /// Show its verdict, and what stands against merging it
    Show { number: u64 },
    /// Verify it again
    Verify { number: u64 },
    /// Accept its findings, for this patch only
    Accept {
        number: u64,
        /// The head that you looked at. Without it, the findings are shown and you are asked
        #[arg(long, value_name = "COMMIT")]
        head: Option<String>,
    },
}

#[derive(Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("result").required(true)))]
pub struct Report {
    /// What the result is called, such as lint
    pub name: String,
    /// success, failure, error or pending
    #[arg(long, visible_alias = "status", group = "result", value_parser = named::<ReportState>)]
    pub state: Option<ReportState>,
    /// Read the result from a JUnit report
    #[arg(long, value_name = "FILE", group = "result")]
    pub junit: Option<PathBuf>,
    /// Read the result from a SARIF log
    #[arg(long, value_name = "FILE", group = "result")]
    pub sarif: Option<PathBuf>,
    /// The commit that it is for
    #[arg(long, value_name = "REV", default_value = "HEAD")]
    pub commit: String,
    /// One line about it
    #[arg(short = 'm', long, value_name = "TEXT")]
    pub description: Option<String>,
    /// A link to the details
    #[arg(long)]
    pub url: Option<String>,
    #[command(flatten)]
    pub place: Place,
}

fn named<T: serde::de::DeserializeOwned>(name: &str) -> Result<T, String> {
    serde_json::from_value(name.into()).map_err(|error| error.to_string().replace("variant", "value"))
}
