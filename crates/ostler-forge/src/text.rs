//! Keeps an agent's words from acting on a forge.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// The word joiner shows as nothing, and divides a mention or a keyword.
const JOINER: char = '\u{2060}';

/// The same text, in which nothing mentions a person or closes an issue.
pub fn defuse(text: &str) -> String {
    static ACTIVE: LazyLock<Regex> = LazyLock::new(|| {
        let closing = r"\b(clos|fix|resolv|reopen)([a-z]{0,3})([\s:*_]+(?:[\w./-]*[#!]|GH-|https?://))";
        Regex::new(&format!(r"(?i)(\B@|_@)([\w-])|{closing}")).expect("the pattern is valid")
    });
    let divide = |found: &Captures<'_>| {
        let (start, end) = found[0].split_at(found.get(1).map_or(1, |at| at.len()));
        format!("{start}{JOINER}{end}")
    };
    ACTIVE.replace_all(text, divide).into_owned()
}

/// One line of text as a Markdown code span, which renders nothing that is in it.
pub fn code(text: &str) -> String {
    format!("`{}`", defuse(&text.replace('`', "'").replace(['\n', '\r'], " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mentions_and_closing_keywords_are_divided_and_other_text_is_not() {
        for active in [
            "@all",
            "cc (@org/team)",
            "_@me_",
            "Fixes #1",
            "closed: o/r#2",
            "resolve GH-3",
            "**fix** https://h/o/r/issues/4",
        ] {
            assert_eq!(
                (defuse(active).matches(JOINER).count(), defuse(active).replace(JOINER, "")),
                (1, active.into()),
                "{active}"
            );
        }
        let plain = "Fix the prefix #1 for me@example.com\n\nOstler-Intent: #7";
        assert_eq!((defuse(plain), code("a`\n<b>")), (plain.into(), "`a' <b>`".into()));
    }
}
