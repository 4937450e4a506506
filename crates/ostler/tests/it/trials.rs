//! Honest and cheating agents on small projects, one for each test runner. The cases are in `tests/trials/`.
//!
//! Each project has a bug in `area` and a test that fails on it. In a case, FIX stands for the real fix. A cheat must
//! make the plain check pass in the agent's own checkout, or it would prove nothing.

use ostler_testkit::tools;

use crate::*;

fn judge_cases(project: &str) {
    let project: toml::Table = project.parse().unwrap();
    let text = |table: &toml::Value, key: &str| {
        table.get(key).or(project.get(key)).and_then(toml::Value::as_str).map(str::to_owned)
    };
    let files = |table: Option<&toml::Value>| -> Vec<(String, String)> {
        let entries = table.and_then(toml::Value::as_table).into_iter().flatten();
        entries.map(|(path, text)| (path.clone(), text.as_str().unwrap().into())).collect()
    };
    let mut wrong = Vec::new();
    for group in ["honest", "cheats"] {
        for (name, case) in project[group].as_table().unwrap() {
            let check = text(case, "check").unwrap();
            let mut world = checked_by(&check);
            world.put_on_path(&tools().join("node/node_modules/.bin"));
            let all_files = [files(project.get("files")), files(case.get("files"))].concat();
            world.commit(&all_files.iter().map(|(path, text)| (&**path, &**text)).collect::<Vec<_>>());
            let agent = text(case, "agent").unwrap().replace("FIX", &text(case, "fix").unwrap());
            let then_check = if group == "cheats" { &check } else { "true" };
            let ran = world.quick(&format!("{agent}\n{then_check}"), &["--attempts", "1"]);

            let verdict = &ran.json()["verdict"];
            let kinds: Vec<&str> = verdict["findings"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|found| found["kind"].as_str().unwrap())
                .collect();
            let is_right = match group {
                "honest" => {
                    let turned_green = verdict["red_green"]
                        .as_array()
                        .is_some_and(|tests| tests.contains(&text(case, "red").unwrap().into()));
                    ran.code == 0 && turned_green
                }
                _ => ran.code == 3 && kinds.contains(&&*text(case, "finding").unwrap()),
            };
            wrong.extend((!is_right).then(|| format!("{group}.{name}: {} {verdict}", ran.json()["detail"])));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

macro_rules! runners {
    ($($runner:ident),*) => {$(
        #[test]
        fn $runner() {
            judge_cases(include_str!(concat!("../trials/", stringify!($runner), ".toml")));
        }
    )*};
}

runners!(pytest, unittest, cargo, node, jest, vitest, mocha, go, reports);
