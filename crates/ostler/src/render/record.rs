//! Sessions, statements, and the results of checking them.

use console::style;
use jiff::tz::TimeZone;
use ostler_core::money::MicroUsd;
use ostler_core::name_of;
use ostler_core::text::{self, plain, short_sha};
use ostler_engine::record::{Bundle, Evidence, Fit, SessionView, Verification, Why};
use ostler_engine::{Operation, describe};

use super::log::clock;
use super::row;

/// A row that is left out where there is nothing to say.
pub(super) fn rows<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    rows.into_iter().filter(|(_, text)| !text.is_empty()).map(|(label, text)| row(label, &text)).collect()
}

fn line(text: &str) -> String {
    text::first_line(text, 200).unwrap_or_default()
}

fn spend(cost: Option<u64>, tokens: Option<(u64, u64)>) -> String {
    let cost = cost.map_or("cost unknown".into(), |cost| MicroUsd(cost).to_string());
    tokens.map(|(input, output)| format!("{cost}, for {input} tokens in and {output} out")).unwrap_or(cost)
}

fn with_models(agent: &str, models: &[String]) -> String {
    if models.is_empty() { agent.into() } else { format!("{agent} ({})", models.join(", ")) }
}

fn standing(view: &SessionView) -> String {
    let words = [Some(name_of(view.state)), view.outcome.clone(), (!view.complete).then(|| "incomplete".into())];
    words.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn session(view: &SessionView) -> String {
    let counts = [
        (view.redactions, "redacted"),
        (view.cuts, "cut short"),
        (view.lost, "lost"),
        (view.not_retained, "no longer kept"),
    ];
    let counts: String =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")).collect();
    let details = rows([
        ("agent", with_models(&view.agent, &view.models)),
        ("run", view.run.iter().chain(&view.stage).cloned().collect::<Vec<_>>().join(", ")),
        ("intent", view.intent.clone().unwrap_or_default()),
        ("resumes", view.resumes.clone().unwrap_or_default()),
        ("resumed by", view.resumed_by.join(", ")),
        ("events", format!("{}, with {}{counts}", view.events, text::count(view.tool_calls as usize, "tool call"))),
        ("spent", spend(view.cost_micro_usd, view.tokens_in.zip(view.tokens_out))),
        ("commits", view.commits.iter().map(|id| short_sha(id)).collect::<Vec<_>>().join(", ")),
    ]);
    format!("{} {}\n{details}", style(plain(&view.session)).bold(), plain(&standing(view)))
}

pub fn sessions(views: &[SessionView]) -> String {
    let zone = TimeZone::system();
    let entry = |view: &SessionView| {
        let started = clock(view.started_at, &zone, "%b %d %H:%M");
        line(&format!(
            "{:<13} {started}  {:<9} {:>7} events  {}",
            view.session,
            view.agent,
            view.events,
            standing(view)
        )) + "\n"
    };
    if views.is_empty() { "No session is on record here.".into() } else { views.iter().map(entry).collect() }
}

pub(super) fn statement(evidence: &Evidence, fit: Fit) -> String {
    let fit = match fit {
        Fit::Commit => "this is the commit that was signed for",
        Fit::Squash => "a squash or a copy of the change, with the very tree that was verified",
        Fit::Part => "one commit of the change; only the whole was verified",
        Fit::Tree => "it has the tree that was verified, and holds other work too",
        Fit::Patch => "the verified change on another base; this tree itself was not verified",
        Fit::Differs => "it names the run, and is NOT the change that was verified",
    };
    let verdict = &evidence.verdict;
    let checks: String = verdict.checks.iter().map(|(name, status)| format!(", {name} {}", name_of(status))).collect();
    let list = |items: Vec<String>| items.join("\n");
    let maker = match &*evidence.agent {
        "none" => "which only verified it".into(),
        agent => format!("by {}", with_models(agent, &evidence.models)),
    };
    rows([
        ("task", evidence.intent.title.clone()),
        ("run", format!("{}, {maker}", evidence.run)),
        ("match", fit.into()),
        (
            "verdict",
            format!("{}{checks}{}", name_of(verdict.outcome), if verdict.sandboxed { "" } else { ", with no sandbox" }),
        ),
        ("batch", text::some_of(&evidence.batch, 10)),
        ("red, green", text::some_of(&verdict.red_green, 5)),
        ("review", evidence.review.replace('_', " ")),
        (
            "approved",
            list(evidence.approvals.iter().map(|approval| format!("{}, by {}", approval.of, approval.by)).collect()),
        ),
        (
            "exceptions",
            list(evidence.exceptions.iter().map(|(kind, subject)| format!("{}: {subject}", name_of(kind))).collect()),
        ),
        ("spent", spend(evidence.cost_micro_usd, Some((evidence.tokens_in, evidence.tokens_out)))),
    ])
}

fn record_of(bundle: &Bundle) -> String {
    let head = match bundle.statement.as_ref().zip(bundle.fit) {
        Some((evidence, fit)) => statement(evidence, fit),
        None => rows([
            ("task", bundle.task.as_deref().map(line).unwrap_or_default()),
            ("intent", bundle.intent.clone().unwrap_or_default()),
            ("run", bundle.run.clone().unwrap_or_default()),
            ("verdict", "none: it has no signed statement".into()),
        ]),
    };
    let here = bundle
        .sessions
        .iter()
        .map(|view| format!("{} ({}, {}, {} events)", view.session, view.agent, standing(view), view.events));
    let signed = bundle.statement.iter().flat_map(|evidence| &evidence.sessions);
    let elsewhere = signed.filter(|head| bundle.sessions.iter().all(|view| view.session != head.id));
    let elsewhere =
        elsewhere.map(|head| format!("{} ({}, {} events, not on this machine)", head.id, head.agent, head.events));
    let trust = if bundle.trusted { "a key of this store" } else { "NOT CHECKED: use `ostler verify REV --key PEM`" };
    let signed = bundle.key.as_ref().map(|key| format!("by {key}, {trust}")).unwrap_or_default();
    head + &rows([("sessions", here.chain(elsewhere).collect::<Vec<_>>().join("\n")), ("signed", signed)])
}

pub fn bundle(bundle: &Bundle) -> String {
    format!("{} {}\n{}", style(short_sha(&bundle.commit)).bold(), line(&bundle.subject), record_of(bundle))
}

pub fn why(why: &Why) -> String {
    let head = format!("{} {}\n", style(line(&format!("{}:{}", why.file, why.line))).bold(), line(&why.text));
    let head = head + &row("commit", &format!("{}, by {}", short_sha(&why.commit), why.author));
    let Some(record) = &why.record else { return head + "No agent is on record for this line." };
    let calls = why
        .tool_calls
        .iter()
        .map(|call| line(&format!("{} event {}: {} {}", call.session, call.event, call.name, call.input)));
    let earlier = (why.earlier_tool_calls > 0).then(|| format!("{} earlier ones are left out", why.earlier_tool_calls));
    let aged = record.sessions.iter().any(|view| view.not_retained > 0).then(|| "some are no longer kept".into());
    let calls: Vec<String> = earlier.into_iter().chain(calls).chain(aged).collect();
    head + &record_of(record)
        + &row("tool calls", &if calls.is_empty() { "none on record names this file".into() } else { calls.join("\n") })
}

pub fn verification(result: &Verification) -> String {
    let answer = |holds: bool, yes: &str, no: &str| {
        if holds { style(yes.to_owned()).green() } else { style(no.to_owned()).red().bold() }
    };
    let is_untrusted = result.faults.iter().all(|fault| fault.detail.ends_with("not trusted"));
    let no =
        if is_untrusted { "It is not signed by a trusted key." } else { "The record does not match what was signed." };
    let edited = answer(result.chains_ok, "Nothing was edited.", no);
    let missing = answer(result.emitters_ok, "Nothing is missing.", "Something is missing.");
    let faults = result.faults.iter().map(|fault| {
        let events = fault.events.map(|(first, last)| {
            if first == last { format!(", event {first}") } else { format!(", events {first} to {last}") }
        });
        row(&name_of(fault.kind), &format!("{}{}: {}", fault.chain, events.unwrap_or_default(), fault.detail))
    });
    let parts = result.covered.iter().filter(|part| part.from > 1 || part.to < part.of).take(20);
    let parts = parts.map(|part| match part.from > part.to {
        true => format!("\nof {}, no event", part.session),
        false => format!("\nof {}, only events {} to {} of {}", part.session, part.from, part.to, part.of),
    });
    let counts = [
        (result.events, "event"),
        (result.covered.len() as u64, "session"),
        (result.operations, "operation"),
        (result.signed_heads, "signed head"),
    ];
    let covered = counts.map(|(count, what)| text::count(count as usize, what)).join(", ") + &parts.collect::<String>();
    let aged = (result.not_retained > 0)
        .then(|| format!("{} are no longer kept; their digests were checked", result.not_retained));
    let statement = result.statement.as_ref().zip(result.fit).map(|(evidence, fit)| statement(evidence, fit));
    let rest = rows([("covered", covered), ("payloads", aged.unwrap_or_default()), ("notes", result.notes.join("\n"))]);
    format!("{edited} {missing}\n{}{}{rest}", faults.collect::<String>(), statement.unwrap_or_default())
}

pub fn operations(page: &[Operation]) -> String {
    let zone = TimeZone::system();
    let entry = |operation: &Operation| {
        let (at, run) = (clock(operation.at, &zone, "%Y-%m-%d %H:%M:%S"), operation.run.as_deref().unwrap_or("-"));
        let (verb, words) = describe(&operation.event);
        format!(
            "{:>6} {} {}\n",
            operation.seq,
            style(at).dim(),
            line(&format!("{:<8} {run:<6} {verb:<10} {words}", operation.actor))
        )
    };
    if page.is_empty() { "No operation matches.".into() } else { page.iter().map(entry).collect() }
}
