//! How a server is reached: whose certificate to trust, and at which addresses.

use std::collections::BTreeMap;
use std::net::SocketAddr;

#[derive(Debug, Clone, Default)]
pub struct Route {
    /// A file with the only certificates to trust.
    pub certificates: Option<String>,
    /// A host, and the only addresses that it may lead to. No redirect or proxy is then followed.
    pub pinned: Option<(String, Vec<SocketAddr>)>,
}

/// A team server that the user has logged in to.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Login {
    pub url: String,
    pub token: String,
    pub certificates: Option<String>,
}

impl Login {
    const VARIABLES: [&str; 3] = ["OSTLER_URL", "OSTLER_TOKEN", "OSTLER_CA"];

    pub fn of(environment: &BTreeMap<String, String>) -> Option<Self> {
        let [url, token, certificates] = Self::VARIABLES
            .map(|name| environment.get(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()));
        Some(Self {
            url: url.filter(|url| url.starts_with("https://"))?.trim_end_matches('/').into(),
            token: token?,
            certificates,
        })
    }

    /// Fills in what `environment` leaves out, unless that names another server.
    pub fn add_to(self, environment: &mut BTreeMap<String, String>) {
        if environment.get(Self::VARIABLES[0]).is_none_or(|url| url.trim_end_matches('/') == self.url) {
            for (name, value) in Self::VARIABLES.into_iter().zip([Some(self.url), Some(self.token), self.certificates])
            {
                if let Some(value) = value {
                    environment.entry(name.into()).or_insert(value);
                }
            }
        }
    }

    pub fn route(&self) -> Route {
        Route { certificates: self.certificates.clone(), pinned: None }
    }
}

impl Route {
    pub fn client(&self) -> reqwest::Result<reqwest::ClientBuilder> {
        let mut client = reqwest::Client::builder().user_agent(concat!("ostler/", env!("CARGO_PKG_VERSION")));
        if let Some(file) = &self.certificates {
            // A file that cannot be read leaves nothing to trust.
            client =
                client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&std::fs::read(file).unwrap_or_default())?);
        }
        Ok(match &self.pinned {
            Some((host, addresses)) => {
                client.resolve_to_addrs(host, addresses).no_proxy().redirect(reqwest::redirect::Policy::none())
            }
            None => client,
        })
    }

    pub fn git_settings(&self) -> Vec<String> {
        let mut settings = Vec::from_iter(self.certificates.iter().map(|file| format!("http.sslCAInfo={file}")));
        if let Some((host, addresses @ [first, ..])) =
            self.pinned.as_ref().map(|(host, addresses)| (host, &addresses[..]))
        {
            let listed = Vec::from_iter(
                addresses.iter().filter_map(|address| Some(address.to_string().rsplit_once(':')?.0.to_owned())),
            );
            settings.push(format!("http.curloptResolve={host}:{}:{}", first.port(), listed.join(",")));
            settings.extend(["http.followRedirects=false".into(), "http.proxy=".into()]);
        }
        settings
    }
}

/// An HTTP client's own words only say that a request failed.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
