//! An agent's own reports of what it used, turned into model calls whose sum is its total.

use std::collections::VecDeque;
use std::sync::Arc;

use ostler_gateway::{Prices, Usage};
use ostler_record::{Event, Header, Kind, REMAINDER};
use serde::{Deserialize, Serialize};

/// More replies than any agent, with its subagents, has under way at once.
const REPLIES_REMEMBERED: usize = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    input: u64,
    output: u64,
    micro_usd: u64,
}

impl Amount {
    fn of(usage: Usage, micro_usd: u64) -> Self {
        Self { input: usage.input(), output: usage.output, micro_usd }
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            input: operation(self.input, other.input),
            output: operation(self.output, other.output),
            micro_usd: operation(self.micro_usd, other.micro_usd),
        }
    }
}

/// What a stated total covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Turn,
    /// Every turn, those before a resume included.
    Conversation,
}

/// One model's part of a total.
pub(crate) struct Share<'a> {
    pub model: Option<&'a String>,
    pub usage: Usage,
    pub usd: Option<f64>,
}

#[derive(Debug, Default)]
pub struct Meter {
    prices: Arc<Prices>,
    model: Option<String>,
    replies: VecDeque<(String, Amount)>,
    in_turn: Amount,
    in_session: Amount,
    has_unpriced_calls: bool,
    /// What the conversation had used before this session resumed it.
    pub earlier: Amount,
}

fn micro(usd: f64) -> u64 {
    (usd * 1e6).round() as u64
}

impl Meter {
    /// `model` stands until the agent names one.
    pub fn new(prices: Arc<Prices>, model: Option<String>) -> Self {
        Self { prices, model, ..Self::default() }
    }

    pub fn in_conversation(&self) -> Amount {
        self.earlier.combine(self.in_session, u64::saturating_add)
    }

    pub(crate) fn use_model(&mut self, model: &str) {
        if self.model.as_deref() != Some(model) {
            self.model = Some(model.into());
        }
    }

    /// A call for whatever the reply has used since it was last reported.
    pub(crate) fn reply(&mut self, id: &str, usage: Usage, usd: Option<f64>) -> Option<Event> {
        let known = self.replies.iter().rposition(|(known, _)| known == id && !id.is_empty());
        let before = known.and_then(|at| self.replies.remove(at)).map(|(_, amount)| amount).unwrap_or_default();
        let cost = usd.map(micro).or_else(|| Some(self.prices.spend(self.model.as_ref()?, &usage).known_cost()?.0));
        let whole = Amount::of(usage, cost.unwrap_or(0)).combine(before, u64::max);
        self.replies.drain(..self.replies.len().saturating_sub(REPLIES_REMEMBERED));
        self.replies.push_back((id.into(), whole));
        self.call(
            self.model.clone().unwrap_or_else(|| "model".into()),
            whole.combine(before, u64::saturating_sub),
            cost.is_some(),
        )
    }

    /// A call for whatever the total holds beyond the calls so far.
    pub(crate) fn total(&mut self, scope: Scope, shares: &[Share<'_>]) -> Option<Event> {
        let by_table = |share: &Share<'_>| {
            let cost = self.prices.cost_of_total(share.model.or(self.model.as_ref())?, &share.usage);
            cost.filter(|_| !self.has_unpriced_calls).map(|cost| cost.0)
        };
        let (mut total, mut is_priced) = (Amount::default(), true);
        for share in shares {
            let cost = share.usd.map(micro).or_else(|| by_table(share));
            total = total.combine(Amount::of(share.usage, cost.unwrap_or(0)), u64::saturating_add);
            is_priced &= cost.is_some();
        }
        // A total that is no higher than the earlier one cannot include it.
        if scope == Scope::Conversation && (1..=self.earlier.input).contains(&total.input) {
            self.earlier = Amount::default();
        }
        let counted = if scope == Scope::Turn { self.in_turn } else { self.in_conversation() };
        let call = self.call(REMAINDER.into(), total.combine(counted, u64::saturating_sub), is_priced);
        self.in_turn = Amount::default();
        call
    }

    fn call(&mut self, name: String, amount: Amount, is_priced: bool) -> Option<Event> {
        if amount == Amount::default() {
            return None;
        }
        self.has_unpriced_calls = !is_priced || self.has_unpriced_calls && name != REMAINDER;
        self.in_turn = self.in_turn.combine(amount, u64::saturating_add);
        self.in_session = self.in_session.combine(amount, u64::saturating_add);
        let header = Header {
            kind: Kind::ModelCall,
            name,
            model: self.model.clone(),
            tokens_in: Some(amount.input),
            tokens_out: Some(amount.output),
            cost_micro_usd: is_priced.then_some(amount.micro_usd),
            ..Header::default()
        };
        Some(Event { header, payload: String::new() })
    }
}
