//! A patch as files and numbered lines, to be shown and commented on.

use ostler_core::text::{head, visible};

/// A browser crawls beyond this.
const LINES_MAX: usize = 4000;
const LINE_BYTES_MAX: usize = 4000;

#[derive(Default)]
pub(crate) struct Diff {
    pub files: Vec<File>,
    pub lines_left_out: usize,
}

#[derive(Default)]
pub(crate) struct File {
    pub path: String,
    pub lines: Vec<Line>,
}

pub(crate) struct Line {
    pub kind: &'static str,
    /// In the new file, or for a removed line in the old one. 0 for a line about the file.
    pub number: u32,
    pub text: String,
}

impl Diff {
    pub fn of(patch: &str) -> Self {
        let (mut diff, mut lines, mut numbers) = (Self::default(), patch.split_terminator('\n'), None::<[u32; 2]>);
        for line in lines.by_ref().take(LINES_MAX) {
            if let Some(names) = line.strip_prefix("diff --git ") {
                diff.files.push(File {
                    path: visible(names.rsplit_once(" b/").map_or(names, |(_, new)| new)),
                    lines: Vec::new(),
                });
                numbers = None;
                continue;
            }
            let (kind, number) = match (line.as_bytes().first(), &mut numbers) {
                (Some(b'@'), _) => {
                    let start = |word: usize| line.split(' ').nth(word)?.get(1..)?.split(',').next()?.parse().ok();
                    numbers = Some([1, 2].map(|word| start(word).unwrap_or(0)));
                    ("about", 0)
                }
                (Some(b'+'), Some([_, new])) => ("added", std::mem::replace(new, *new + 1)),
                (Some(b'-'), Some([old, _])) => ("removed", std::mem::replace(old, *old + 1)),
                (Some(b' '), Some([old, new])) => {
                    *old += 1;
                    ("kept", std::mem::replace(new, *new + 1))
                }
                (_, None) if ["index ", "--- ", "+++ "].iter().any(|start| line.starts_with(start)) => continue,
                _ => ("about", 0),
            };
            let text = visible(&head(line, LINE_BYTES_MAX));
            if let Some(file) = diff.files.last_mut() {
                file.lines.push(Line { kind, number, text });
            }
        }
        Self { lines_left_out: lines.count(), ..diff }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_that_looks_like_a_header_is_shown() {
        let diff = Diff::of(
            "diff --git a/a b/a\nindex 1..2\n--- a/a\n+++ b/a\n@@ -4,2 +7,2 @@\n same\n--- gone\n+++ new\u{202e}\n",
        );
        let lines: Vec<_> = diff.files[0].lines[1..].iter().map(|line| (line.kind, line.number, &*line.text)).collect();
        assert_eq!(lines, [("kept", 7, " same"), ("removed", 5, "--- gone"), ("added", 8, "+++ new\\u{202e}")]);
    }
}
