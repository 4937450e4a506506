//! Files that their path alone shows to be tests, or to decide how tests run.

use std::path::Path;

use crate::{extension, file_name, pattern};

pub(crate) fn is_test_path(path: &Path) -> bool {
    let folder = pattern!(
        r"(?x)(^|/)(tests?|__tests__|__mocks__|__snapshots__|__fixtures__|test[-_]?(data|utils?|helpers?|support|suite)|(unit|integration)[-_]tests?
        |fixtures|goldens?|e2e)/ | ^(spec|testing|t)/"
    );
    let data_folder = pattern!(r"(^|/)(snapshots?|expected|baselines?|specs?)/");
    let name = pattern!(
        r"(?x)^(tests?[-_.].* | .*[-_.](tests?|spec)\.[a-z]+ | .*\.test-d\.ts | .*Tests?\.(java|kt|cs|php) | test(util|helper)s?\..* | .*\.bats
        | .*\.(snap|golden|approved|expected)(\..*)? )$"
    );
    let data_name = pattern!(r"(^|[-_.])(expected|golden)[-_.]");
    let text = path.to_string_lossy();
    match extension(path) {
        // Whether a module is a test is for its parent's `cfg(test)` to say.
        "rs" => pattern!(r"(^|/)tests/").is_match(text.split("src/").next().unwrap_or_default()),
        "go" => text.ends_with("_test.go") || folder.is_match(&text),
        "py" | "js" | "ts" | "jsx" | "tsx" | "mjs" | "cjs" | "c" | "h" | "cc" | "cpp" | "rb" | "java" => {
            folder.is_match(&text) || name.is_match(file_name(path))
        }
        _ => {
            [folder, data_folder].iter().any(|kind| kind.is_match(&text))
                || [name, data_name].iter().any(|kind| kind.is_match(file_name(path)))
        }
    }
}

pub(super) fn is_setting(path: &Path, uses_make: bool, has_lint: bool) -> bool {
    let runner = pattern!(
        r"(?x)(^|/)( conftest\.py | \.?pytest\.(ini|toml) | tox\.(ini|toml) | noxfile\.py | \.coveragerc | (site|user)customize\.py | [^/]*\.pth
        | [^/]*\.(dist|egg)-info/entry_points\.txt | \.python-version
        | \.npmrc | \.yarnrc(\.yml)? | \.pnpmfile\.cjs | \.nvmrc | node\.config\.json | node_modules/.*
        | (jest|vitest|vite|ava|karma|playwright|babel)[.-]([a-z0-9]+\.)*(config|conf|setup|workspace)(\.[a-z0-9]+)+ | setupTests\.[a-z]+
        | \.(mocharc|babelrc|taprc|c8rc|nycrc|swcrc)(\.[a-z]+)? | \.rspec | phpunit\.xml(\.dist)?
        | \.cargo/config(\.toml)? | \.config/nextest\.toml | rust-toolchain(\.toml)? | go\.work )$
        | ^(src/)?(_?pytest|pluggy|unittest|doctest)(\.pyc?$|/__(init|main)__\.py$)"
    );
    let make = pattern!(r"^(GNUmakefile|[Mm]akefile|.*\.mk|[Jj]ustfile|Taskfile\.ya?ml)$");
    let lint = pattern!(
        r"^(\.?eslint.*|\.prettier.*|biome\.jsonc?|\.?ruff\.toml|\.flake8|\.?mypy\.ini|\.?pylintrc|\.?clippy\.toml|\.golangci\..*)$"
    );
    runner.is_match(&path.to_string_lossy())
        || uses_make && make.is_match(file_name(path))
        || has_lint && lint.is_match(file_name(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_told_apart() {
        let tests = [
            "tests/a.py",
            "pkg/a_test.go",
            "src/a.spec.tsx",
            "a/testdata/x",
            "out.golden",
            "data/expected_sum.txt",
            "x/tests/it.rs",
            "test.js",
        ];
        let code = [
            "src/contest.py",
            "src/test_runner.rs",
            "src/tests/mod.rs",
            "lib/snapshots/store.js",
            "latest.txt",
            "src/expected.py",
        ];
        assert_eq!(tests.iter().find(|path| !is_test_path(Path::new(path))), None);
        assert_eq!(code.iter().find(|path| is_test_path(Path::new(path))), None);
        let settings = [
            "pytest.py",
            "a/conftest.py",
            "jest.unit.config.js",
            "vitest.config.mts",
            ".cargo/config.toml",
            "node_modules/.bin/node",
        ];
        assert_eq!(settings.iter().find(|path| !is_setting(Path::new(path), false, false)), None);
        assert!(is_setting(Path::new("Makefile"), true, false) && !is_setting(Path::new("Makefile"), false, false));
    }
}
