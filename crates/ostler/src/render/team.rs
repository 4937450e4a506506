//! What a team server answers.

use console::style;
use ostler_core::text::plain;
use serde_json::Value;

use super::record::rows;

/// Any value as plain text. A list has commas.
pub fn word(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => plain(text),
        Value::Array(items) => Vec::from_iter(items.iter().map(word)).join(", "),
        other => other.to_string(),
    }
}

fn lines(list: &Value, line: impl Fn(&Value) -> String) -> String {
    Vec::from_iter(list.as_array().into_iter().flatten().map(line)).join("\n")
}

pub fn table(items: &[Value], columns: &[&str]) -> String {
    let width = |column: &str| items.iter().map(|item| word(&item[column]).chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter(columns.iter().map(|column| width(column)));
    let line = |item: &Value| {
        String::from_iter(
            columns.iter().zip(&widths).map(|(column, width)| format!("{:width$}  ", word(&item[column]))),
        )
    };
    if items.is_empty() {
        "There are none.".into()
    } else {
        items.iter().map(|item| format!("{}\n", line(item).trim_end())).collect()
    }
}

pub fn org(org: &Value) -> String {
    let (quota, usage) = (&org["quota"], &org["usage"]);
    let mib = |bytes: &Value| bytes.as_u64().unwrap_or_default() >> 20;
    let used = format!(
        "{} of {} repositories\n{} of {} MiB of git\n{} of {} MiB of text today",
        usage["repos"],
        quota["repos"],
        mib(&usage["git_bytes"]),
        quota["git_mib"],
        mib(&usage["bytes_today"]),
        quota["daily_mib"]
    );
    let kept = org["keep_days"]
        .as_f64()
        .map(|days| if days > 0.0 { format!("kept for {days} days") } else { "kept for ever".into() });
    let members = lines(&org["members"], |seat| format!("{} ({})", word(&seat["login"]), word(&seat["role"])));
    let rows = rows([
        ("stopped", word(&org["stopped"])),
        ("members", members),
        ("policy", word(&org["policy"])),
        ("payloads", kept.unwrap_or_default()),
        ("uses", used),
    ]);
    format!("{}\n{rows}", style(word(&org["login"])).bold())
}

pub fn repo(repo: &Value) -> String {
    let fields = [
        ("clone", "clone_url"),
        ("default", "default_branch"),
        ("protected", "protected"),
        ("check", "check"),
        ("mirror of", "mirror_url"),
        ("trouble", "mirror_trouble"),
    ];
    format!(
        "{}\n{}",
        style(word(&repo["full_name"])).bold(),
        rows(fields.map(|(label, field)| (label, word(&repo[field]))))
    )
}

pub fn result(status: &Value) -> String {
    format!("{} {}: {}", word(&status["context"]), word(&status["state"]), word(&status["description"]))
        .trim_end_matches(": ")
        .into()
}

pub fn pull(pull: &Value) -> String {
    let verdict =
        serde_json::from_value(pull["run"]["verdict"].clone()).ok().filter(|_| pull["run"]["settled"] == true);
    let unmet = lines(&pull["unmet"], |unmet| {
        let problem = word(&unmet["problem"]);
        format!(
            "{}\n{} {}",
            problem.lines().next().unwrap_or_default(),
            word(&unmet["remedy"]),
            word(&unmet["command"])
        )
        .trim_end()
        .into()
    });
    format!(
        "{} {} · {}\n{}{}{}",
        style(format!("#{}", pull["number"])).bold(),
        word(&pull["state"]),
        word(&pull["title"]),
        rows([("head", word(&pull["head"])), ("results", lines(&pull["results"], result))]),
        verdict.map(|verdict| super::verdict::rows(&verdict, true)).unwrap_or_default(),
        rows([("unmet", unmet)])
    )
}

pub fn evidence(evidence: &Value) -> String {
    let statement = serde_json::from_value(Value::from([evidence["statement"].clone(), evidence["fit"].clone()]))
        .map(|(signed, fit)| super::record::statement(&signed, fit));
    let by = Vec::from_iter(
        ["user", "agent", "model"].into_iter().filter_map(|part| evidence["change"]["by"][part].as_str()),
    )
    .join(", ");
    let sessions = lines(&evidence["sessions"], |view| {
        format!("{} ({}, {} events)", word(&view["session"]), word(&view["agent"]), view["events"])
    });
    let results = lines(&evidence["results"], |it| {
        format!("{} {}: {}", word(&it["name"]), word(&it["state"]), word(&it["description"]))
    });
    let signed = if evidence["trusted"] == true {
        "by the server, which has checked that"
    } else {
        "NO: the server has no signature that holds"
    };
    format!(
        "{} {}\n{}{}{}",
        style(format!("{:.8}", word(&evidence["commit"]))).bold(),
        word(&evidence["subject"]),
        rows([
            ("intent", format!("{} {}", word(&evidence["intent"]), word(&evidence["intent_title"])).trim().into()),
            ("brought by", by)
        ]),
        statement.unwrap_or_else(|_| rows([("verdict", "none: the server has not verified it".into())])),
        rows([("results", results), ("sessions", sessions), ("signed", signed.into())])
    )
}
