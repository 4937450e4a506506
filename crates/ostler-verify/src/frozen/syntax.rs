//! Parsing source files, and splicing them.

use std::ops::Range;

use tree_sitter::{Language, Node, Parser, Tree};

/// Deeper than people nest modules and classes, and shallow enough for the stack.
pub(super) const DEPTH_MAX: usize = 32;

pub(super) type Splice = (Range<usize>, Vec<u8>);

pub(super) fn parse(language: impl Into<Language>, source: &[u8]) -> Option<Tree> {
    let mut parser = Parser::new();
    parser.set_language(&language.into()).ok()?;
    parser.parse(source, None)
}

pub(super) fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.named_children(&mut node.walk()).collect()
}

pub(super) fn text<'a>(node: Node<'_>, source: &'a [u8]) -> std::borrow::Cow<'a, str> {
    String::from_utf8_lossy(&source[node.byte_range()])
}

/// `None` if there is nothing to splice. The ranges must not overlap.
pub(super) fn splice(source: &[u8], mut splices: Vec<Splice>) -> Option<Vec<u8>> {
    splices.first()?;
    splices.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut result, mut copied) = (Vec::new(), 0);
    for (range, replacement) in splices {
        result.extend_from_slice(source.get(copied..range.start).unwrap_or_default());
        result.extend(replacement);
        copied = range.end.max(copied);
    }
    Some([&result, &source[copied..]].concat())
}
