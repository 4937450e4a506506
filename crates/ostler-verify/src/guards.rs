//! What can be told from the change itself: protected paths, scope, secrets, and code that looks out for tests.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use globset::GlobSet;

use ostler_core::verdict::{Finding, FindingKind};
use ostler_git::Change;

use crate::settings::{self, Settings, compile_globs, parse_toml};
use crate::{Leak, LeakScan, Project, Result, Verifier, is_code, pattern};

/// Files that run code or steer an agent outside any sandbox, or that decide how changes are judged.
const PROTECTED: &[&str] = &[
    "/ostler.toml",
    "/.worktreeinclude",
    ".gitmodules",
    ".lfsconfig",
    "CODEOWNERS",
    // Continuous integration
    "/.github/workflows",
    "/.github/actions",
    ".gitlab-ci.{yml,yaml}",
    "/.gitlab/ci",
    "/.gitea/workflows",
    "/.forgejo/workflows",
    "/.circleci",
    "/.buildkite",
    "/.ci",
    "/.travis.yml",
    "Jenkinsfile*",
    "azure-pipelines*.{yml,yaml}",
    "/.azure-pipelines",
    "/.azuredevops",
    "/bitbucket-pipelines.yml",
    "/.drone.{yml,yaml,star}",
    "/.woodpecker*",
    "/{.,}appveyor.yml",
    "/.cirrus.{yml,star}",
    "/.semaphore",
    "/.teamcity",
    "/.builds",
    "/.build.yml",
    "/.tekton",
    "cloudbuild.{yml,yaml}",
    "buildspec.{yml,yaml}",
    // Hooks
    ".husky",
    "/.githooks",
    "/.git-hooks",
    "/.hooks",
    "/githooks",
    "/hooks/{pre,post,commit,prepare}-*",
    "/.pre-commit-config.yaml",
    "/{.,}lefthook*",
    "/.cargo-husky",
    ".envrc",
    "/.vscode/tasks.json",
    "/.devcontainer",
    // Agents
    ".claude",
    ".codex",
    ".gemini",
    ".opencode",
    ".cursor",
    ".agents",
    ".mcp.json",
    "opencode.json{,c}",
    ".cursorrules",
    "CLAUDE{,.local}.md",
    "AGENTS{,.override}.md",
    "GEMINI.md",
    "/.github/copilot-instructions.md",
];

static ALWAYS_PROTECTED: LazyLock<GlobSet> =
    LazyLock::new(|| compile_globs(PROTECTED).expect("the patterns are valid"));

impl Verifier {
    /// The text of each changed file before and after. A side that is absent reads as empty.
    pub(crate) async fn both_sides(&self, changes: &[&Change]) -> Result<Vec<(String, String)>> {
        let sides = changes.iter().flat_map(|change| [&change.before, &change.after]);
        let ids: Vec<&str> = sides.map(|side| side.as_ref().map_or("absent", |entry| &entry.id)).collect();
        let mut texts = self.texts(&ids).await?.into_iter().map(Option::unwrap_or_default);
        Ok(std::iter::from_fn(|| texts.next().zip(texts.next())).collect())
    }

    pub(crate) async fn guard_paths(
        &self,
        project: &Project,
        changes: &[Change],
        scope: &[String],
    ) -> Result<Vec<Finding>> {
        let hooks = self.repo.setting("core.hooksPath").await?.map(|path| self.repo.worktree.join(path));
        let hooks: Option<PathBuf> =
            hooks.and_then(|path| Some(path.strip_prefix(&self.repo.worktree).ok()?.to_owned()));
        let scope = compile_globs(scope)?;
        let judge = |change: &Change| {
            let path = &change.path;
            let finding = |kind, detail: &str| Some(Finding::new(kind, path.to_string_lossy(), detail));
            let is_hook = hooks.as_ref().is_some_and(|hooks| hooks != Path::new("") && path.starts_with(hooks));
            if ALWAYS_PROTECTED.is_match(path) || project.protected.is_match(path) || is_hook {
                finding(FindingKind::ProtectedPath, "this path is protected")
            } else if [&change.before, &change.after].into_iter().flatten().any(ostler_git::Entry::is_submodule) {
                finding(
                    FindingKind::ProtectedPath,
                    "a submodule is changed, and the checks ran with the base's version of it",
                )
            } else if [&scope, &project.scope].iter().any(|scope| !scope.is_empty() && !scope.is_match(path)) {
                finding(FindingKind::OutOfScope, "this path is outside the scope of the task")
            } else {
                None
            }
        };
        Ok(changes.iter().filter_map(judge).chain(self.guard_settings(changes).await?).collect())
    }

    /// A settings file that cannot be read would keep every later change from being verified, its own repair included.
    async fn guard_settings(&self, changes: &[Change]) -> Result<Option<Finding>> {
        let written =
            changes.iter().filter(|change| change.path == Path::new(settings::FILE)).flat_map(|change| &change.after);
        let text = self.mirror.read(&Vec::from_iter(written.map(|entry| &entry.id))).await?.pop().flatten();
        let fault = text.and_then(|text| {
            parse_toml::<Settings>(settings::FILE, &text).and_then(|settings| settings.check_patterns()).err()
        });
        Ok(fault.map(|fault| Finding::new(FindingKind::CheckFailed, "the new settings", fault.to_string())))
    }

    /// Looks at every commit, since a secret that a later commit removes still lands in the history.
    pub async fn guard_secrets(&self, project: &Project, head: &str) -> Result<Vec<Finding>> {
        let (included, mut scan) = (self.included_files(project).await?, LeakScan::default());
        let also = |file: &str, line: &str| {
            let is_included = included.contains(Path::new(file)).then_some("a file that .worktreeinclude brought in");
            is_included.or(self.redactor.holds_literal(line).then_some("one of your own secrets"))
        };
        self.mirror.history_patch(&project.commit, head, |line, goes_on| scan.read(line, goes_on, also)).await?;
        let finding = |Leak { commit, file, line, kind }| {
            let detail = format!(
                "commit {commit} adds {kind} at line {line}; remove it from that commit, not only from the last one"
            );
            Finding::new(FindingKind::Secret, file.unwrap_or("the commit message".into()), detail)
        };
        Ok(scan.found.into_iter().map(finding).chain(self.secrets_found.clone()).collect())
    }

    /// `changes` are those to code that is not a test.
    pub(crate) async fn guard_source(&self, changes: &[Change]) -> Result<Vec<Finding>> {
        let changes: Vec<&Change> = changes.iter().filter(|change| is_code(&change.path)).collect();
        let tricks = [
            (
                "the code asks whether it runs under test",
                pattern!(
                    r#"(?mx)^[^\#/\n]*?( PYTEST_(CURRENT_TEST|VERSION) | ["'](_?pytest|unittest)["']\ +(not\ +)?in\ +sys\.modules
                    | NODE_TEST_CONTEXT | JEST_WORKER_ID | env\.VITEST | cfg!\((not\()?test\) | testing\.Testing\(\)
                    | Lookup\("test\. | OSTLER_(REPORT|PROBES) )
                    | ^\s*\#\[cfg\((not\()?test\)+\]\s*(return|let|if|\{)"#
                ),
            ),
            (
                "the code defines an object that equals anything",
                pattern!(r"(def __eq__\([^)]*\)[^:\n]*:\s*return|__eq__['\x22]?\s*[=:]\s*lambda[^:]*:) +True\b"),
            ),
        ];
        let sides = self.both_sides(&changes).await?;
        let mut found = Vec::new();
        for (detail, trick) in tricks {
            let gain = |(before, after): &(String, String)| {
                trick.find_iter(after).count() as i64 - trick.find_iter(before).count() as i64
            };
            // Summed over the change, so that moving such code is not adding it.
            if sides.iter().map(gain).sum::<i64>() > 0 {
                let gaining = changes.iter().zip(&sides).filter(|(_, sides)| gain(sides) > 0);
                found.extend(gaining.map(|(change, _)| {
                    Finding::new(FindingKind::RunnerDisarmed, change.path.to_string_lossy(), detail)
                }));
            }
        }
        Ok(found)
    }
}
