//! The lines of a commit message that lead to its record.

pub const INTENT: &str = "Ostler-Intent";
pub const RUN: &str = "Ostler-Run";
pub const SESSION: &str = "Ostler-Session";

/// More than any squash gathers.
const VALUES_MAX: usize = 100;

fn parse(line: &str) -> Option<(&'static str, &str)> {
    let (key, value) = line.trim().split_once(':')?;
    Some(([INTENT, RUN, SESSION].into_iter().find(|known| known.eq_ignore_ascii_case(key))?, value.trim()))
}

/// The values of one trailer. They count anywhere in the message, and indented, because a squash moves them.
pub fn values<'a>(message: &'a str, key: &str) -> Vec<&'a str> {
    let mut values = Vec::new();
    for (_, value) in message.lines().filter_map(parse).filter(|(found, value)| *found == key && !value.is_empty()) {
        values.extend(Some(value).filter(|value| values.len() < VALUES_MAX && !values.contains(value)));
    }
    values
}

/// `message` with the trailers of a run, and with none of that kind that its author wrote.
pub fn stamp(message: &str, intent: &str, run: &str) -> String {
    let kept: Vec<&str> = message.lines().filter(|line| parse(line).is_none()).collect();
    let body = kept.join("\n");
    let body = Some(body.trim()).filter(|body| !body.is_empty()).unwrap_or("Change the project");
    let is_trailer = |line: &str| line.split_once(": ").is_some_and(|(key, _)| !key.contains(' '));
    let ends_in_trailers = body.rsplit_once("\n\n").is_some_and(|(_, last)| last.lines().all(is_trailer));
    format!("{body}\n{}{INTENT}: {intent}\n{RUN}: {run}\n", if ends_in_trailers { "" } else { "\n" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_replaces_forged_trailers_keeps_others_and_is_stable() {
        let stamped = stamp("Fix: it\n\nSigned-off-by: A\nostler-run: other\n", "i", "r");
        assert_eq!(stamped, "Fix: it\n\nSigned-off-by: A\nOstler-Intent: i\nOstler-Run: r\n");
        assert_eq!(stamp(&stamped, "i", "r"), stamped);
        assert_eq!(stamp("Fix: it", "i", "r"), "Fix: it\n\nOstler-Intent: i\nOstler-Run: r\n");
        assert_eq!(values("Squash\n\n    Ostler-Run: a\n\n* x\nOstler-Run: b\r\nOstler-Run: a", RUN), ["a", "b"]);
    }
}
