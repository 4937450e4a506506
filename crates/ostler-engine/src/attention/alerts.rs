//! Tells people, once for each thing that needs one: on the desktop, and through webhooks.
//!
//! The operation log is the outbox. Each receiver has a cursor in it, so a restart neither loses nor repeats an alert.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use ostler_core::supervisor::Event;
use ostler_core::{name_of, text};
use ostler_store::Operation;
use serde::Deserialize;

use crate::config::Config;
use crate::webhook::{self, SEND_TIME_MAX};
use crate::{Engine, Result, now};

/// A receiver that is new gets no older alerts.
const NEWS_MS: u64 = 60_000;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Webhook {
    url: String,
    secret: String,
}

impl Engine {
    /// Runs for as long as the daemon does.
    pub(crate) async fn send_alerts(self: Arc<Self>) {
        let (mut changes, mut senders, mut seen) =
            (self.changes(), HashMap::<String, tokio::task::JoinHandle<()>>::new(), None);
        loop {
            let filter = ostler_store::Filter { verb: Some("alert".into()), limit: 1, ..Default::default() };
            let latest = self.store.find_operations(&filter).unwrap_or_default().pop().map(|alert| alert.seq);
            if std::mem::replace(&mut seen, latest) != latest {
                let settings = Config::load(&self.config_file).unwrap_or_default().attention;
                let desktop = (settings.desktop != Some(false)).then_some(None);
                for receiver in desktop.into_iter().chain(settings.webhooks.into_iter().map(Some)) {
                    let name = receiver.as_ref().map_or("desktop".into(), |webhook| ostler_git::digest(&webhook.url));
                    let (engine, earlier, cursor) = (self.clone(), senders.remove(&name), name.clone());
                    let sender = async move {
                        futures_util::future::OptionFuture::from(earlier).await;
                        engine
                            .catch_up(&cursor, receiver)
                            .await
                            .unwrap_or_else(|problem| eprintln!("alerts failed: {problem}"));
                    };
                    senders.insert(name, tokio::spawn(sender));
                }
            }
            let _ = changes.changed().await;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn catch_up(&self, name: &str, webhook: Option<Webhook>) -> Result<()> {
        let known = self.store.cursor(name)?;
        let mut cursor = known.unwrap_or(0);
        while let alerts @ [_, ..] = &self.store.operations_after(cursor, Some("alert"))?[..] {
            for alert in alerts {
                match &webhook {
                    _ if known.is_none() && alert.at + NEWS_MS < now() => {}
                    Some(webhook) => webhook.send(alert).await,
                    None => notify(alert).await,
                }
                cursor = alert.seq;
                self.store.set_cursor(name, cursor)?;
            }
        }
        Ok(())
    }
}

impl Webhook {
    async fn send(&self, alert: &Operation) {
        let body = serde_json::json!(alert).to_string();
        let headers = [
            ("x-ostler-signature", webhook::signature(&self.secret, body.as_bytes())),
            ("x-ostler-delivery", alert.seq.to_string()),
        ];
        if let Err(problem) =
            webhook::with_retries(|| webhook::post(Default::default(), &self.url, &headers, &body)).await
        {
            eprintln!("alert {} could not be delivered to a webhook: {problem}", alert.seq);
        }
    }
}

/// A machine with no desktop has no such program, and that is no fault.
async fn notify(alert: &Operation) {
    let Event::Alert { agent, title, level, reason, .. } = &alert.event else { return };
    let summary = text::first_line(&format!("{agent} ({}): {title}", name_of(level)), 100).unwrap_or_default();
    // The body is read as markup, and for escapes.
    let body = text::first_line(reason, 300)
        .unwrap_or_default()
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('\\', "&#92;");
    let mut command = tokio::process::Command::new("notify-send");
    command
        .args(["--app-name=Ostler", "--", &summary, &body])
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true);
    let _ = tokio::time::timeout(SEND_TIME_MAX, command.status()).await;
}
