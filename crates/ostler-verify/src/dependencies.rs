//! Which files state a project's dependencies, and what a change does to them.

use std::collections::BTreeSet;
use std::path::Path;

use ostler_core::text;
use ostler_git::Change;
use serde_json::Value;

use crate::{Result, Verifier, file_name, pattern};

pub(crate) fn is_dependency_file(path: &Path) -> bool {
    let names = pattern!(
        r"(?x)^(Cargo\.(toml|lock) | package(-lock)?\.json | npm-shrinkwrap\.json | pnpm-(lock|workspace)\.yaml | yarn\.lock
        | \.npmrc | \.yarnrc(\.yml)? | bun\.lockb? | go\.(mod|sum|work) | pyproject\.toml | setup\.(py|cfg) | (uv|poetry|pdm)\.lock
        | Pipfile(\.lock)? | .*requirements.*\.(txt|in) | constraints\.txt | Gemfile(\.lock)? | composer\.(json|lock) | pom\.xml
        | .*\.gradle(\.kts)? | .*\.lock)$"
    );
    names.is_match(file_name(path)) || path.parent().is_some_and(|folder| folder.ends_with("requirements"))
}

/// One line for each file whose dependencies change.
pub(crate) async fn describe(verifier: &Verifier, changes: &[Change]) -> Result<Vec<String>> {
    let changes: Vec<&Change> = changes.iter().filter(|change| is_dependency_file(&change.path)).collect();
    let sides = verifier.both_sides(&changes).await?;
    let describe = |(change, (before, after)): (&&Change, (String, String))| {
        let path = change.path.display();
        let Some((before, after)) = declared(&change.path, &before).zip(declared(&change.path, &after)) else {
            return Some(format!("The dependencies may change: {path} is edited."));
        };
        let listed = |verb: &str, names: Vec<&String>| {
            (!names.is_empty()).then(|| format!("{verb} {}", text::some_of(&names, 10)))
        };
        let parts =
            [listed("adds", after.difference(&before).collect()), listed("drops", before.difference(&after).collect())];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| format!("The dependencies change: {path} {}.", parts.join(", and ")))
    };
    Ok(changes.iter().zip(sides).filter_map(describe).collect())
}

/// The names that manifests gain, whether or not a lockfile has them.
pub(crate) async fn newly_declared(verifier: &Verifier, changes: &[Change]) -> Result<BTreeSet<String>> {
    let changes: Vec<&Change> = changes.iter().filter(|change| is_dependency_file(&change.path)).collect();
    let names = |path: &Path, text: &str| -> BTreeSet<String> {
        let entries = declared(path, text).unwrap_or_default();
        // An entry may give its package another name.
        let named =
            entries.iter().flat_map(|entry| pattern!(r#"(?:^| npm:|"package":")(@?[\w./-]+)"#).captures_iter(entry));
        named.map(|name| name[1].into()).collect()
    };
    let sides = verifier.both_sides(&changes).await?;
    Ok(changes
        .iter()
        .zip(sides)
        .flat_map(|(change, (before, after))| &names(&change.path, &after) - &names(&change.path, &before))
        .collect())
}

/// `None` for a file that is not read entry by entry, such as a lockfile.
fn declared(path: &Path, text: &str) -> Option<BTreeSet<String>> {
    let manifest: Value = match file_name(path) {
        "package.json" => serde_json::from_str(text).unwrap_or_default(),
        "Cargo.toml" | "pyproject.toml" => serde_json::to_value(text.parse::<toml::Table>().ok()?).ok()?,
        name if name == "go.mod" || name.ends_with(".txt") => {
            return Some(
                text.lines()
                    .map(str::trim)
                    .filter(|line| line.starts_with(|c: char| c.is_alphanumeric() || c == '-'))
                    .map(Into::into)
                    .collect(),
            );
        }
        _ => return None,
    };
    let mut found = BTreeSet::new();
    collect(&manifest, false, &mut found);
    Some(found)
}

fn collect(value: &Value, is_list: bool, found: &mut BTreeSet<String>) {
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    match value {
        Value::Array(requirements) if is_list => found.extend(requirements.iter().map(plain)),
        Value::Object(fields) => fields.iter().for_each(|(key, field)| match field {
            _ if is_list && !field.is_array() => drop(found.insert(format!("{key} {}", plain(field)))),
            _ => collect(
                field,
                is_list || pattern!(r"(?i)dependenc|^(overrides|resolutions|patch)$").is_match(key),
                found,
            ),
        }),
        _ => {}
    }
}
