//! One supervised effort at a task: what was asked for, and where it stands.

use ostler_protocol::{Repo, Resume, ReviewFinding, WireCaps, WireTier, WorkItem, WorkItemKind, WorkOrder};
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::governed::Governance;
use crate::group::Membership;
use crate::hosting::{Heard, PullPlace};
use crate::lifecycle::Phase;
use crate::mark::SignedMark;
use crate::money::{MicroUsd, Spend};
use crate::proposal::{Approval, Placed, Pull};
use crate::supervisor::Link;
use crate::verdict::{Exception, Outcome, Verdict};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    #[default]
    Auto,
    Tests,
    Ship,
    Governed,
}

impl Tier {
    /// A quick run writes no tests, and so has none to approve.
    pub fn person_approves_tests(self, quick: bool) -> bool {
        self != Self::Auto && !quick
    }

    pub fn on_the_wire(self) -> WireTier {
        match self {
            Self::Auto => WireTier::T1,
            Self::Tests => WireTier::T2,
            Self::Ship | Self::Governed => WireTier::T3,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Caps {
    pub usd: MicroUsd,
    pub tokens: Option<u64>,
    pub time_ms: Millis,
    pub attempts: u32,
    pub stall_ms: Millis,
}

impl Default for Caps {
    fn default() -> Self {
        Self { usd: MicroUsd(5_000_000), tokens: None, time_ms: 30 * 60_000, attempts: 3, stall_ms: 10 * 60_000 }
    }
}

/// New totals for a run. A cap that is left out stays as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapChanges {
    pub usd: Option<MicroUsd>,
    pub tokens: Option<u64>,
    pub time_ms: Option<Millis>,
    pub attempts: Option<u32>,
}

impl Caps {
    pub fn with(self, changes: CapChanges) -> Self {
        Self {
            usd: changes.usd.unwrap_or(self.usd),
            tokens: changes.tokens.or(self.tokens),
            time_ms: changes.time_ms.unwrap_or(self.time_ms),
            attempts: changes.attempts.unwrap_or(self.attempts),
            stall_ms: self.stall_ms,
        }
    }
}

/// Why a run paused or failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    UsdCap,
    TokenCap,
    TimeCap,
    DailyCap,
    Stalled,
    HarnessLost,
    AgentKilled,
    ProviderFailed,
    NeedsKey,
    DiskFull,
    /// Passing: the run goes straight back to its agent.
    Steered,
    ReviewMissing,
    Tampering,
    AttemptsExhausted,
    ChecksUnrunnable,
    MergeConflict,
    AwaitingShip,
    /// A stepped run is between two stages.
    Step,
    /// No sound plan has come of the planner's tries.
    PlanBlocked,
    /// The plan that a person gave cannot be used.
    PlanRefused,
    ToolchainChanged,
    NotAccepted,
    /// Another candidate won the bake-off.
    Outrun,
    PublishFailed,
    Halted,
    Abandoned,
    Rejected,
    AgentFailed,
    HarnessFailed,
    ProtocolViolation,
    SystemError,
}

impl Reason {
    /// Whether the same run, or a new one like it, may well succeed with nothing changed but time or a cap.
    pub fn is_retryable(self) -> bool {
        use Reason::*;
        matches!(
            self,
            UsdCap
                | TokenCap
                | TimeCap
                | DailyCap
                | Stalled
                | HarnessLost
                | AgentKilled
                | ProviderFailed
                | NeedsKey
                | DiskFull
                | ReviewMissing
                | MergeConflict
                | PublishFailed
        )
    }

    /// Whether something went wrong, as opposed to a person's choice or a gate.
    pub fn is_failure(self) -> bool {
        !matches!(
            self,
            Self::Halted
                | Self::Abandoned
                | Self::Rejected
                | Self::AwaitingShip
                | Self::Steered
                | Self::Step
                | Self::Outrun
        )
    }
}

/// What is fixed when a run is created.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub id: String,
    pub created_at: Millis,
    /// The first line of the task.
    pub title: String,
    /// The repository's git directory, which its worktrees share.
    pub repo: String,
    pub base_branch: String,
    pub base: String,
    /// Where the agent starts: `base`, or a commit on it with the user's uncommitted changes.
    pub start: String,
    pub agent: String,
    pub tier: Tier,
    pub quick: bool,
    pub review_rounds: u32,
    pub land: bool,
    pub sandboxed: bool,
    /// An issue, or the first run of the proposal. With none, it is this run.
    pub intent: Option<String>,
    /// Set where work was sent back.
    pub follows: Option<Follows>,
    /// The person whose change it is, where no agent made it.
    pub proposed_by: Option<String>,
    /// The agent that asked for it, where no person did.
    pub started_by: Option<String>,
    /// The run that it undoes.
    pub reverts: Option<String>,
    pub group: Option<Membership>,
    pub hosted: Option<PullPlace>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Follows {
    /// The proposal's earlier runs, oldest first.
    pub runs: Vec<String>,
    /// The work that was handed on.
    pub head: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    pub head: String,
    /// A commit on top of `head` that holds uncommitted files. It never joins the branch.
    pub draft: Option<String>,
    /// The stashes, side branches and unfinished merge of an agent that was interrupted: names, and their commits.
    pub aside: Vec<(String, String)>,
}

/// The tests that the spec stage wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Oracle {
    pub commit: String,
    pub files: Vec<String>,
    pub summary: String,
    pub approved_by_person: bool,
    /// What this run had spent, and how long it had taken, when they were written.
    pub effort: (Spend, Millis),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attempt {
    /// The next build starts a new attempt.
    Due,
    /// Counted, and not finished. Resuming continues it.
    Open,
    /// Finished, and not yet found wanting.
    Built,
}

/// Why a change did not land.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Unmet {
    pub requirement: String,
    pub problem: String,
    pub remedy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Landing {
    NotAsked,
    Pending,
    Refused(Vec<Unmet>),
    Landed(String),
    /// The branch is being wound back from this commit.
    Unwinding(String),
    RolledBack,
}

/// A question that waits for a person.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    /// Whether to start although the base's checks could not.
    Start,
    Tests,
    Plan,
    Exception,
    Ship,
    /// Whether a swarm starts the lanes that an agent wrote.
    Lanes,
    /// Which candidate wins a bake-off.
    Pick,
}

/// A wait that ends by itself. It uses up neither time nor an attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Waiting {
    pub cause: WaitCause,
    pub detail: String,
    pub until: Option<Millis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WaitCause {
    Concurrency,
    DailyBudget,
    RateLimited,
    LoginInUse,
    Question,
    Worker,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub order: Order,
    /// How many times it has been stored, so that no writer stores over what it has not seen.
    pub revision: u64,
    pub caps: Caps,
    pub phase: Phase,
    pub reason: Option<Reason>,
    pub detail: Option<String>,
    /// Of the program whose failure `detail` describes.
    pub exit_status: Option<i32>,
    pub waiting: Option<Waiting>,
    /// The ids of the latest commands, so that one that is sent again does nothing.
    pub(crate) obeyed: Vec<String>,
    /// A request has passed the gateway, so what a harness claims to have spent is not needed.
    pub(crate) metered: bool,
    /// A person chose to start although the base's checks could not.
    pub starts_regardless: bool,
    pub attempts: u32,
    pub attempt: Attempt,
    pub spend: Spend,
    /// Part of `spend` is a worst case, charged because the real figure never arrived.
    pub estimated: bool,
    /// The worst case of the model requests in flight.
    pub reserved: Spend,
    pub elapsed_ms: Millis,
    pub work: Save,
    pub oracle: Option<Oracle>,
    pub oracle_frozen: bool,
    pub corrections: Vec<String>,
    /// What a person has said since the task.
    pub steering: Vec<String>,
    /// How many of those messages an author has been given.
    pub steering_delivered: usize,
    /// The agent whose unfinished work the present one took over.
    pub taken_over_from: Option<String>,
    /// Some spend was read from the agent's transcript, after the fact, so the caps are soft.
    pub soft_caps: bool,
    pub verdict: Option<Verdict>,
    pub exception: Option<Exception>,
    pub review: Vec<ReviewFinding>,
    /// The commit that last passed review.
    pub reviewed: Option<String>,
    pub notes: Vec<String>,
    pub published: bool,
    pub landing: Landing,
    /// Written before the branch moves, so that a landing is recognised after a crash.
    pub placed: Option<Placed>,
    pub approvals: Vec<Approval>,
    /// Set once a pull request is wanted.
    pub pull: Option<Pull>,
    pub heard: Heard,
    pub governance: Option<Box<Governance>>,
    pub marks: Vec<SignedMark>,
    pub(crate) link: Link,
}

impl Run {
    pub fn new(order: Order, caps: Caps) -> Self {
        Self {
            work: Save { head: order.start.clone(), ..Save::default() },
            order,
            revision: 0,
            caps,
            phase: Phase::Queued,
            reason: None,
            detail: None,
            exit_status: None,
            waiting: None,
            obeyed: Vec::new(),
            metered: false,
            starts_regardless: false,
            attempts: 0,
            attempt: Attempt::Due,
            spend: Spend::default(),
            estimated: false,
            reserved: Spend::default(),
            elapsed_ms: 0,
            oracle: None,
            oracle_frozen: false,
            corrections: Vec::new(),
            steering: Vec::new(),
            steering_delivered: 0,
            taken_over_from: None,
            soft_caps: false,
            verdict: None,
            exception: None,
            review: Vec::new(),
            reviewed: None,
            notes: Vec::new(),
            published: false,
            landing: Landing::NotAsked,
            placed: None,
            approvals: Vec::new(),
            pull: None,
            heard: Heard::default(),
            governance: None,
            marks: Vec::new(),
            link: Link::Idle,
        }
    }

    /// A person's change, which needs only to be verified.
    pub fn proposed(order: Order, caps: Caps, head: String) -> Self {
        let run = Self::new(Order { quick: true, ..order }, Caps { attempts: 0, ..caps });
        Self {
            phase: Phase::MergeCheck,
            attempt: Attempt::Built,
            oracle_frozen: true,
            work: Save { head, ..Save::default() },
            ..run
        }
    }

    /// The run that takes this one's work back to the agent. `last` is the proposal's latest run.
    pub fn sent_back(&self, last: &Self, created_at: Millis, corrections: Vec<String>) -> Self {
        let earlier = last.order.follows.iter().flat_map(|follows| follows.runs.clone());
        let follows = Follows { runs: earlier.chain([last.order.id.clone()]).collect(), head: self.work.head.clone() };
        let land = self.order.land || self.landing != Landing::NotAsked;
        let order = Order {
            created_at,
            land,
            intent: Some(self.intent().into()),
            follows: Some(follows),
            ..self.order.clone()
        };
        Self {
            work: Save { head: self.work.head.clone(), ..Save::default() },
            oracle: self.oracle.clone().map(|oracle| Oracle { effort: Default::default(), ..oracle }),
            governance: last.governance.as_ref().map(|governance| governance.handed_on(last.attempts).into()),
            oracle_frozen: true,
            starts_regardless: self.starts_regardless,
            steering: self.steering.clone(),
            exception: self.exception.clone(),
            approvals: self.approvals.clone(),
            pull: self.pull.clone(),
            corrections,
            ..Self::new(order, last.caps_left())
        }
    }

    pub fn caps_left(&self) -> Caps {
        Caps {
            usd: self.caps.usd.minus(self.spend.cost),
            tokens: self.caps.tokens.map(|cap| cap.saturating_sub(self.spend.tokens())),
            time_ms: self.caps.time_ms.saturating_sub(self.elapsed_ms),
            attempts: self.caps.attempts.saturating_sub(self.attempts),
            ..self.caps
        }
    }

    /// The id of its proposal, which is that of the first run.
    pub fn proposal(&self) -> &str {
        self.order.follows.iter().flat_map(|follows| &follows.runs).next().unwrap_or(&self.order.id)
    }

    pub fn branch(&self) -> String {
        format!("ostler/{}", self.order.id)
    }

    /// The id of what was asked for.
    pub fn intent(&self) -> &str {
        self.order.intent.as_ref().unwrap_or(&self.order.id)
    }

    /// Whether it is a swarm's lane, which lands on the swarm's own branch.
    pub fn is_lane(&self) -> bool {
        self.order
            .group
            .as_ref()
            .is_some_and(|place| self.order.base_branch == crate::group::Swarm::branch(&place.group))
    }

    pub fn is_member(&self, name: &str) -> bool {
        self.order.group.as_ref().is_some_and(|place| place.member == name)
    }

    /// Whether its agent gave a verified change. `None` while that is open, or where it was stopped unjudged.
    pub fn has_delivered(&self) -> Option<bool> {
        let is_own_task = self.order.follows.is_none()
            && self.order.proposed_by.is_none()
            && !self.is_member(crate::group::SPLITTING);
        let is_faulted = self
            .verdict
            .as_ref()
            .is_some_and(|verdict| matches!(verdict.outcome, Outcome::Rejected | Outcome::Tampered));
        match (self.phase, self.reason) {
            _ if !is_own_task || !self.has_stopped() && self.phase != Phase::Done => None,
            (Phase::Done, _) => Some(true),
            (Phase::NoChange, _) | (_, Some(Reason::AgentFailed | Reason::AttemptsExhausted | Reason::Rejected)) => {
                Some(false)
            }
            (_, Some(Reason::UsdCap | Reason::TokenCap | Reason::TimeCap | Reason::Stalled)) => Some(false),
            _ => is_faulted.then_some(false),
        }
    }

    pub fn merge_message(&self) -> String {
        let what =
            self.order.hosted.as_ref().map_or_else(|| self.branch(), |place| format!("pull request #{}", place.number));
        self.stamp(&crate::text::subject(&format!("Merge {what}: {}", self.order.title)).unwrap_or_default())
    }

    /// A commit message with this run's trailers.
    pub fn stamp(&self, message: &str) -> String {
        crate::trailers::stamp(message, self.intent(), &self.order.id)
    }

    pub fn landed(&self) -> Option<&str> {
        if let Landing::Landed(commit) = &self.landing { Some(commit) } else { None }
    }

    /// `passed`, `skipped` or `not_passed`.
    pub fn review_status(&self) -> &'static str {
        match () {
            () if self.order.quick => "skipped",
            () if self.reviewed.as_ref() == Some(&self.work.head) => "passed",
            () => "not_passed",
        }
    }

    /// What a harness is told. `url` is the repository as the harness sees it.
    pub fn work_order(&self, task: String, url: String, test_cmd: String) -> WorkOrder {
        let (order, caps) = (&self.order, self.caps);
        let slug = order.repo.trim_end_matches("/.git").rsplit('/').next().unwrap_or_default().into();
        WorkOrder {
            unit_id: order.id.clone(),
            work_item: WorkItem {
                kind: WorkItemKind::RoadmapItem,
                reference: format!("ostler:{}", order.id),
                fingerprint: None,
            },
            // A quick run's tests need no approval.
            tier: if order.quick { WireTier::T1 } else { order.tier.on_the_wire() },
            task,
            repo: Repo { url, slug, base_branch: order.base_branch.clone() },
            branch: self.branch(),
            test_cmd,
            caps: WireCaps {
                usd: caps.usd.minus(self.spend.cost).usd(),
                wall_clock_secs: caps.time_ms.saturating_sub(self.elapsed_ms).div_ceil(1000),
                min_review_rounds: if order.quick { 1 } else { order.review_rounds },
            },
            resume: (self.elapsed_ms > 0 || self.oracle_frozen).then_some(Resume { oracle_frozen: self.oracle_frozen }),
            corrections: [&self.corrections[..], &self.steering].concat(),
        }
    }

    pub fn decision(&self) -> Option<Decision> {
        match (self.phase, self.reason) {
            _ if self.is_stopping() => None,
            (Phase::AwaitingOracleApproval, _) if self.governance.is_some() => Some(Decision::Plan),
            (Phase::AwaitingOracleApproval, _) => Some(Decision::Tests),
            (Phase::NeedsHuman, Some(Reason::AwaitingShip | Reason::PublishFailed)) => Some(Decision::Ship),
            (Phase::NeedsHuman, Some(Reason::ChecksUnrunnable)) => {
                let verdict = self.verdict.as_ref().filter(|verdict| verdict.head == verdict.base)?;
                verdict.findings.iter().all(|finding| finding.subject != "setup").then_some(Decision::Start)
            }
            (Phase::NeedsHuman, Some(Reason::Tampering | Reason::AttemptsExhausted)) if self.governance.is_none() => {
                let verdict = self.verdict.as_ref().filter(|verdict| verdict.head == self.work.head)?;
                verdict.exception().map(|_| Decision::Exception)
            }
            _ => None,
        }
    }

    /// Nothing more happens until a person acts.
    pub fn is_settled(&self) -> bool {
        self.has_stopped() || self.decision().is_some()
    }

    /// No harness, effect or model request is in flight, so the run needs no driver.
    pub fn is_at_rest(&self) -> bool {
        self.has_stopped() && self.reserved == Spend::default()
    }

    fn has_stopped(&self) -> bool {
        (self.phase.is_terminal() || self.phase.is_paused())
            && !matches!(self.landing, Landing::Pending | Landing::Unwinding(_))
    }

    pub fn has_obeyed(&self, command_id: &str) -> bool {
        self.obeyed.iter().any(|id| id == command_id)
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.link, Link::Stopping { .. })
    }

    pub fn out_of_attempts(&self) -> bool {
        self.attempt == Attempt::Due && self.attempts >= self.caps.attempts
    }
}
