//! What is done to every event before it is spooled, hashed or stored.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::{Event, Redactor};

/// Enough for any file that an agent reads. The start and the end of a longer payload are kept.
const PAYLOAD_BYTES_MAX: usize = 256 << 10;
/// Fits the name of any tool or model.
const NAME_BYTES_MAX: usize = 200;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnSecret {
    #[default]
    Redact,
    /// Keep nothing of a payload that holds one.
    Refuse,
}

/// One session's events pass through one of these, in order.
#[derive(Debug, Default)]
pub struct Intake {
    on_secret: OnSecret,
    in_key: bool,
}

impl Intake {
    pub fn new(on_secret: OnSecret) -> Self {
        Self { on_secret, in_key: false }
    }

    pub fn admit(&mut self, redactor: &Redactor, Event { header, payload }: &mut Event) {
        let mut scrub = |text: &mut String, in_key: &mut bool| {
            if let (Cow::Owned(clean), count) = redactor.scrub(text, in_key) {
                (*text, header.redactions) = (clean, header.redactions + count);
            }
        };
        for name in [Some(&mut header.name), header.model.as_mut(), header.commit.as_mut()].into_iter().flatten() {
            scrub(name, &mut false);
            name.truncate(name.floor_char_boundary(NAME_BYTES_MAX));
        }
        // A model call can come between two writes of one key.
        if header.kind == crate::Kind::ModelCall {
            scrub(payload, &mut false);
        } else {
            scrub(payload, &mut self.in_key);
        }
        if header.redactions > 0 && self.on_secret == OnSecret::Refuse {
            *payload = "[refused: it held a secret]".into();
        }
        if payload.len() > PAYLOAD_BYTES_MAX {
            let start = payload.floor_char_boundary(PAYLOAD_BYTES_MAX / 2);
            let end = payload.ceil_char_boundary(payload.len() - PAYLOAD_BYTES_MAX / 2);
            header.cut += (end - start) as u64;
            *payload = format!("{}\n[{} bytes cut]\n{}", &payload[..start], end - start, &payload[end..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kind, Status};

    fn admitted(on_secret: OnSecret, secret: &str, payloads: &[&str]) -> Vec<Event> {
        let (mut intake, redactor) = (Intake::new(on_secret), Redactor::new([secret]));
        let mut events: Vec<_> =
            payloads.iter().map(|text| Event::new(Kind::Custom, Status::Success, "out", *text)).collect();
        events.iter_mut().for_each(|event| intake.admit(&redactor, event));
        events
    }

    #[test]
    fn a_private_key_goes_wherever_the_writes_divide_it() {
        let body = ["Qk9EWQ+/".repeat(8), "c2Vjb25k".repeat(8)];
        let commit = "0123456789abcdef0123456789abcdef01234567";
        let begin = format!("-----BEGIN {} KEY-----", "PRIVATE");
        let lines = [&begin, &format!("2: {}", body[0]), &body[1], "-----END PRIVATE KEY-----", commit];
        for divide in 1..lines.len() {
            let events = admitted(OnSecret::Redact, "", &[&lines[..divide].join("\n"), &lines[divide..].join("\n")]);
            let kept = format!("{}{}", events[0].payload, events[1].payload);
            assert!(body.iter().all(|line| !kept.contains(&line[..16])) && kept.ends_with(commit), "{kept}");
        }
    }

    #[test]
    fn a_value_is_known_as_json_spells_it_and_where_a_long_payload_is_cut() {
        let secret = r#"pa"ss\word"#;
        let long = format!("{}{secret}{}", "x".repeat(PAYLOAD_BYTES_MAX / 2 - 5), "y".repeat(PAYLOAD_BYTES_MAX));
        let events = admitted(OnSecret::Redact, secret, &[&serde_json::json!({"a": secret}).to_string(), &long]);
        assert_eq!((&*events[0].payload, events[0].header.redactions), (r#"{"a":"[redacted]"}"#, 1));
        assert!(!events[1].payload.contains("pa\"") && events[1].header.cut > 0);
    }

    #[test]
    fn a_refused_payload_leaves_nothing() {
        let events = admitted(OnSecret::Refuse, "hunter2-hunter2", &["before hunter2-hunter2", "plain"]);
        assert_eq!((&*events[0].payload, &*events[1].payload), ("[refused: it held a secret]", "plain"));
    }
}
