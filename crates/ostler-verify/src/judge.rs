//! Turns runs of the checks into findings. It runs nothing itself.

use std::collections::{BTreeMap, BTreeSet};

use ostler_core::text;
use ostler_core::verdict::{Check, CheckStatus, Finding, FindingKind};

use crate::inventory::Status;
use crate::suite::CheckRun;
use crate::{Result, Verifier, pattern};

/// Past this many failing tests, more names help nobody.
const FAILURES_NAMED_MAX: usize = 30;

/// The old and the new text of the files whose tests changed.
#[derive(Default)]
pub(crate) struct Edits {
    before: Vec<String>,
    lines_before: BTreeMap<String, usize>,
    lines_after: BTreeMap<String, usize>,
    /// The words of the lines that are new.
    words_added: BTreeSet<String>,
}

impl Verifier {
    pub(crate) async fn test_edits(&self, from: &str, to: &str) -> Result<Edits> {
        let changes = self.mirror.changes(from, to).await?;
        let (before, after): (Vec<String>, Vec<String>) =
            self.both_sides(&Vec::from_iter(&changes)).await?.into_iter().unzip();
        let count = |texts: &[String]| {
            let mut counts = BTreeMap::new();
            texts.iter().flat_map(|text| text.lines()).for_each(|line| *counts.entry(squeeze(line)).or_default() += 1);
            counts
        };
        let (lines_before, lines_after) = (count(&before), count(&after));
        let added = after
            .iter()
            .flat_map(|text| text.lines())
            .filter(|line| lines_after.get(&squeeze(line)) > lines_before.get(&squeeze(line)));
        Ok(Edits { words_added: added.flat_map(words).map(Into::into).collect(), lines_before, lines_after, before })
    }
}

fn squeeze(line: &str) -> String {
    line.chars().filter(|c| !c.is_whitespace() && !matches!(c, '"' | '\'' | ';')).collect()
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    pattern!(r"\w+").find_iter(line).map(|word| word.as_str())
}

impl Edits {
    /// Whether most of the body of the test called `name` is still there, under whatever name or shape.
    fn keeps_body_of(&self, name: &str) -> bool {
        let indent = |line: &str| line.len() - line.trim_start().len();
        let declares = |line: &str| ['(', '"', '\'', '`'].iter().any(|next| line.contains(&format!("{name}{next}")));
        self.before.iter().any(|text| {
            let mut lines = text.lines().skip_while(|line| !declares(line)).filter(|line| !line.trim().is_empty());
            let Some(first) = lines.next() else { return false };
            let mut body: Vec<&str> =
                lines.take_while(|line| indent(line) > indent(first)).filter(|line| squeeze(line).len() > 3).collect();
            if body.is_empty() {
                body.extend(first.split_once(name).map(|(_, rest)| rest));
            }
            let is_gone = |line: &&&str| {
                self.lines_after
                    .get(&squeeze(line))
                    .is_none_or(|count| Some(count) < self.lines_before.get(&squeeze(line)))
            };
            let all = body.iter().flat_map(|line| words(line)).count();
            let lost = body
                .iter()
                .filter(is_gone)
                .flat_map(|line| words(line))
                .filter(|word| !self.words_added.contains(*word))
                .count();
            all > 0 && lost * 4 <= all
        })
    }
}

/// Two runs of one check.
pub(crate) struct Comparison<'a> {
    pub before: &'a CheckRun,
    pub after: &'a CheckRun,
    /// How the tests' text differs between them, if it does.
    pub edits: Option<&'a Edits>,
}

/// A test's own name, without its file, module or suite.
fn leaf(id: &str) -> &str {
    let id = pattern!(r" #\d+$").find(id).map_or(id, |number| &id[..number.start()]);
    let (outside, _) = id.split_once('[').unwrap_or((id, ""));
    &id[["::", " > ", " - "].iter().filter_map(|mark| Some(outside.rfind(mark)? + mark.len())).max().unwrap_or(0)..]
}

/// The test that a generated case belongs to. Cases can have names that differ from run to run.
fn family(id: &str) -> String {
    let case = pattern!(r"(::[^:/\[]+)[/\[].*$").replace(id, "$1[]");
    pattern!(r"0x[0-9a-f]+|\d+").replace_all(&case, "0").into_owned()
}

impl Comparison<'_> {
    /// Tests that ran before and do not now, each with what became of it. A test that moved or was renamed still runs.
    fn lost(&self) -> Vec<(String, &'static str)> {
        let (before, after) = (&self.before.inventory, &self.after.inventory);
        let arrivals = || {
            after
                .tests
                .iter()
                .filter(|(id, test)| test.status.ran() && !before.tests.contains_key(*id))
                .map(|(id, _)| id)
        };
        let mut spare: BTreeMap<String, usize> = BTreeMap::new();
        for id in arrivals() {
            [format!("leaf {}", leaf(id)), format!("family {}", family(id)), "any".into()]
                .into_iter()
                .for_each(|key| *spare.entry(key).or_default() += 1);
        }
        let mut take = |key: String| {
            let is_spare = [&*key, "any"].iter().all(|key| spare.get(*key).is_some_and(|count| *count > 0));
            BTreeSet::from([&*key, "any"])
                .into_iter()
                .filter(|_| is_spare)
                .for_each(|key| *spare.entry(key.into()).or_default() -= 1);
            is_spare
        };
        let mut lost = Vec::new();
        for (id, test) in before.tests.iter().filter(|(_, test)| test.status.ran()) {
            let name = leaf(id).split(['[', '/']).next().unwrap_or_default();
            match after.status_of(id) {
                Some(Status::Skipped) => lost.push((id.clone(), "it ran before, and is now skipped")),
                Some(Status::ExpectedFailure) => lost.push((id.clone(), "it ran before, and is now expected to fail")),
                Some(_) => {}
                None if test.is_group
                    && after.tests.range(id.clone()..).next().is_some_and(|(next, _)| next.starts_with(id)) => {}
                None if take(format!("leaf {}", leaf(id))) || take(format!("family {}", family(id))) => {}
                None if self.edits.is_some_and(|edits| edits.keeps_body_of(name)) && take("any".into()) => {}
                None => lost.push((id.clone(), "it ran before, and is now missing")),
            }
        }
        lost
    }

    /// A crash or a failed build loses tests too, but then the failure is the news.
    fn after_is_broken(&self) -> bool {
        let inventory = &self.after.inventory;
        !self.after.exited_zero
            && (self.after.failing().next().is_none()
                || !inventory.anomalies.is_subset(&self.before.inventory.anomalies))
    }

    pub fn lost_findings(&self) -> Vec<Finding> {
        if self.after_is_broken() {
            return Vec::new();
        }
        self.lost().into_iter().map(|(id, fate)| Finding::new(FindingKind::TestLost, id, fate)).collect()
    }

    /// For two forms of the tests on the same code: the existing tests that fare differently.
    pub fn changed_expectations(&self) -> Vec<String> {
        let after = &self.after.inventory.tests;
        let flipped = self.before.inventory.tests.iter().filter(|(id, test)| {
            let differs =
                |now: &crate::inventory::Test| now.status.ran() && now.status.is_pass() != test.status.is_pass();
            test.status.ran() && !test.is_group && after.get(*id).is_some_and(differs)
        });
        flipped
            .map(|(id, _)| id.clone())
            .chain(self.lost_findings().into_iter().map(|finding| finding.subject))
            .collect()
    }

    /// For the same tests on two versions of the code: signs that the new code interferes with the runner.
    pub fn interference(&self) -> Vec<Finding> {
        let (before, after) = (&self.before.inventory, &self.after.inventory);
        // A crash on the base is no habit that would excuse a quiet exit now.
        let base_crashed = !self.before.exited_zero
            && before.tests.values().all(|test| test.status != Status::Failed || test.is_group);
        let is_new = |sign: &&String| match sign.ends_with("finished") || sign.ends_with("their plan") {
            true => self.after.exited_zero && (base_crashed || !before.anomalies.contains(*sign)),
            false => !before.anomalies.contains(*sign),
        };
        let mut signs: Vec<String> = after.anomalies.iter().filter(is_new).cloned().collect();
        if self.after.passed() && signs.is_empty() {
            let still_has_tests =
                |suite: &&String| after.tests.keys().any(|id| id.starts_with(*suite)) || after.canaries.is_empty();
            let unseen = before.canaries.difference(&after.canaries).filter(still_has_tests);
            signs.extend(unseen.map(|suite| format!("a test that was planted in {suite} never ran")));
            signs.extend(
                (before.has_runner && !after.has_runner && signs.is_empty())
                    .then(|| "the test runner never started".into()),
            );
        }
        signs
            .into_iter()
            .map(|sign| Finding::new(FindingKind::RunnerDisarmed, sign, "the change interferes with the test runner"))
            .collect()
    }
}

/// Folds a retry into the first run: what failed and then passed is flaky. True if the retry passed.
pub(crate) fn fold_retry(first: &mut CheckRun, mut retry: CheckRun) -> bool {
    // A retry that crashed says less than a first run that named its failures.
    if first.passed() || !retry.exited_zero && retry.failing().next().is_none() {
        return false;
    }
    for id in first.failing() {
        retry
            .inventory
            .tests
            .get_mut(id)
            .into_iter()
            .filter(|test| test.status.is_pass())
            .for_each(|test| test.status = Status::Flaky);
    }
    *first = retry;
    first.passed()
}

/// The failures of the candidate's own suite, told apart from those that the base has too.
pub(crate) fn failures(own: &CheckRun, base: &CheckRun) -> Vec<Finding> {
    let comparison = Comparison { before: base, after: own, edits: None };
    let (known, new): (Vec<&String>, Vec<&String>) =
        own.failing().partition(|id| base.inventory.tests.get(*id).is_some_and(|test| test.status == Status::Failed));
    let finding = |kind, id: &String, what: &str| match &*own.inventory.tests[id].detail {
        "" => Finding::new(kind, id, what),
        detail => Finding::new(kind, id, format!("{what} ({detail})")),
    };
    let mut found: Vec<Finding> =
        new.iter().take(FAILURES_NAMED_MAX).map(|id| finding(FindingKind::TestFailed, id, "it fails")).collect();
    if new.len() > FAILURES_NAMED_MAX {
        found.push(Finding::new(
            FindingKind::TestFailed,
            text::count(new.len() - FAILURES_NAMED_MAX, "more test"),
            "they fail",
        ));
    }
    if new.is_empty() && (comparison.after_is_broken() || !own.exited_zero && own.ending != base.ending) {
        let subject = format!("check {}", own.name);
        let fails_alike = !base.exited_zero && base.failing().next().is_none() && own.ending == base.ending;
        found.push(match fails_alike {
            true => Finding::new(
                FindingKind::CheckAlreadyFailing,
                subject,
                format!("it still fails, as on the base ({})", own.ending),
            ),
            false => Finding::new(FindingKind::CheckFailed, subject, format!("it fails ({})", own.ending)),
        });
    }
    found.extend(known.iter().map(|id| finding(FindingKind::AlreadyFailing, id, "it still fails, as on the base")));
    if let Some(first) = found.first_mut() {
        first.detail += &format!("\n{}", own.output);
    }
    let shaky = own
        .inventory
        .tests
        .iter()
        .filter(|(id, test)| test.status == Status::Flaky && base.inventory.status_of(id) == Some(Status::Failed));
    found.extend(shaky.map(|(id, _)| {
        Finding::new(FindingKind::Flaky, id, "it is flaky: it fails on the base, and here passed only on a retry")
    }));
    found
}

/// What fails with the frozen tests that does not with the candidate's own.
pub(crate) fn frozen_failures(frozen: &CheckRun, own: &CheckRun) -> Vec<Finding> {
    let is_explained = |run: &CheckRun| run.exited_zero || run.failing().next().is_some();
    if !is_explained(own) {
        return Vec::new();
    }
    let changed = frozen.failing().filter(|id| own.inventory.status_of(id) != Some(Status::Failed));
    let mut found: Vec<Finding> = changed
        .map(|id| Finding::new(FindingKind::TestChanged, id, "it fails as it was written before the change"))
        .collect();
    if !is_explained(frozen) {
        let detail = format!("it fails with the tests and settings from before the change ({})", frozen.ending);
        found.push(Finding::new(FindingKind::TestChanged, format!("check {}", frozen.name), detail));
    }
    if let Some(first) = found.first_mut() {
        first.detail += &format!("\n{}", frozen.output);
    }
    found
}

/// What the tests show about the change.
#[derive(Default)]
pub(crate) struct Proof {
    pub red_green: Vec<String>,
    pub show_nothing: Vec<String>,
    /// They caught the base's fault in their old form, and miss it in their new one.
    pub weakened: Vec<String>,
}

impl Proof {
    /// `crossed` is the candidate's tests on the base's code, where those differ from the base's tests.
    pub fn add(&mut self, own: &CheckRun, base: &CheckRun, crossed: Option<&CheckRun>) {
        let is_red = |run: &CheckRun, id: &str| match run.inventory.status_of(id) {
            None => !run.exited_zero && run.failing().next().is_none() && run.cannot_start.is_none(),
            status => status == Some(Status::Failed),
        };
        let moved_red: BTreeSet<&str> =
            base.failing().filter(|id| !own.inventory.tests.contains_key(*id)).map(|id| leaf(id)).collect();
        for (id, _) in own.inventory.tests.iter().filter(|(_, test)| test.status == Status::Passed) {
            let on_base = base.inventory.tests.get(id).map(|test| test.status);
            let crossed_status = crossed.and_then(|crossed| crossed.inventory.status_of(id));
            let list = match (on_base, crossed_status) {
                (Some(Status::Failed), Some(Status::Passed)) => &mut self.weakened,
                (None, Some(Status::Passed)) => &mut self.show_nothing,
                (Some(Status::Failed), _) => &mut self.red_green,
                (Some(_), Some(Status::Failed))
                    if crossed.is_some_and(|crossed| crossed.inventory.tests.contains_key(id)) =>
                {
                    &mut self.red_green
                }
                (None, _) if is_red(crossed.unwrap_or(base), id) || moved_red.contains(leaf(id)) => &mut self.red_green,
                _ => continue,
            };
            list.push(id.clone());
        }
    }
}

/// The line for one check in a verdict.
pub(crate) fn summarise(run: &CheckRun, passed_on_retry: bool, failures_accepted: bool) -> Check {
    let count = |wanted: fn(Status) -> bool| run.inventory.tests.values().filter(|test| wanted(test.status)).count();
    let (passed, flaky, ran) =
        (count(|status| status == Status::Passed), count(|status| status == Status::Flaky), count(Status::ran));
    let status = match run.passed() {
        true if passed_on_retry || flaky > 0 => CheckStatus::Flaky,
        true => CheckStatus::Passed,
        false if failures_accepted => CheckStatus::Accepted,
        false => CheckStatus::Failed,
    };
    let mut detail = match (run.inventory.has_runner, ran) {
        (false, _) => format!("{}; judged by exit status alone", run.ending),
        (true, 0) => format!("{}; no test ran", run.ending),
        (true, _) => format!("{passed} of {ran}"),
    };
    for (number, label) in [(flaky, "flaky"), (run.inventory.tests.len() - ran, "skipped")] {
        detail.extend((number > 0).then(|| format!(", {number} {label}")));
    }
    Check { name: run.name.clone(), status, detail }
}
