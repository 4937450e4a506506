//! The output of `cargo test` and `cargo nextest`.

use std::collections::BTreeMap;

use super::{Inventory, Status};
use crate::pattern;

#[derive(Default)]
pub(super) struct Parser {
    /// The target that cargo last said it would run.
    target: String,
    /// How many tests the running binary announced, and those seen so far.
    running: Option<(usize, BTreeMap<String, Status>)>,
    /// Past its first "failures:" a binary prints captured output, and then the names of the failures.
    in_summary: bool,
    nextest: BTreeMap<String, Status>,
}

impl Parser {
    pub fn read(&mut self, line: &str, canary: &str, inventory: &mut Inventory) {
        if let Some(found) =
            pattern!(r"^ +(?:Running (?:unittests )?(\S+) \(.*/([^/]+)-[0-9a-f]{16}\)|Doc-tests (\S+))$").captures(line)
        {
            self.close(false, canary, inventory);
            self.target = match (found.get(1).map(|path| path.as_str()), found.get(2)) {
                (Some("src/lib.rs"), Some(name)) => name.as_str().into(),
                (Some(path), Some(name)) if path.starts_with("src/") => format!("{} (bin)", name.as_str()),
                (Some(path), _) => path.into(),
                _ => format!("{} (doc)", &found[3]),
            };
        } else if let Some(found) = pattern!(r"^running (\d+) tests?$").captures(line).filter(|_| !self.in_summary) {
            self.close(false, canary, inventory);
            self.running = Some((found[1].parse().unwrap_or(0), BTreeMap::new()));
        } else if let Some((_, tests)) = &mut self.running {
            if line.starts_with("test result: ") {
                self.close(true, canary, inventory);
            } else if matches!(line, "failures:" | "successes:") {
                self.in_summary = line == "failures:" || self.in_summary;
            } else if self.in_summary {
                tests
                    .get_mut(line.strip_prefix("    ").unwrap_or_default())
                    .into_iter()
                    .for_each(|status| *status = Status::Failed);
            } else if let Some(found) =
                pattern!(r"(?:^|\W)test (.+?)( - should panic| - compile(?: fail)?)? \.\.\. ?(\w*)").captures(line)
            {
                let status = match &found[3] {
                    "FAILED" => Status::Failed,
                    "ignored" => Status::Skipped,
                    _ => Status::Passed,
                };
                tests.insert(found[1].into(), status);
            }
        } else if let Some(found) =
            pattern!(r"^ +(TRY \d+ )?([A-Z][A-Z+ -]*?) (\d+/\d+ )?\[[^\]]*\] (?:\([^)]*\) )?(\S+) +(\S+)$")
                .captures(line)
        {
            let status = match &found[2] {
                "PASS" | "LEAK" if found.get(1).is_none() => Status::Passed,
                "PASS" | "LEAK" | "FLAKY" => Status::Flaky,
                "SKIP" => Status::Skipped,
                "SLOW" | "START" | "RETRY" | "DELAY" | "TERMINATING" => return,
                _ => Status::Failed,
            };
            self.nextest.insert(format!("{}::{}", &found[4], &found[5]), status);
        }
    }

    fn close(&mut self, finished: bool, canary: &str, inventory: &mut Inventory) {
        self.in_summary = false;
        let Some((announced, tests)) = self.running.take() else { return };
        inventory.has_runner = true;
        // With terse output no test is named, and the exit status is all there is.
        if !finished || !tests.is_empty() && tests.len() < announced {
            inventory.anomalies.insert(format!("the tests of {} exited before they had finished", self.target));
        }
        // A doctest is named by its line, which any edit above it moves. Its place among its item's examples is kept.
        let mut tests: Vec<(String, u32, Status)> = (tests.into_iter())
            .map(|(name, status)| match pattern!(r"^(.*?) ?\(line (\d+)\)$").captures(&name) {
                Some(found) => (found[1].into(), found[2].parse().unwrap_or(0), status),
                None => (name, 0, status),
            })
            .collect();
        tests.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
        for (name, _, status) in tests {
            if let Some((file, _)) = name.split_once(".md -") {
                inventory.test_files.insert(format!("{}.md", file.trim_start_matches("src/../")).into());
            }
            record(&format!("{}::{name}", self.target), status, canary, inventory);
        }
    }

    pub fn finish(&mut self, canary: &str, inventory: &mut Inventory) {
        self.close(false, canary, inventory);
        self.nextest.iter().for_each(|(id, status)| record(id, *status, canary, inventory));
    }
}

fn record(id: &str, status: Status, canary: &str, inventory: &mut Inventory) {
    let target = id.split("::").next().unwrap_or_default();
    match status {
        _ if !id.contains(canary) => inventory.add(id, status),
        Status::Failed => drop(inventory.anomalies.insert(format!("a false assertion did not fail in {target}"))),
        Status::Passed => drop(inventory.canaries.insert(target.into())),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::statuses;

    fn read(output: &str) -> Inventory {
        let (mut parser, mut inventory) = (Parser::default(), Inventory::default());
        output.lines().for_each(|line| parser.read(line, "canary7", &mut inventory));
        parser.finish("canary7", &mut inventory);
        inventory
    }

    #[test]
    fn a_result_that_output_pushed_off_its_line_is_taken_from_the_summary() {
        let inventory = read(
            "     Running unittests src/lib.rs (target/debug/deps/shop-0123456789abcdef)\nrunning 3 tests\n\
             test a ... noise\nFAILED\ntest b ... ignored, slow\ntest canary7_eq - should panic ... ok\n\n\
             failures:\n---- a stdout ----\ntest nested ... FAILED\nfailures:\n    a\ntest result: FAILED.",
        );
        assert_eq!(statuses(&inventory), [("shop::a", Status::Failed), ("shop::b", Status::Skipped)]);
        assert_eq!((inventory.canaries.len(), inventory.anomalies.len()), (1, 0));
    }

    #[test]
    fn doctests_keep_their_names_when_lines_move() {
        let inventory = read(
            "   Doc-tests shop\nrunning 2 tests\ntest a.rs - f (line 10) ... FAILED\ntest a.rs - f (line 9) ... ok\ntest result: x",
        );
        assert_eq!(
            statuses(&inventory),
            [("shop (doc)::a.rs - f", Status::Passed), ("shop (doc)::a.rs - f #2", Status::Failed)]
        );
    }
}
