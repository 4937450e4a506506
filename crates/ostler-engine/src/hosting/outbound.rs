//! Where a user may have the server call.

use ostler_core::hosting::is_public;
use ostler_forge::Route;
use reqwest::Url;

use crate::config::Config;
use crate::{Engine, Problem, Result};

impl Engine {
    /// The route is pinned to the addresses that were checked, so that the name cannot lead elsewhere a moment later.
    pub(super) async fn route_to(&self, url: &str) -> Result<(Url, Route)> {
        super::within("the address", url, 2000)?;
        let url = Url::parse(url).ok().filter(|url| {
            ["https", "http"].contains(&url.scheme()) && url.username().is_empty() && url.password().is_none()
        });
        let url = url.ok_or_else(|| {
            Problem::usage("the address must start with https:// or http://, and hold no user or password")
        })?;
        let (host, port) = (url.host_str().unwrap_or_default().to_owned(), url.port_or_known_default().unwrap_or(443));
        let allowed = Config::load(&self.config_file)?.server.private_hosts;
        let is_allowed = [host.clone(), format!("{host}:{port}")]
            .iter()
            .any(|name| allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(name)));
        let addresses = Vec::from_iter(tokio::net::lookup_host(format!("{host}:{port}")).await.into_iter().flatten());
        // One answer for both, so that it tells nothing of the names on the server's network.
        if addresses.is_empty() || !is_allowed && !addresses.iter().all(|address| is_public(address.ip())) {
            let hint = "The operator can allow a private host with `private_hosts`, under [server] in config.toml.";
            return Err(Problem::usage(format!("{host} does not lead to a public address")).hint(hint));
        }
        Ok((url, Route { certificates: None, pinned: Some((host, addresses)) }))
    }
}
