//! The searches that `gh issue list` and `gh pr list` make, within one repository.

use ostler_core::hosting::{Scope, Thread};
use ostler_engine::hosting::Select;
use ostler_engine::{Problem, Result};
use serde_json::{Value, json};

use super::read::{connection, page, text};
use super::{COST_MAX, Query};

/// Only the newest are searched.
const THREADS_MAX: u32 = 5000;

pub(super) async fn search(query: &Query, arguments: &Value) -> Result<Value> {
    if text(arguments, "query").split_whitespace().any(|word| ["OR", "NOT"].contains(&word) || word.starts_with('-')) {
        return Err(Problem::usage("a search cannot use OR, NOT or -"));
    }
    let asked = text(arguments, "query").replace(" AND ", " ").to_lowercase();
    let words = asked
        .split_whitespace()
        .map(|word| word.trim_matches(['(', ')']).replace('"', ""))
        .filter(|word| !word.is_empty());
    let terms = Vec::from_iter(words.map(|word| {
        word.split_once(':').map_or((String::new(), word.clone()), |(key, value)| (key.into(), value.into()))
    }));
    let repo = terms.iter().find(|(key, _)| key == "repo").filter(|_| terms.len() <= 50);
    let grant = query
        .enter(
            &format!(
                "R:{}",
                repo.ok_or_else(|| Problem::usage("a search needs repo:OWNER/NAME, and has 50 terms at most"))?.1
            ),
            Scope::RepoRead,
        )?
        .0;
    query.spend(COST_MAX / 10)?;
    let (me, mut found) = (query.visitor.who.person.user.to_lowercase(), Vec::new());
    for offset in (0..THREADS_MAX.min(grant.count_threads(&Select::default())? as u32)).step_by(100) {
        query.spend(0)?;
        for thread in
            grant.threads(&Select { offset, limit: Some(100), newest_first: true, ..Select::default() }).await?
        {
            let is_searched =
                |part: &str| terms.iter().find(|(key, _)| key == "in").is_none_or(|(_, parts)| parts.contains(part));
            let parts = [("title", &*thread.title), ("body", &thread.body)]
                .map(|(part, text)| if is_searched(part) { text } else { "" });
            let words = parts.join("\n").to_lowercase();
            let holds = terms
                .iter()
                .map(|(key, value)| matches(&thread, &words, key, if value == "@me" { &me } else { value }))
                .collect::<Result<Vec<_>>>()?;
            found.extend((!holds.contains(&false)).then_some(thread.number));
        }
    }
    let (select, mut nodes) = (
        page(
            &json!({"first": arguments["first"].as_i64().or(arguments["last"].as_i64()), "after": arguments["after"]}),
            0,
        )?,
        Vec::new(),
    );
    for number in found.iter().skip(select.offset as usize).take(select.limit.unwrap_or_default() as usize) {
        nodes.push(query.thread(&grant, grant.thread(*number).await?)?);
    }
    Ok(connection(nodes, select.offset, found.len() as u64))
}

fn matches(thread: &Thread, words: &str, key: &str, value: &str) -> Result<bool> {
    let offer = thread.offer.as_ref();
    Ok(match (key, value) {
        ("repo", _) | ("in", "title" | "body" | "title,body") => true,
        ("", _) => words.contains(value),
        ("is" | "type", "issue" | "pr") => offer.is_some() == (value == "pr"),
        ("is" | "state", "open" | "closed") => thread.closed.is_some() == (value == "closed"),
        ("is" | "state", "merged" | "unmerged") => (thread.state() == "merged") == (value == "merged"),
        ("draft", "true" | "false") | ("is", "draft") => {
            offer.is_some_and(|offer| offer.is_draft) == (value != "false")
        }
        ("author", _) => thread.author.user.eq_ignore_ascii_case(value),
        ("head", _) => offer.is_some_and(|offer| offer.branch.to_lowercase() == value),
        ("base", _) => offer.is_some_and(|offer| offer.base_branch.to_lowercase() == value),
        ("label" | "assignee" | "milestone" | "review-requested", _) => false,
        _ => {
            return Err(Problem::usage(format!("`{key}:{value}` is not searched by"))
                .hint("Use words, is:, state:, draft:, author:, head: and base:."));
        }
    })
}
