//! Signing a webhook, and sending it.

use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use ostler_forge::Route;

use crate::{Problem, Result};

pub(crate) const SEND_TIME_MAX: Duration = Duration::from_secs(10);
/// The wait doubles from a second, so the last try comes after about half an hour.
const TRIES_MAX: u32 = 12;

fn mac(secret: &str, body: &[u8]) -> Hmac<sha2::Sha256> {
    Hmac::new_from_slice(secret.as_bytes())
        .map(|mac: Hmac<_>| mac.chain_update(body))
        .expect("any length of key will do")
}

pub(crate) fn signature(secret: &str, body: &[u8]) -> String {
    format!("sha256={}", hex::encode(mac(secret, body).finalize().into_bytes()))
}

pub(crate) fn is_signed(secret: &str, body: &[u8], signature: &str) -> bool {
    hex::decode(signature.trim_start_matches("sha256=")).is_ok_and(|tag| mac(secret, body).verify_slice(&tag).is_ok())
}

pub(crate) async fn post(route: Route, url: &str, headers: &[(&str, String)], body: &str) -> Result<()> {
    // The address may hold a secret.
    let failed = |error: reqwest::Error| Problem::refused(error.without_url());
    let client = route
        .client()
        .and_then(|client| client.redirect(reqwest::redirect::Policy::none()).timeout(SEND_TIME_MAX).build());
    let request = client.map_err(failed)?.post(url).header("content-type", "application/json").body(body.to_owned());
    let status = headers
        .iter()
        .fold(request, |request, (name, value)| request.header(*name, value))
        .send()
        .await
        .map_err(failed)?
        .status();
    status.is_success().then_some(()).ok_or_else(|| Problem::refused(format!("it answered {status}")))
}

pub(crate) async fn with_retries<F: Future<Output = Result<()>>>(send: impl Fn() -> F) -> Result<()> {
    for tried in 0..TRIES_MAX - 1 {
        if send().await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1 << tried)).await;
    }
    send().await
}
