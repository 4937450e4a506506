//! The parts of the operating system that a sandbox can read.

/// Mounted whole, or repeated as links where they are links.
pub(crate) const FOLDERS: [&str; 9] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store"];

/// `/etc` holds credentials that root can read, so only these entries of it are mounted. It has no `profile`, which
/// would make a login shell drop the user's PATH.
const ETC: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "fonts",
    "group",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "os-release",
    "passwd",
    "perl",
    "pki/ca-trust",
    "pki/tls/certs",
    "protocols",
    "R",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "maven/m2.conf",
    "maven/logging",
    "php",
    "chromium.d",
];

const ETC_PREFIXES: [&str; 2] = ["java-", "python3"];

pub(crate) const HOSTS: &str = "127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost\n";

/// Package managers' credential files, relative to an installation's top folder.
pub(crate) const CREDENTIAL_FILES: &[&str] = &[
    "credentials",
    "credentials.toml",
    "credentials.json",
    "auth.json",
    "auth.toml",
    ".npmrc",
    "npmrc",
    "etc/npmrc",
    "lib/node_modules/npm/npmrc",
    ".yarnrc",
    ".yarnrc.yml",
    "pip.conf",
    "etc/pip.conf",
    ".pypirc",
    ".condarc",
    "condarc",
    "uv.toml",
    ".netrc",
    ".git-credentials",
    ".env",
    "conf/settings.xml",
    "etc/gitconfig",
    "etc/gemrc",
];

/// Installations inside [`FOLDERS`] that may hold [`CREDENTIAL_FILES`].
pub(crate) const PREFIXES: [&str; 3] = ["/usr", "/usr/local", "/usr/local/cargo"];

pub(crate) fn etc_entries() -> Vec<std::path::PathBuf> {
    let etc = std::path::Path::new("/etc");
    let versioned = std::fs::read_dir(etc).into_iter().flatten().flatten();
    let versioned =
        versioned.filter(|entry| ETC_PREFIXES.iter().any(|name| entry.file_name().to_string_lossy().starts_with(name)));
    ETC.iter()
        .map(|name| etc.join(name))
        .chain(versioned.map(|entry| entry.path()))
        .filter(|path| path.exists())
        .collect()
}
