//! Finds credentials in text, and removes them before it is stored or shown.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use regex::Regex;

const MARK: &str = "[redacted]";

/// A shorter value would match ordinary words.
const LITERAL_BYTES_MIN: usize = 8;

/// Shapes that only credentials have.
const SHAPES: [(&str, &str); 12] = [
    ("an Anthropic key", r"sk-ant-[a-z]+[0-9]*-[A-Za-z0-9_-]{20,}"),
    ("an OpenAI key", r"sk-(?:(?:proj|svcacct|admin)-[A-Za-z0-9_-]{20,}|[A-Za-z0-9]{40,})"),
    ("a GitHub token", r"(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_[A-Za-z0-9_]{40,})"),
    ("a GitLab token", r"glpat-[A-Za-z0-9_-]{20,}"),
    ("an AWS access key", r"(?:AKIA|ASIA)[A-Z0-9]{16}(?-u:\b)"),
    ("a Google API key", r"AIza[A-Za-z0-9_-]{35}"),
    ("a Slack token", r"xox[abeprs]-[0-9]+-[A-Za-z0-9-]{10,}"),
    ("a Stripe key", r"[sr]k_live_[A-Za-z0-9]{20,}"),
    ("an npm token", r"npm_[A-Za-z0-9]{36}"),
    ("a PyPI token", r"pypi-AgE[A-Za-z0-9_-]{40,}"),
    ("a Hugging Face token", r"hf_[A-Za-z]{34}(?-u:\b)"),
    ("a private key", r"BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:[A-Za-z0-9+/=\s:,\\]*-----END [A-Z ]*-----)?"),
];

static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    let groups: Vec<String> = SHAPES.iter().map(|(_, pattern)| format!("({pattern})")).collect();
    Regex::new(&format!(r"(?-u:\b)(?:{})", groups.join("|"))).expect("the shapes are valid")
});

static IN_CONTEXT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(://[^\s/:@]*:)[^\s/@]+(@)|((?i-u:authorization: *(?:bearer|basic|token)) +)[A-Za-z0-9._~+/=-]{8,}")
        .expect("the pattern is valid")
});

/// Names the kind of the first credential in `text`.
pub fn find_secret(text: &str) -> Option<&'static str> {
    let found = SHAPE.captures(text)?;
    SHAPES.iter().zip(found.iter().skip(1)).find_map(|((kind, _), group)| group.map(|_| *kind))
}

#[derive(Debug, Clone)]
pub struct Redactor {
    literals: AhoCorasick,
}

impl Redactor {
    /// Removes the given values as well as the known shapes.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let secrets = secrets.into_iter().filter(|secret| secret.len() >= LITERAL_BYTES_MIN);
        let literals = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(secrets);
        Self { literals: literals.expect("an environment's worth of values fits") }
    }

    /// Whether `text` holds one of the values that could not be there by chance, as `postgres` or `changeme` could.
    pub fn holds_literal(&self, text: &str) -> bool {
        let is_unlikely =
            |value: &str| value.len() >= 20 || value.len() >= 12 && value.contains(|c: char| c.is_ascii_digit());
        self.literals.find_iter(text).any(|found| is_unlikely(&text[found.range()]))
    }

    pub fn redact(&self, text: &str) -> String {
        let text = self.literals.replace_all(text, &vec![MARK; self.literals.patterns_len()]);
        let text = SHAPE.replace_all(&text, MARK);
        IN_CONTEXT.replace_all(&text, format!("${{1}}${{3}}{MARK}${{2}}")).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_ordinary_text_stays() {
        let redactor = Redactor::new(["hunter2-hunter2", "short"]);
        let token = format!("ghp_{}", "a1".repeat(18));
        let text = format!("hunter2-hunter2 {token} https://me:pw@host/x Authorization: Bearer abcdefgh123");
        assert_eq!(
            redactor.redact(&text),
            "[redacted] [redacted] https://me:[redacted]@host/x Authorization: Bearer [redacted]"
        );
        let ordinary = "short 0123456789abcdef0123456789abcdef01234567 http://host:80/a@b task-list";
        assert_eq!(redactor.redact(ordinary), ordinary);
        assert_eq!((find_secret(&token), find_secret(ordinary)), (Some("a GitHub token"), None));
    }
}
