//! The phases of a run, and the table of moves between them.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Queued,
    Provisioning,
    Spec,
    AwaitingOracleApproval,
    Building,
    Checking,
    Reviewing,
    MergeCheck,
    PrOpen,
    NeedsHuman,
    Halted,
    Done,
    NoChange,
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Fatal,
    Halt,
    /// A cap was reached, the run stalled, or its harness was lost.
    Interrupted,
    /// Tampering, no attempts left, or checks that cannot run.
    Stuck,
    Start,
    Provisioned,
    OracleFrozen {
        gated: bool,
    },
    OracleApproved,
    OracleRejected,
    BuildFinished,
    ChecksPassed,
    ChecksFailed,
    EmptyDiff,
    ReviewFinished {
        gate_met: bool,
    },
    Verified {
        awaits_ship: bool,
    },
    Rejected,
    Conflict,
    Mergeable,
    Dirty,
    Resume,
    Ship,
    ExceptionApproved,
}

impl Phase {
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Done | Self::NoChange | Self::Failed)
    }

    pub fn is_paused(self) -> bool {
        matches!(self, Self::NeedsHuman | Self::Halted)
    }

    pub fn is_agent_active(self) -> bool {
        matches!(self, Self::Spec | Self::Building | Self::Checking | Self::Reviewing)
    }

    /// The phase that `trigger` leads to, or `None` where the pair is invalid.
    pub fn after(self, trigger: Trigger) -> Option<Self> {
        use {Phase as P, Trigger as T};
        Some(match (self, trigger) {
            _ if self.is_terminal() => return None,
            (_, T::Fatal) => P::Failed,
            (_, T::Halt) => P::Halted,
            (_, T::Interrupted | T::Stuck) if self.is_agent_active() => P::NeedsHuman,
            (P::Provisioning | P::AwaitingOracleApproval | P::MergeCheck, T::Interrupted) => P::NeedsHuman,
            (P::Provisioning, T::Stuck) => P::NeedsHuman,
            (P::MergeCheck, T::Stuck | T::Conflict | T::Verified { awaits_ship: true }) => P::NeedsHuman,
            (P::Queued, T::Start) => P::Provisioning,
            (P::Provisioning, T::Provisioned) => P::Spec,
            (P::Spec, T::OracleFrozen { gated: true }) => P::AwaitingOracleApproval,
            (P::Spec, T::OracleFrozen { gated: false }) => P::Building,
            (P::AwaitingOracleApproval, T::OracleApproved) => P::Building,
            (P::AwaitingOracleApproval, T::OracleRejected) => P::Spec,
            (P::Building, T::BuildFinished) => P::Checking,
            (P::Checking, T::ChecksPassed) => P::Reviewing,
            (P::Checking, T::ChecksFailed) => P::Building,
            (P::Checking, T::EmptyDiff) => P::NoChange,
            (P::Reviewing, T::ReviewFinished { gate_met: true }) => P::MergeCheck,
            (P::Reviewing, T::ReviewFinished { gate_met: false }) => P::Building,
            (P::MergeCheck, T::Verified { awaits_ship: false }) => P::PrOpen,
            (P::MergeCheck, T::Rejected) => P::Provisioning,
            (P::PrOpen, T::Mergeable) => P::Done,
            (P::PrOpen, T::Dirty) => P::NeedsHuman,
            (P::NeedsHuman | P::Halted, T::Resume) => P::Provisioning,
            (P::NeedsHuman, T::Ship) => P::PrOpen,
            (P::NeedsHuman, T::ExceptionApproved) => P::MergeCheck,
            _ => return None,
        })
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&crate::name_of(self))
    }
}
