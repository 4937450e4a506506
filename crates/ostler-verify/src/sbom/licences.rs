//! A package's licence, from the copy of it that is installed; and whether a policy allows one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use globset::GlobSet;
use ostler_sandbox::read_untrusted;

use super::lockfiles::{Ecosystem, Locked, normal_name};
use crate::pattern;

const MANIFEST_BYTES_MAX: u64 = 1 << 20;

/// Where packages are installed for one lockfile.
pub(super) struct Shelves {
    projects: Vec<PathBuf>,
    crate_folders: Vec<PathBuf>,
    /// By a normal name and a version.
    python_metadata: BTreeMap<(String, String), PathBuf>,
}

fn children(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Shelves {
    pub fn new(projects: Vec<PathBuf>, cargo_homes: &[PathBuf], environments: Vec<PathBuf>) -> Self {
        let libraries = environments.into_iter().flat_map(|environment| children(environment.join("lib")));
        let metadata = |folder: PathBuf| {
            let (name, version) = crate::file_name(&folder).strip_suffix(".dist-info")?.rsplit_once('-')?;
            Some(((normal_name(name), version.into()), folder.join("METADATA")))
        };
        let python_metadata =
            libraries.flat_map(|library| children(library.join("site-packages"))).filter_map(metadata).collect();
        Self {
            projects,
            crate_folders: cargo_homes.iter().flat_map(|home| children(home.join("registry/src"))).collect(),
            python_metadata,
        }
    }

    /// What the package says of itself comes before what the lockfile says, which an agent can edit.
    pub fn licence_of(&self, Locked { package, licence, folder }: &Locked) -> Option<String> {
        let read = |file: PathBuf| read_untrusted(&file, MANIFEST_BYTES_MAX).ok();
        let is_inside =
            |path: &&String| Path::new(path).components().all(|part| matches!(part, std::path::Component::Normal(_)));
        let stated = match package.ecosystem {
            Ecosystem::Cargo => Some(format!("{}-{}/Cargo.toml", package.name, package.version))
                .iter()
                .filter(is_inside)
                .find_map(|file| {
                    let manifest = self.crate_folders.iter().find_map(|folder| read(folder.join(file)))?;
                    Some(pattern!(r#"(?m)^license *= *"([^"]+)""#).captures(&manifest)?[1].replace('/', " OR "))
                }),
            Ecosystem::Npm => self.projects.iter().find_map(|project| {
                let manifest: serde_json::Value =
                    serde_json::from_str(&read(project.join(folder.as_ref().filter(is_inside)?).join("package.json"))?)
                        .ok()?;
                let stated = manifest["license"].as_str().or(manifest["license"]["type"].as_str());
                stated.filter(|_| manifest["version"] == *package.version).map(Into::into)
            }),
            Ecosystem::Python => {
                let mut installed = self.python_metadata.range((package.name.clone(), package.version.clone())..);
                let found = installed.next().filter(|((name, version), _)| {
                    *name == package.name && [version, &String::new()].contains(&&package.version)
                });
                found.and_then(|(_, file)| of_python(&read(file.clone())?))
            }
        };
        stated.or(licence.clone()).map(|text| text.chars().take(200).collect())
    }
}

fn of_python(metadata: &str) -> Option<String> {
    let headers = metadata.split("\n\n").next().unwrap_or_default();
    let field = |name: &str| {
        headers
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.trim()))
            .filter(|text| !["", "UNKNOWN"].contains(text))
    };
    let classifier = headers
        .lines()
        .filter(|line| line.starts_with("Classifier: License"))
        .filter_map(|line| line.rsplit(":: ").next())
        .next_back();
    let plain = field("License:");
    field("License-Expression:").or(plain.filter(|text| parse(text).is_some())).or(classifier).or(plain).map(Into::into)
}

pub(super) fn parse(text: &str) -> Option<spdx::Expression> {
    spdx::Expression::parse_mode(text, spdx::ParseMode::LAX).ok()
}

/// A choice of licences is allowed if one of them is. Free text is denied if a pattern matches it or any word of it.
pub(super) fn is_denied(licence: &str, denied: &GlobSet) -> bool {
    let matches = |name: &str| {
        denied.is_match(name)
            || ["-only", "-or-later"].iter().any(|end| name.strip_suffix(end).is_some_and(|stem| denied.is_match(stem)))
    };
    match parse(licence) {
        Some(expression) => !expression.evaluate(|wanted| !matches(wanted.license.to_string().trim_end_matches('+'))),
        None => {
            // Python's classifiers write GPL-3.0 as GPLv3.
            let spelt = pattern!(r"GPL ?v(\d)").replace_all(licence, "GPL-$1.0");
            matches(licence) || spelt.split([' ', '(', ')', ',', '+']).any(matches)
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_choice_is_allowed_where_one_way_is() {
        let denied = super::super::patterns(&["GPL-3.0".into(), "agpl*".into()], |text| text.into()).unwrap();
        let is_denied = |licence: &str| super::is_denied(licence, &denied);
        assert!(
            ["GPL-3.0-or-later", "GPL-3.0+", "MIT AND AGPL-3.0-only", "GNU General Public License v3 (GPLv3)"]
                .into_iter()
                .all(is_denied)
        );
        assert!(!["MIT OR GPL-3.0-only", "LGPL-3.0-only", "GPL-2.0-only", "BSD License"].into_iter().any(is_denied));
    }
}
