//! The parts of manifests that decide how tests run.

use std::path::Path;

use serde_json::Value;

use crate::{Project, file_name};

type Parser = fn(&str) -> Option<Value>;

const PACKAGE_JSON: &[&str] =
    &["scripts", "jest", "mocha", "ava", "tap", "vitest", "babel", "c8", "nyc", "config", "packageManager"];
const PYPROJECT: &[&str] = &[
    "tool/pytest",
    "tool/coverage",
    "tool/tox",
    "project/entry-points/pytest11",
    "tool/poetry/plugins/pytest11",
    "tool/hatch/envs",
];
const CARGO: &[&str] = &[
    "test",
    "lib/test",
    "lib/doctest",
    "lib/harness",
    "package/autotests",
    "profile/test",
    "profile/dev/overflow-checks",
    "profile/dev/debug-assertions",
];
const LINT: &[&str] =
    &["eslintConfig", "prettier", "tool/ruff", "tool/mypy", "tool/pylint", "lints", "workspace/lints"];

pub(super) fn is_manifest(path: &Path) -> bool {
    matches!(file_name(path), "package.json" | "pyproject.toml" | "Cargo.toml" | "setup.cfg")
}

/// `code` with the test-related parts of `tests`, or `None` if they are the same already.
pub(super) fn compose(path: &Path, code: &[u8], tests: Option<&[u8]>, project: &Project) -> Option<Vec<u8>> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').to_owned();
    let name = file_name(path);
    // A new package has no frozen form. A new pyproject.toml or setup.cfg can reconfigure the old tests.
    let (code, tests) = (text(code), text(tests.or(matches!(name, "pyproject.toml" | "setup.cfg").then_some(b""))?));
    let from_toml = |text: &str| serde_json::to_value(text.parse::<toml::Table>().ok()?).ok();
    let (keys, parse): (_, Parser) = match name {
        "package.json" => (PACKAGE_JSON, |text| serde_json::from_str(text).ok()),
        "pyproject.toml" => (PYPROJECT, from_toml),
        "Cargo.toml" => (CARGO, from_toml),
        _ => return compose_ini(&code, &tests),
    };
    let (original, tests) = (parse(&code)?, parse(&tests)?);
    let lint = LINT.iter().filter(|_| project.checks.iter().any(|check| check.is_lint()));
    let mut composed = original.clone();
    for key in keys.iter().chain(lint) {
        transplant(&mut composed, Some(&tests), key);
    }
    match name {
        _ if composed == original => None,
        "package.json" => serde_json::to_vec_pretty(&composed).ok(),
        _ => toml::to_string(&composed).ok().map(String::into_bytes),
    }
}

/// Makes the value at the slash-separated `key` in `target` what it is in `source`.
fn transplant(target: &mut Value, source: Option<&Value>, key: &str) {
    let Some(fields) = target.as_object_mut() else { return };
    let (first, rest) = key.split_once('/').map_or((key, None), |(first, rest)| (first, Some(rest)));
    let source = source.and_then(|source| source.get(first));
    match (rest, source) {
        (None, Some(value)) => drop(fields.insert(first.into(), value.clone())),
        (None, None) => drop(fields.shift_remove(first)),
        (Some(rest), _)
            if fields.contains_key(first)
                || source.and_then(|source| source.pointer(&format!("/{rest}"))).is_some() =>
        {
            transplant(fields.entry(first).or_insert(serde_json::json!({})), source, rest);
        }
        (Some(_), _) => {}
    }
}

fn compose_ini(code: &str, tests: &str) -> Option<Vec<u8>> {
    let split = |text: &'_ str| -> (Vec<String>, Vec<String>) {
        let mut is_for_tests = false;
        text.lines().map(|line| format!("{line}\n")).partition(|line| {
            if line.starts_with('[') {
                is_for_tests =
                    ["[tool:pytest", "[coverage:", "[tox:", "[testenv"].iter().any(|section| line.starts_with(section));
            }
            is_for_tests
        })
    };
    let ((own, rest), (frozen, _)) = (split(code), split(tests));
    (own != frozen).then(|| [rest, frozen].concat().concat().into_bytes())
}
