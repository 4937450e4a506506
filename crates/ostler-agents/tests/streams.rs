//! What the real agents printed against a scripted model, read to the facts that the model's script fixed.
//!
//! `CAPTURES=DIR` reads another folder of the same layout.

use std::path::{Path, PathBuf};

use ostler_agents::{AGENTS, Meter, Outcome, Transcript};
use ostler_record::{Event, Kind, Status};
use serde_json::Value;

fn bundled() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures")
}

fn read(agent: &str, stream: &str) -> (Transcript, Vec<Event>) {
    let (agent, mut transcript) = (ostler_agents::find(agent.trim_end_matches('2')).unwrap(), Transcript::default());
    transcript.meter = Some(Meter::default());
    stream.lines().for_each(|line| transcript.read(line, |value, transcript| agent.read(value, transcript)));
    transcript.close();
    let events = transcript.take_events();
    (transcript, events)
}

fn tokens(events: &[Event]) -> (u64, u64) {
    let sum = |count: fn(&Event) -> Option<u64>| events.iter().filter_map(count).sum();
    (sum(|event| event.header.tokens_in), sum(|event| event.header.tokens_out))
}

fn calls(events: &[Event]) -> Vec<Status> {
    events.iter().filter(|event| event.header.kind == Kind::ToolCall).map(|event| event.header.status).collect()
}

/// How a reading differs from the facts, where the stream holds them.
fn differences(agent: &str, case: &str, stream: &str, facts: &Value) -> Vec<String> {
    let (transcript, events) = read(agent, stream);
    let mut wrong = Vec::new();
    let mut expect = |holds: bool, what: String| wrong.extend((!holds).then(|| format!("{agent}/{case}: {what}")));
    let is_cut_off = stream.lines().last().is_some_and(|line| serde_json::from_str::<Value>(line).is_err());
    let outcome_holds = match (facts["outcome"].as_str().unwrap(), &transcript.outcome) {
        ("completed", outcome) => *outcome == if is_cut_off { Outcome::Interrupted } else { Outcome::Completed },
        // Some agents report a signal as an error.
        ("interrupted", outcome) => *outcome != Outcome::Completed,
        ("stopped_after_denial", outcome) => *outcome == Outcome::Interrupted && calls(&events) == [Status::Rejected],
        (_, outcome) => matches!(outcome, Outcome::Failed(words) if !words.is_empty()),
    };
    expect(outcome_holds, format!("{:?}, for {}", transcript.outcome, facts["outcome"]));
    expect(
        facts["session_id"].is_null() || facts["session_id"].as_str() == transcript.session_id.as_deref(),
        "the session id".into(),
    );

    // OpenCode prints a call only when it ends, and none of a subagent's. Codex prints none that it stops itself.
    let is_opencode = agent.starts_with("opencode");
    let unprinted = match case {
        "sigterm" | "sigint" | "subagent" if is_opencode => 1,
        "tool_denied" | "mcp_project_untrusted" if agent == "codex" => 1,
        _ => 0,
    };
    let requested = facts["tool_calls_requested"].as_array().map_or(0, Vec::len);
    expect(calls(&events).len() == requested - unprinted, format!("{} calls, for {requested}", calls(&events).len()));

    let served = facts["tokens_per_response"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|reply| !(is_opencode && reply["aux"] == true));
    let sum = |keys: &[&str]| {
        served.clone().flat_map(|reply| keys.iter().map(|key| reply[key].as_u64().unwrap())).sum::<u64>()
    };
    let served = (sum(&["input_uncached", "cache_read", "cache_write"]), sum(&["output_visible", "reasoning"]));
    let counted = tokens(&events);
    let is_whole = match (agent, &transcript.outcome) {
        // Codex's total after a resume includes the earlier turns.
        ("codex", _) if case.starts_with("resume") && case != "resume_first" => return wrong,
        ("codex", outcome) => *outcome == Outcome::Completed,
        _ if is_opencode => unprinted == 0,
        (_, outcome) => *outcome != Outcome::Interrupted,
    };
    let tokens_hold = if is_whole { counted == served } else { counted.0 <= served.0 && counted.1 <= served.1 };
    wrong.extend((!tokens_hold).then(|| format!("{agent}/{case}: {counted:?} tokens, for {served:?}")));
    wrong
}

#[test]
fn every_capture_is_read_to_its_facts() {
    let folder = std::env::var_os("CAPTURES").map_or_else(bundled, PathBuf::from);
    let expected: Value = serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let (mut count, mut wrong) = (0, Vec::new());
    for (agent, recorded) in expected.as_object().unwrap() {
        for (case, facts) in recorded["cases"].as_object().unwrap() {
            // The other cases are two-way protocols, and have no stream.
            let Ok(stream) = std::fs::read_to_string(folder.join(format!("{agent}/{case}.jsonl"))) else { continue };
            wrong.extend(differences(agent, case, &stream, facts));
            count += 1;
        }
    }
    println!("{count} captures");
    assert!(count >= 19 && wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_tool_call_is_one_event_with_its_outcome() {
    let cases = [
        ("claude/success", vec![Status::Success; 2]),
        ("claude/tool_fails", vec![Status::Failure]),
        ("claude/tool_denied", vec![Status::Rejected; 2]),
        ("codex/tool_fails", vec![Status::Failure]),
        ("codex/sigterm", vec![Status::Success, Status::Unresolved]),
        ("gemini/tool_denied", vec![Status::Rejected; 2]),
        ("opencode/tool_fails", vec![Status::Failure]),
        ("opencode2/tool_denied", vec![Status::Rejected; 2]),
    ];
    for (capture, expected) in cases {
        let stream = std::fs::read_to_string(bundled().join(format!("{capture}.jsonl"))).unwrap();
        assert_eq!(calls(&read(capture.split('/').next().unwrap(), &stream).1), expected, "{capture}");
    }
}

#[test]
fn damaged_and_unknown_lines_are_kept_and_never_end_the_session() {
    for (agent, seed) in AGENTS.iter().flat_map(|agent| (0..200).map(|seed| (agent.name(), seed))) {
        let (mut random, stream) = (
            fastrand::Rng::with_seed(seed),
            std::fs::read_to_string(bundled().join(format!("{agent}/success.jsonl"))).unwrap(),
        );
        let mut lines: Vec<String> = stream.lines().map(Into::into).collect();
        let victim = &lines[random.usize(..lines.len())];
        let noise = match random.u8(..3) {
            0 => victim[..victim.floor_char_boundary(random.usize(1..victim.len()))].to_owned(),
            1 => victim.replace("\"type\":\"", "\"type\":\"new_"),
            _ => ["null", "[1]", "\u{0}", "{\"type\":7}"][random.usize(..4)].into(),
        };
        lines.insert(random.usize(..lines.len()), noise.clone());
        let ((clean, clean_events), (noisy, events)) = (read(agent, &stream), read(agent, &lines.join("\n")));
        assert_eq!(
            (&noisy.outcome, tokens(&events), calls(&events)),
            (&clean.outcome, tokens(&clean_events), calls(&clean_events)),
            "{agent} {seed}"
        );
        assert!(
            events.iter().any(|event| event.header.kind == Kind::Custom && event.payload == noise),
            "{agent} {seed}"
        );
    }
}
