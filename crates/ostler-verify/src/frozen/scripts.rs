//! Finds the scripts that the checks call.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::project::Files;
use crate::{Project, Result, Verifier, file_name, pattern};

/// The files that `script` runs for their own sake. A program whose output is piped or captured is the one under test.
pub(crate) fn programs_run_by(script: &str, files: &Files) -> BTreeSet<PathBuf> {
    let script = pattern!(r#""?\$\(dirname [^)]*\)"?/|\$\(CURDIR\)/"#).replace_all(script, "");
    let script = pattern!(r"\$\([^)]*\s[^)]*\)|`[^`]*`").replace_all(&script, "captured");
    let is_launcher = pattern!(
        r"^(.*/)?((ba|da|z)?sh|python[0-9.]*|node|tsx|ts-node|ruby|perl|php|bats|env|exec|time|timeout|source|uv|poetry|run|npx|if|then|do|\.|-.*|\w+=.*|\d+[sm]?|\$.*)$"
    );
    let (mut folder, mut found) = (PathBuf::new(), BTreeSet::new());
    for command in pattern!(r"&&|\|\||[;\n]").split(&script) {
        let is_logged = |rest: &str| pattern!(r"^\s*(tee|tail|tap)").is_match(rest);
        let stage = command
            .split_once('|')
            .map_or(command, |(first, rest)| if is_logged(first) || is_logged(rest) { first } else { rest });
        let words = shell_words::split(stage.trim().trim_matches(['(', ')', '@'])).unwrap_or_default();
        if let [first, target] = &words[..]
            && first == "cd"
        {
            folder = target.into();
        }
        let is_compared = words.iter().any(|word| word.starts_with('>') && !word.contains('&'))
            && pattern!(r"\b(diff|cmp|grep)\b").is_match(&script);
        let Some(program) = words.iter().find(|word| !is_launcher.is_match(word)).filter(|_| !is_compared) else {
            continue;
        };
        let as_module = words.iter().any(|word| word == "-m").then(|| format!("{}.py", program.replace('.', "/")));
        let candidates = as_module.iter().chain([program]).flat_map(|name| [folder.join(name), name.into()]);
        let normal =
            |path: PathBuf| path.components().filter(|part| *part != std::path::Component::CurDir).collect::<PathBuf>();
        found.extend(candidates.map(normal).find(|path| files.contains_key(path)));
    }
    found
}

/// Those scripts, and the text of every command that is reached.
///
/// A script that the check itself names always counts. One that is called further down could be the code under test,
/// so it counts only if its name or its text shows it to be part of the harness.
pub(super) async fn called_by_checks(verifier: &Verifier, project: &Project) -> Result<(BTreeSet<PathBuf>, String)> {
    let harness_name =
        pattern!(r"(^|[/_.-])(tests?|checks?|ci|verify|lint|assert|harness|runner|suite|runtests?)([/_.-]|$)");
    let harness_text = pattern!(r"\b(pytest|unittest|cargo test|go test|jest|vitest|node --test|node:test|npm test)\b");
    // A file that is sourced is a library, and may well be the one under test.
    let sourcing = pattern!(r"((?:^|[;&|]|\bdo|\bthen)\s*)(?:\.|source) ");
    let mut pending: Vec<String> = project.checks.iter().map(|check| check.run.clone()).collect();
    let direct: BTreeSet<PathBuf> =
        pending.iter().flat_map(|run| programs_run_by(&sourcing.replace_all(run, "${1}: "), &project.files)).collect();
    let (mut scripts, mut seen, mut commands) = (BTreeSet::new(), BTreeSet::new(), String::new());
    while let Some(text) = pending.pop() {
        let mut next = programs_run_by(&text, &project.files);
        let calls_make = calls_make(&text);
        let calls_npm = pattern!(r"\b(npm|yarn|pnpm)\b").is_match(&text);
        commands += &format!("{text}\n");
        let lists_commands =
            |path: &Path| calls_make && file_name(path) == "Makefile" || calls_npm && file_name(path) == "package.json";
        next.extend(project.files.keys().filter(|path| (calls_make || calls_npm) && lists_commands(path)).cloned());
        next.retain(|path| seen.insert(path.clone()));
        let ids: Vec<&String> = next.iter().map(|path| &project.files[path].id).collect();
        for (path, text) in next.iter().zip(verifier.texts(&ids).await?) {
            let text = text.unwrap_or_default();
            let folder = format!(
                "cd {}\n",
                shell_words::quote(&Path::new(".").join(path.parent().unwrap_or(path)).to_string_lossy())
            );
            if file_name(path) == "package.json" {
                let manifest: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
                let commands =
                    manifest["scripts"].as_object().into_iter().flatten().filter_map(|(_, command)| command.as_str());
                pending.extend(commands.map(|command| format!("{folder}{command}")));
            } else if lists_commands(path) {
                pending.push(folder + &text);
            } else if direct.contains(path)
                || harness_name.is_match(&path.to_string_lossy())
                || harness_text.is_match(&text)
            {
                scripts.insert(path.clone());
                pending.push(folder + &text);
            }
        }
    }
    Ok((scripts, commands))
}

pub(super) fn calls_make(commands: &str) -> bool {
    pattern!(r"(?m)^([^#\n]*[\s(;&|])?(g?make|just|task)(\s|$)").is_match(commands)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_harness_unless_its_output_is_judged() {
        let entry = ostler_git::Entry { mode: "100644".into(), id: "0".into() };
        let files = ["run.sh", "calc.sh", "app/all.py", "data.txt"].map(|path| (path.into(), entry.clone())).into();
        let found =
            |script| Vec::from_iter(programs_run_by(script, &files).iter().map(|path| path.display().to_string()));
        assert_eq!(found("A=1 bash -e ./run.sh data.txt 2>&1 | tee log"), ["run.sh"]);
        assert_eq!(found("(cd app && python3 all.py)"), ["app/all.py"]);
        assert_eq!(found("python3 -m app.all"), ["app/all.py"]);
        for script in [
            "sh calc.sh | grep 4",
            "test \"$(sh calc.sh 2)\" = 4",
            "grep -q x data.txt",
            "./calc.sh > out; diff out data.txt",
        ] {
            assert!(found(script).is_empty(), "{script}");
        }
    }
}
