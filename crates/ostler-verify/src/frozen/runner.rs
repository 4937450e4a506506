//! The installed packages that make up the test runner. A change to the dependencies cannot replace them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::layers::{Layers, is_real_folder};
use crate::{file_name, pattern};

/// Their folders, relative to the top of the checkout. `commands` is the text of the checks and of what they call.
pub(crate) fn runner_packages(base: &Layers, commands: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let is_runner =
        pattern!(r"^(\.bin|@?(jest|vitest)|jest-.*|expect|mocha|chai|ava|tap|tape|uvu|jasmine.*|_?pytest|pluggy)$");
    let tree = base.root.join("tree");
    let inside = |folder: &Path| -> Vec<PathBuf> {
        fs::read_dir(tree.join(folder))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| folder.join(entry.file_name()))
            .collect()
    };
    let mut found = Vec::new();
    for layer in &base.in_tree {
        let site_packages = inside(&layer.join("lib")).into_iter().map(|python| python.join("site-packages"));
        let folders: Vec<PathBuf> =
            if file_name(layer) == "node_modules" { vec![layer.clone()] } else { site_packages.collect() };
        found.extend(
            folders.iter().flat_map(|folder| inside(folder)).filter(|package| is_runner.is_match(file_name(package))),
        );
        let is_called = |program: &PathBuf| {
            commands.split(|c: char| c.is_whitespace() || c == '/').any(|word| word == file_name(program))
        };
        for program in inside(&layer.join(".bin")).iter().filter(|program| is_called(program)) {
            let target = fs::read_link(tree.join(program)).unwrap_or_default();
            let parts = target.strip_prefix("..").unwrap_or(&target);
            let depth = if parts.to_string_lossy().starts_with('@') { 2 } else { 1 };
            found.extend(
                (!parts.starts_with("..") && parts.is_relative())
                    .then(|| layer.join(PathBuf::from_iter(parts.iter().take(depth)))),
            );
        }
    }
    found.sort();
    found.dedup();
    found.into_iter().filter(move |package| is_real_folder(&tree, package) && file_name(package) != "node_modules")
}
