//! Doctests in Python source.

use std::collections::BTreeMap;
use std::ops::Range;

use tree_sitter::Node;

use super::syntax::{self, DEPTH_MAX, children};

/// `code` with the doctests of `tests`, for each definition that both have a docstring for.
pub(super) fn compose(code: &[u8], tests: &[u8]) -> Option<Vec<u8>> {
    let has_examples = |source: &[u8]| source.windows(3).any(|window| window == b">>>");
    if !has_examples(code) && !has_examples(tests) {
        return None;
    }
    let frozen = docstrings(tests)?;
    let differing = docstrings(code)?.into_iter().filter_map(|(name, own)| {
        let frozen = &tests[frozen.get(&name)?.clone()];
        (examples(&code[own.clone()]) != examples(frozen)).then(|| (own, frozen.to_vec()))
    });
    syntax::splice(code, differing.collect())
}

/// Each prompt with the lines that follow it, up to a blank one.
fn examples(docstring: &[u8]) -> Vec<String> {
    let mut inside = false;
    let text = String::from_utf8_lossy(docstring);
    let lines = text.lines().map(str::trim).filter(|line| {
        inside = line.contains(">>>") || inside && !line.is_empty();
        inside
    });
    lines.map(Into::into).collect()
}

fn docstrings(source: &[u8]) -> Option<BTreeMap<String, Range<usize>>> {
    fn collect(body: Node<'_>, name: &str, source: &[u8], depth: usize, found: &mut BTreeMap<String, Range<usize>>) {
        let statements = children(body);
        let first = statements.iter().find(|statement| statement.kind() != "comment");
        if let Some(string) = first.and_then(|first| first.named_child(0)).filter(|first| first.kind() == "string") {
            found.insert(name.into(), string.byte_range());
        }
        for statement in statements.into_iter().filter(|_| depth < DEPTH_MAX) {
            let definition = statement.child_by_field_name("definition").unwrap_or(statement);
            if let Some((inner, body)) =
                definition.child_by_field_name("name").zip(definition.child_by_field_name("body"))
            {
                collect(body, &format!("{name}.{}", syntax::text(inner, source)), source, depth + 1, found);
            }
        }
    }
    let mut found = BTreeMap::new();
    collect(syntax::parse(tree_sitter_python::LANGUAGE, source)?.root_node(), "", source, 0, &mut found);
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::compose;

    #[test]
    fn examples_are_frozen_and_prose_is_free() {
        let source = |prose: &str, expected: u32, body: u32| {
            format!("class A:\n    @x\n    def f():\n        '''{prose}\n\n        >>> f()\n        {expected}\n        '''\n        return {body}\n").into_bytes()
        };
        assert_eq!(compose(&source("Old", 2, 2), &source("Old", 1, 0)), Some(source("Old", 1, 2)));
        assert_eq!(compose(&source("New", 1, 1), &source("Old", 1, 0)), None);
    }
}
