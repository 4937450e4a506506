//! The environment variables that a sandbox may inherit.

use crate::Environment;

/// They locate toolchains or set the language. None holds a credential or points at writable state.
const ALLOWED: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_CTYPE",
    "LC_COLLATE",
    "LC_MESSAGES",
    "TZ",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "NVM_DIR",
    "VOLTA_HOME",
    "GOROOT",
    "JAVA_HOME",
    "DOTNET_ROOT",
    "RBENV_ROOT",
    "RBENV_VERSION",
    "ASDF_DIR",
    "ASDF_DATA_DIR",
];

/// They name files of trusted certificates, which are mounted too.
pub(crate) const CERTIFICATES: &[&str] = &[
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
];

/// They name a package mirror, and pass only without a credential in the address.
const MIRRORS: &[&str] =
    &["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "NPM_CONFIG_REGISTRY", "npm_config_registry", "GOPROXY"];

/// The part of `caller` that sandboxes inherit. `extra` names further variables that the user allows.
pub fn allowed_environment(caller: &Environment, extra: &[String]) -> Environment {
    let mut allowed = caller.clone();
    allowed.retain(|name, value| {
        let listed = |list: &[&str]| list.contains(&name.as_str());
        listed(ALLOWED) || listed(CERTIFICATES) || listed(MIRRORS) && !value.contains('@') || extra.contains(name)
    });
    // A relative entry would let a checkout supply its own `git` or `pytest`.
    let path = caller.get("PATH").map_or("/usr/local/bin:/usr/bin:/bin", String::as_str);
    allowed.insert("PATH".into(), path.split(':').filter(|entry| entry.starts_with('/')).collect::<Vec<_>>().join(":"));
    allowed
}
