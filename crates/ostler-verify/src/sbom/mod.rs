//! What a tree depends on: as a CycloneDX bill of materials, and against a policy.

mod licences;
mod lockfiles;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use ostler_core::policy::Policy;
use serde_json::json;

use self::licences::Shelves;
use self::lockfiles::{Ecosystem, Package, is_lockfile, normal_name};
use crate::setup::Installed;
use crate::{Error, Project, Result, Verifier, dependencies};

#[derive(Default)]
struct Bill {
    licences: BTreeMap<Package, Option<String>>,
    lockfiles: Vec<PathBuf>,
    unreadable: Vec<PathBuf>,
}

impl Verifier {
    async fn bill(&self, project: &Project, commit: &str, with_licences: bool) -> Result<Bill> {
        let (files, mut bill) = (self.files(commit).await?, Bill::default());
        let (paths, ids): (Vec<_>, Vec<_>) = files
            .iter()
            .filter(|(path, entry)| entry.is_file() && is_lockfile(path))
            .map(|(path, entry)| (path, &entry.id))
            .unzip();
        let installed =
            if with_licences && !paths.is_empty() { self.install_for(project, commit).await.ok() } else { None };
        for (path, text) in paths.into_iter().zip(self.texts(&ids).await?) {
            let Some(locked) = lockfiles::read(path, &text.unwrap_or_default()) else {
                bill.unreadable.push(path.clone());
                continue;
            };
            let shelves = with_licences.then(|| self.shelves(installed.as_ref(), path.parent().unwrap_or(path)));
            for locked in locked {
                let licence = shelves.as_ref().and_then(|shelves| shelves.licence_of(&locked));
                let known = bill.licences.entry(locked.package).or_default();
                *known = known.take().or(licence);
            }
            bill.lockfiles.push(path.clone());
        }
        Ok(bill)
    }

    /// What the setup step installed, and then the user's own packages.
    fn shelves(&self, installed: Option<&Installed>, folder: &Path) -> Shelves {
        let layers = if let Some(Installed::Layers(layers)) = installed { Some(&layers.root) } else { None };
        let variable = |name: &str| self.sandbox.environment().get(name).map(PathBuf::from);
        let tops: Vec<PathBuf> =
            layers.map(|root| root.join("tree")).into_iter().chain([self.repo.worktree.clone()]).collect();
        let homes =
            layers.map(|root| root.join("home")).into_iter().chain(variable("HOME")).chain(std::env::home_dir());
        let cargo_homes: Vec<_> = homes.map(|home| home.join(".cargo")).chain(variable("CARGO_HOME")).collect();
        let environments = tops.iter().rev().flat_map(|top| [top.join(".venv"), top.join(folder).join(".venv")]);
        Shelves::new(
            tops.iter().map(|top| top.join(folder)).collect(),
            &cargo_homes,
            variable("VIRTUAL_ENV").into_iter().chain(environments).collect(),
        )
    }

    /// CycloneDX 1.6, as JSON. It has no date, so that the same dependencies give the same bytes. `None` with no lockfile.
    pub async fn sbom(&self, project: &Project, commit: &str) -> Result<Option<String>> {
        let bill = self.bill(project, commit, true).await?;
        let component = |(package, licence): (&Package, &Option<String>)| {
            let kind = match package.ecosystem {
                Ecosystem::Cargo => "cargo",
                Ecosystem::Npm => "npm",
                Ecosystem::Python => "pypi",
            };
            let version = Some(&package.version).filter(|version| !version.is_empty());
            let at = version.map(|version| format!("@{}", in_url(version, false))).unwrap_or_default();
            let purl = format!("pkg:{kind}/{}{at}", in_url(&package.name, true));
            let mut component = json!({"type": "library", "bom-ref": purl, "name": package.name, "purl": purl});
            version.into_iter().for_each(|version| component["version"] = json!(version));
            if let Some(licence) = licence {
                let is_spdx = spdx::Expression::parse(licence).is_ok();
                component["licenses"] =
                    if is_spdx { json!([{"expression": licence}]) } else { json!([{"license": {"name": licence}}]) };
            }
            component
        };
        let sources = [("ostler:lockfile", &bill.lockfiles), ("ostler:unreadable", &bill.unreadable)];
        let properties: Vec<_> = sources
            .iter()
            .flat_map(|(name, paths)| {
                paths.iter().map(move |path| json!({"name": name, "value": path.to_string_lossy()}))
            })
            .collect();
        let components: Vec<_> = bill.licences.iter().map(component).collect();
        let document = json!({"bomFormat": "CycloneDX", "specVersion": "1.6", "version": 1, "metadata": {"properties": properties}, "components": components});
        Ok((!properties.is_empty()).then(|| document.to_string()))
    }

    /// The dependencies that `commit` adds to `onto` and that the policy denies, each with the reason.
    pub async fn denied_dependencies(
        &self,
        project: &Project,
        policy: &Policy,
        (onto, commit): (&str, &str),
    ) -> Result<Vec<String>> {
        if policy.deny_packages.is_empty() && policy.deny_licenses.is_empty() {
            return Ok(Vec::new());
        }
        let (names, licences) =
            (patterns(&policy.deny_packages, normal_name)?, patterns(&policy.deny_licenses, str::to_owned)?);
        let (before, after, changes) =
            tokio::try_join!(self.bill(project, onto, true), self.bill(project, commit, true), async {
                Ok(self.mirror.changes(onto, commit).await?)
            })?;
        let known: BTreeSet<String> = before.licences.keys().map(|package| normal_name(&package.name)).collect();
        let mut added = dependencies::newly_declared(self, &changes).await?;
        added.extend(after.licences.keys().map(|package| package.name.clone()));
        added.retain(|name| !known.contains(&normal_name(name)) && names.is_match(normal_name(name)));
        let mut denied: Vec<String> = added.into_iter().map(|name| format!("{name}: its name is denied")).collect();
        let unreadable = after.unreadable.iter().filter(|path| changes.iter().any(|change| change.path == **path));
        denied.extend(
            unreadable.map(|path| format!("{}: it does not parse, so what it adds is unknown", path.display())),
        );
        for (package, licence) in
            after.licences.iter().filter(|(package, _)| !licences.is_empty() && !before.licences.contains_key(package))
        {
            // A new version under the licence that the old one had is no new dependency.
            let is_upgrade = before.licences.iter().any(|(old, its)| old.name == package.name && its == licence);
            let why = match licence {
                None => "its licence is unknown".into(),
                Some(licence) if licences::is_denied(licence, &licences) => format!("its licence is {licence}"),
                Some(_) => continue,
            };
            denied.extend((!is_upgrade).then(|| format!("{} {}: {why}", package.name, package.version)));
        }
        Ok(denied)
    }
}

fn patterns(written: &[String], normal: fn(&str) -> String) -> Result<GlobSet> {
    let (mut set, invalid) = (GlobSetBuilder::new(), |error: globset::Error| Error::Settings(error.to_string()));
    for pattern in written {
        set.add(GlobBuilder::new(&normal(pattern)).case_insensitive(true).build().map_err(invalid)?);
    }
    set.build().map_err(invalid)
}

fn in_url(text: &str, keeps_slashes: bool) -> String {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');
    let encoded = percent_encoding::utf8_percent_encode(text, RESERVED).to_string();
    if keeps_slashes { encoded.replace("%2F", "/") } else { encoded }
}
