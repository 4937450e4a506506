//! A repository's webhooks. Each has its own place in the log, so a restart loses no event.

use std::sync::Arc;

use ostler_core::hosting::Hook;
use ostler_store::Select;
use serde_json::json;

use super::{Grant, within};
use crate::{Engine, Problem, Result, webhook};

/// As on GitHub.
const HOOKS_MAX: u64 = 20;
const EVENTS: [&str; 7] = ["*", "push", "issues", "issue_comment", "pull_request", "pull_request_review", "status"];

impl Engine {
    pub fn all_hooks(self: &Arc<Self>) -> Result<Vec<(Grant, Hook)>> {
        self.store
            .records::<Hook>(&Select::default())?
            .into_iter()
            .map(|hook| Ok((self.own_grant(&hook.repo)?, hook)))
            .collect()
    }
}

impl Grant {
    pub fn hooks(&self) -> Result<Vec<Hook>> {
        Ok(self.engine.store.records(&Select::under(&self.repo.id))?)
    }

    pub async fn add_hook(&self, url: &str, secret: String, events: Vec<String>) -> Result<Hook> {
        within("the secret", &secret, 1000)?;
        if !(1..=EVENTS.len()).contains(&events.len()) || events.iter().any(|event| !EVENTS.contains(&&**event)) {
            return Err(Problem::usage(format!("the events are {}", EVENTS.join(", "))));
        }
        let (url, told) = (self.engine.route_to(url).await?.0, self.engine.store.last_operation()?);
        let hook = Hook {
            repo: self.repo.id.clone(),
            id: fastrand::u64(1..1 << 48),
            url: url.to_string(),
            secret,
            events,
            told,
            trouble: None,
        };
        self.write(0, |db| {
            if db.count::<Hook>(&Select::under(&self.repo.id))? >= HOOKS_MAX {
                return Err(Problem::refused(format!("a repository can have {HOOKS_MAX} webhooks")));
            }
            db.put(&hook)?;
            self.log(db, "hook.created", json!({"id": hook.id, "host": url.host_str(), "events": hook.events}))
        })?;
        Ok(hook)
    }

    pub fn remove_hook(&self, id: u64) -> Result<()> {
        self.amend(|db| {
            db.remove(
                &db.get::<Hook>(&self.repo.id, &id.to_string())?.ok_or_else(|| Problem::not_found("that webhook"))?,
            )?;
            self.log(db, "hook.removed", json!({"id": id}))
        })
    }

    /// Sends operation `seq`, until it is taken or given up. Gives false once the hook has been removed.
    pub async fn deliver(&self, hook: &Hook, seq: u64, event: &str, body: &str) -> Result<bool> {
        let mut headers = vec![
            ("x-github-event", event.into()),
            ("x-github-delivery", format!("{}-{seq}", hook.id)),
            ("x-github-hook-id", hook.id.to_string()),
        ];
        headers.extend(
            (!hook.secret.is_empty())
                .then(|| ("x-hub-signature-256", webhook::signature(&hook.secret, body.as_bytes()))),
        );
        let send = async || {
            if self.engine.store.record::<Hook>(&hook.repo, &hook.id.to_string())?.is_none() {
                return Ok(());
            }
            let sent =
                async { webhook::post(self.engine.route_to(&hook.url).await?.1, &hook.url, &headers, body).await }
                    .await;
            self.update_hook(hook, |hook| hook.trouble = sent.as_ref().err().map(|problem| problem.message.clone()))
                .and(sent)
        };
        // A failure is on the hook's record.
        let _ = webhook::with_retries(send).await;
        self.pass(hook, seq)
    }

    /// Notes that it needs no telling of anything up to `seq`.
    pub fn pass(&self, hook: &Hook, seq: u64) -> Result<bool> {
        self.update_hook(hook, |hook| hook.told = seq)
    }

    fn update_hook(&self, hook: &Hook, change: impl FnOnce(&mut Hook)) -> Result<bool> {
        self.engine.store.amend(|db| {
            let Some(mut hook) = db.get(&hook.repo, &hook.id.to_string())? else { return Ok(false) };
            change(&mut hook);
            Ok(db.put(&hook).map(|()| true)?)
        })
    }
}
