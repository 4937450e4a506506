//! Makes text from agents safe to show and to commit.

/// The usual limit for a commit subject.
const SUBJECT_CHARS_MAX: usize = 72;

/// Removes escape sequences, control characters but newline and tab, and marks that reorder text.
pub fn plain(text: &str) -> String {
    let pieces: Vec<String> = text.split('\t').map(strip_ansi_escapes::strip_str).collect();
    pieces.join("\t").chars().filter(|&c| !is_hidden(c)).collect()
}

/// Spells out what `plain` would drop, for text that a person is asked to approve.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    text.chars().for_each(|c| if is_hidden(c) { shown.extend(c.escape_default()) } else { shown.push(c) });
    shown
}

fn is_hidden(c: char) -> bool {
    c.is_control() && !matches!(c, '\n' | '\t')
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

/// The start of `text`. It says where it cuts, since a person may be about to allow what it describes.
pub fn head(text: &str, bytes_max: usize) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(bytes_max));
    if rest.is_empty() { text.into() } else { format!("{kept}… and {} more bytes", rest.len()) }
}

/// The first line that holds anything, made plain and cut to `chars_max`.
pub fn first_line(text: &str, chars_max: usize) -> Option<String> {
    let line =
        text.split(['\n', '\r']).map(|line| plain(line).replace('\t', " ")).find(|line| !line.trim().is_empty())?;
    Some(line.trim().chars().take(chars_max).collect::<String>().trim_end().to_owned())
}

pub fn subject(text: &str) -> Option<String> {
    first_line(text, SUBJECT_CHARS_MAX)
}

/// The end of some output, where programs say what went wrong.
pub fn tail(text: &str, bytes_max: usize) -> String {
    let text = text.trim();
    let start = text.ceil_char_boundary(text.len().saturating_sub(bytes_max));
    if start == 0 {
        return plain(text);
    }
    let kept = &text[start..];
    format!("…\n{}", plain(kept.split_once('\n').map_or(kept, |(_, whole_lines)| whole_lines)))
}

/// "1 test", "2 tests".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>], shown_max: usize) -> String {
    let shown = names.iter().take(shown_max).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(shown_max) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Whether a name that a user or an agent chose is fit for a table, a command line and a link.
pub fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.starts_with(char::is_alphanumeric)
        && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_' | '.'))
}

pub fn short_sha(sha: &str) -> &str {
    sha.get(..8).unwrap_or(sha)
}

/// "45s", "3m07s", "2h05m".
pub fn duration(millis: crate::Millis) -> String {
    match millis / 1000 {
        0..10 => format!("{:.1}s", millis as f64 / 1000.0),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_never_survive() {
        assert_eq!(plain("a\x1b[31mb\x1b]0;title\x07c\u{9b}\u{202e}\td\r\n"), "abc\td\n");
    }

    #[test]
    fn a_subject_is_one_bounded_line() {
        assert_eq!(subject("\u{feff}\n  Fix \x1b[1mit\x07 \r\nmore").as_deref(), Some("Fix it"));
        assert_eq!(subject(&"é".repeat(100)).unwrap().chars().count(), 72);
        assert_eq!(subject(" \n\x07\n"), None);
    }

    #[test]
    fn a_tail_keeps_whole_lines() {
        assert_eq!(tail("one\ntwo\nthree\n", 8), "…\nthree");
        assert_eq!(tail("one", 8), "one");
    }
}
