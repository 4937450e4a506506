//! Reports from systems outside the sandbox. One that cannot be read whole is no pass.

use ostler_core::text::{count, some_of};
use serde_json::Value;

use super::{Inventory, Status, junit};

#[derive(Debug, PartialEq, Eq)]
pub struct Tally {
    pub passed: bool,
    pub summary: String,
}

impl Tally {
    fn of(summary: String, faults: &[impl AsRef<str>]) -> Self {
        let named = if faults.is_empty() { String::new() } else { format!(": {}", some_of(faults, 5)) };
        Self { passed: faults.is_empty(), summary: summary + &named }
    }
}

pub fn tally_junit(text: &str) -> Result<Tally, String> {
    let mut inventory = Inventory::default();
    junit::read(text.as_bytes(), &mut inventory)?;
    let failed =
        Vec::from_iter(inventory.tests.iter().filter(|(_, test)| test.status == Status::Failed).map(|(id, _)| id));
    match inventory.tests.values().filter(|test| test.status.ran()).count() {
        _ if inventory.is_too_large => Err("it has over a million tests".into()),
        _ if inventory.tests.is_empty() => Err("it holds no <testcase>".into()),
        0 => Ok(Tally { passed: false, summary: "every test was skipped".into() }),
        ran => Ok(Tally::of(format!("{} of {} failed", failed.len(), count(ran, "test")), &failed)),
    }
}

/// A result at the level `error` fails it, and so does a tool that did not finish.
pub fn tally_sarif(text: &str) -> Result<Tally, String> {
    let log: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let (mut errors, mut warnings) = (Vec::new(), 0);
    for run in log["runs"].as_array().filter(|runs| !runs.is_empty()).ok_or("it has no `runs`")? {
        if !run["results"].is_array() || each(&run["invocations"]).any(|call| call["executionSuccessful"] == false) {
            errors.push("the tool did not finish".to_owned());
        }
        let components = [&run["tool"]["driver"]].into_iter().chain(each(&run["tool"]["extensions"]));
        let rules = components.flat_map(|component| each(&component["rules"]));
        let levels =
            rules.filter_map(|rule| Some((rule["id"].as_str()?, rule["defaultConfiguration"]["level"].as_str()?)));
        let levels = std::collections::HashMap::<_, _>::from_iter(levels);
        for result in each(&run["results"]).filter(|result| is_open(result)) {
            let index = result["ruleIndex"].as_u64().map_or(usize::MAX, |index| index as usize);
            let names = [&result["ruleId"], &result["rule"]["id"], &run["tool"]["driver"]["rules"][index]["id"]];
            let rule = names.into_iter().find_map(Value::as_str).unwrap_or("a rule");
            match result["level"].as_str().or(levels.get(rule).copied()).unwrap_or("warning") {
                "error" => errors
                    .push(format!("{rule}{}", place(&result["locations"][0]["physicalLocation"]).unwrap_or_default())),
                level => warnings += usize::from(level == "warning"),
            }
        }
    }
    Ok(Tally::of(format!("{}, {}", count(warnings, "warning"), count(errors.len(), "error")), &errors))
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn is_open(result: &Value) -> bool {
    let is_suppressed =
        each(&result["suppressions"]).any(|it| it["status"].as_str().is_none_or(|status| status == "accepted"));
    result["kind"].as_str().is_none_or(|kind| kind == "fail") && !is_suppressed && result["baselineState"] != "absent"
}

fn place(location: &Value) -> Option<String> {
    let line = location["region"]["startLine"].as_u64().map(|line| format!(":{line}"));
    Some(format!(" at {}{}", location["artifactLocation"]["uri"].as_str()?, line.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_that_shows_nothing_or_is_cut_off_is_no_pass() {
        let case = "<testsuite><testcase name='a'/>";
        assert!(tally_junit(&format!("{case}</testsuite>")).unwrap().passed);
        assert!([case, "<testsuite/>", "", "<a></b>"].iter().all(|text| tally_junit(text).is_err()));
        assert!(!tally_junit("<testcase name='a'><skipped/></testcase>").unwrap().passed);
        assert!(tally_sarif("{}").is_err() && !tally_sarif(r#"{"runs": [{}]}"#).unwrap().passed);
    }

    #[test]
    fn a_results_level_is_its_own_or_its_rules() {
        let log = r#"{"runs": [{"tool": {"driver": {"rules": [{"id": "E1", "defaultConfiguration": {"level": "error"}}]}},
            "results": [{"ruleIndex": 0}, {"ruleId": "E1", "level": "note"}, {"ruleId": "W1"}, {"ruleId": "E1", "suppressions": [{}]}]}]}"#;
        assert_eq!(tally_sarif(log), Ok(Tally { passed: false, summary: "1 warning, 1 error: E1".into() }));
    }
}
