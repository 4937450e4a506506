//! The ledger: one row for each model request that cost anything.

use ostler_core::Millis;
use ostler_core::money::{MicroUsd, Spend};
use ostler_core::supervisor::Charge;
use rusqlite::{Connection, params};

use crate::{Result, Store};

/// The charges of one quarter of an hour, which is fine enough to tell the days of any time zone apart.
pub struct CostRow {
    pub at: Millis,
    pub repo: String,
    pub charge: Charge,
    pub requests: u64,
}

pub(crate) fn append(db: &Connection, run: &str, at: Millis, charge: &Charge) -> Result<()> {
    let Spend { cost, tokens_in, tokens_out, unpriced_tokens } = charge.spend;
    // A provider's figure can be anything, and sums must not overflow.
    let [cost, tokens_in, tokens_out, unpriced] =
        [cost.0, tokens_in, tokens_out, unpriced_tokens].map(|count| count.min(1 << 48) as i64);
    let values =
        params![at as i64, run, charge.agent, charge.model, cost, tokens_in, tokens_out, unpriced, charge.estimated];
    db.prepare_cached("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(values)?;
    Ok(())
}

impl Store {
    pub fn spent_since(&self, since: Millis) -> Result<MicroUsd> {
        let query = "SELECT coalesce(sum(cost), 0) FROM charges WHERE at >= ?";
        Ok(MicroUsd(self.connection().query_row(query, [since as i64], |row| row.get::<_, i64>(0))? as u64))
    }

    pub fn costs_since(&self, since: Millis) -> Result<Vec<CostRow>> {
        let db = self.connection();
        let mut query = db.prepare_cached(
            "SELECT at / 900000 * 900000, repo, charges.agent, model, max(estimated), count(*),
                    sum(cost), sum(tokens_in), sum(tokens_out), sum(unpriced_tokens)
             FROM charges JOIN runs ON runs.id = charges.run WHERE at >= ? GROUP BY 1, 2, 3, 4",
        )?;
        let rows = query.query_and_then([since as i64], |row| {
            let number = |column: usize| row.get::<_, i64>(column).map(|number| number as u64);
            let spend = Spend {
                cost: MicroUsd(number(6)?),
                tokens_in: number(7)?,
                tokens_out: number(8)?,
                unpriced_tokens: number(9)?,
            };
            let charge = Charge { agent: row.get(2)?, model: row.get(3)?, spend, estimated: row.get(4)? };
            Ok(CostRow { at: number(0)?, repo: row.get(1)?, charge, requests: number(5)? })
        });
        rows?.collect()
    }
}
