//! The lines that an outside reader prints for an agent that Ostler does not know.

use ostler_record::{Event, Header, Kind, Status};
use serde::Deserialize;
use serde_json::Value;

use crate::Transcript;

#[derive(Deserialize)]
struct Line {
    kind: Kind,
    seq: Option<u64>,
    #[serde(default)]
    status: Status,
    #[serde(default)]
    name: String,
    model: Option<String>,
    tokens_in: Option<u64>,
    tokens_out: Option<u64>,
    cost_micro_usd: Option<u64>,
    duration_ms: Option<u64>,
    commit: Option<String>,
}

pub fn read_neutral(value: &Value, transcript: &mut Transcript) -> bool {
    let Ok(line) = Line::deserialize(value) else { return false };
    transcript.identify(&value["session"]);
    if let Some(number) = line.seq {
        // Numbering may start at 0 or at 1.
        let expected = transcript.last_number.map_or(number.min(1), |last| last.saturating_add(1));
        let Some(skipped) = number.checked_sub(expected) else { return true };
        if skipped > 0 {
            transcript.push(Event::gap(
                skipped,
                &format!("the reader's events {expected} to {} never arrived", number - 1),
                0,
            ));
        }
        transcript.last_number = Some(number);
    }
    let as_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let mut payload = value.get("payload").map(as_text).unwrap_or_default();
    if line.kind == Kind::Custom && line.name == "result" {
        transcript.ended((line.status != Status::Success).then_some(&payload));
        return true;
    }
    if line.kind == Kind::ToolCall {
        payload = format!("{}\n{payload}", value["input"]);
    }
    transcript.is_working |= matches!(line.kind, Kind::ToolCall | Kind::Message);
    let Line { kind, status, name, model, tokens_in, tokens_out, cost_micro_usd, duration_ms, commit, .. } = line;
    let header = Header {
        kind,
        status,
        name,
        model,
        tokens_in,
        tokens_out,
        cost_micro_usd,
        duration_ms,
        commit,
        ..Header::default()
    };
    transcript.push(Event { header, payload });
    true
}
