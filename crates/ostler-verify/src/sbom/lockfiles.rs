//! The packages that a lockfile pins.

use std::path::Path;

use serde_json::Value;

use crate::{file_name, pattern};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ecosystem {
    Cargo,
    Npm,
    Python,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Package {
    pub ecosystem: Ecosystem,
    pub name: String,
    pub version: String,
}

/// A package as one lockfile has it.
pub(crate) struct Locked {
    pub package: Package,
    pub licence: Option<String>,
    /// Where npm installs it, from the lockfile's folder.
    pub folder: Option<String>,
}

pub(crate) fn is_lockfile(path: &Path) -> bool {
    let names = pattern!(
        r"^(Cargo\.lock|package-lock\.json|npm-shrinkwrap\.json|(uv|poetry|pdm|Pipfile)\.lock|pylock.*\.toml|.*requirements.*\.txt)$"
    );
    names.is_match(file_name(path)) && !path.iter().any(|part| part == "node_modules")
}

/// PEP 503's form, in which `Foo_Bar` and `foo-bar` are one package. Cargo's names are alike in that.
pub(crate) fn normal_name(name: &str) -> String {
    pattern!(r"[-_.]+").replace_all(&name.to_lowercase(), "-").into()
}

/// `None` if it does not parse. The project's own packages are left out.
pub(crate) fn read(path: &Path, text: &str) -> Option<Vec<Locked>> {
    let (text, name) = (text.trim_start_matches('\u{feff}'), file_name(path));
    let locked = |ecosystem, name: &str, version: &str| {
        let name = if ecosystem == Ecosystem::Python { normal_name(name) } else { name.into() };
        Locked { package: Package { ecosystem, name, version: version.into() }, licence: None, folder: None }
    };
    if name.ends_with(".txt") {
        let pins =
            pattern!(r"(?m)^[ \t]*([A-Za-z0-9][\w.-]*)(?:\[[^\]]*\])?[ \t]*(?:===?[ \t]*([^\s;\\#,]+)|[<>~!;@#]|\r?$)")
                .captures_iter(text);
        return Some(
            pins.map(|pin| locked(Ecosystem::Python, &pin[1], pin.get(2).map_or("", |version| version.as_str())))
                .collect(),
        );
    }
    if name.ends_with(".json") {
        let mut found = Vec::new();
        read_npm(&serde_json::from_str(text).ok()?, "", &mut found);
        return Some(found);
    }
    if name == "Pipfile.lock" {
        let lock: Value = serde_json::from_str(text).ok()?;
        let entries = ["default", "develop"].into_iter().filter_map(|group| lock[group].as_object()).flatten();
        return Some(
            entries
                .map(|(name, entry)| locked(Ecosystem::Python, name, string(&entry["version"]).trim_start_matches('=')))
                .collect(),
        );
    }
    let lock = serde_json::to_value(text.parse::<toml::Table>().ok()?).ok()?;
    let ecosystem = if name == "Cargo.lock" { Ecosystem::Cargo } else { Ecosystem::Python };
    let is_own = |entry: &Value| match ecosystem {
        Ecosystem::Cargo => entry["source"].is_null(),
        _ => ["editable", "virtual", "directory"].iter().any(|key| !entry["source"][key].is_null()),
    };
    let entries = ["package", "packages"]
        .into_iter()
        .filter_map(|key| lock[key].as_array())
        .flatten()
        .filter(|entry| !is_own(entry));
    Some(entries.map(|entry| locked(ecosystem, string(&entry["name"]), string(&entry["version"]))).collect())
}

/// Version 1 nests its packages. Later ones list each by its folder.
fn read_npm(lock: &Value, above: &str, found: &mut Vec<Locked>) {
    let by_folder = lock["packages"].as_object();
    for (key, entry) in by_folder.or(lock["dependencies"].as_object()).into_iter().flatten() {
        let folder = if by_folder.is_some() { key.clone() } else { format!("{above}node_modules/{key}") };
        let Some((_, installed_as)) = folder.rsplit_once("node_modules/").filter(|_| entry["link"] != true) else {
            continue;
        };
        let (name, version) = (entry["name"].as_str().unwrap_or(installed_as).into(), string(&entry["version"]).into());
        let (package, licence) =
            (Package { ecosystem: Ecosystem::Npm, name, version }, entry["license"].as_str().map(Into::into));
        if by_folder.is_none() {
            read_npm(entry, &format!("{folder}/"), found);
        }
        found.push(Locked { package, licence, folder: Some(folder) });
    }
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_lockfile_gives_its_outside_packages() {
        let cases = [
            (
                "Cargo.lock",
                "[[package]]\nname='own'\nversion='1'\n[[package]]\nname='a-b'\nversion='2'\nsource='registry+x'",
            ),
            ("uv.lock", "[[package]]\nname='own'\nsource={editable='.'}\n[[package]]\nname='A_b'\nversion='2'"),
            ("Pipfile.lock", r#"{"default": {"a.b": {"version": "==2"}}}"#),
            (
                "requirements.txt",
                "\u{feff}# c==1\r\n-r more.txt\r\nA_B[x] == 2 ; python_version > '3' \\\r\n  --hash=sha256:0\r\n",
            ),
            (
                "package-lock.json",
                r#"{"packages": {"": {}, "node_modules/own": {"link": true}, "node_modules/alias": {"name": "a-b", "version": "2"}}}"#,
            ),
            ("package-lock.json", r#"{"dependencies": {"a-b": {"version": "2"}}}"#),
        ];
        for (name, text) in cases {
            let found: Vec<_> = read(Path::new(name), text)
                .unwrap()
                .into_iter()
                .map(|it| (it.package.name, it.package.version))
                .collect();
            assert_eq!(found, [("a-b".into(), "2".into())], "{name}");
        }
        assert!(read(Path::new("Cargo.lock"), "<<<<<<<").is_none());
    }
}
