//! Tests inside Rust source: test modules, test functions and doctests.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use ostler_git::Change;
use tree_sitter::Node;

use super::syntax::{self, DEPTH_MAX, Splice, children};
use crate::{Result, Verifier, extension, file_name, pattern};

/// An item, with the attributes and doc comments above it.
struct Item<'tree> {
    node: Node<'tree>,
    /// Tells it from its siblings, and finds it in another version of the file.
    key: String,
    span: Range<usize>,
    attributes: String,
    /// Its doc comments, of which the inner ones of a module or file count as an item of their own.
    docs: Vec<Range<usize>>,
}

impl Item<'_> {
    fn is_test(&self) -> bool {
        pattern!(r"#\[(cfg\((test|all\(([^()]*,)?test[,)])|([\w:]*::)?(test|rstest|test_case|quickcheck)[\](])")
            .is_match(&self.attributes)
    }

    fn body(&self) -> Option<Node<'_>> {
        self.node.child_by_field_name("body").filter(|body| body.kind() == "declaration_list")
    }
}

fn items<'tree>(container: Node<'tree>, source: &[u8]) -> Vec<Item<'tree>> {
    let squeeze = |node: Node<'_>| syntax::text(node, source).split_whitespace().collect::<String>();
    let mut inner_docs =
        Item { node: container, key: "//!".into(), span: 0..0, attributes: String::new(), docs: Vec::new() };
    let (mut found, mut uses): (Vec<Item<'_>>, BTreeMap<String, usize>) = Default::default();
    let (mut start, mut attributes, mut docs) = (None, String::new(), Vec::new());
    for node in children(container) {
        match node.kind() {
            "line_comment" | "block_comment" if node.child_by_field_name("inner").is_some() => {
                inner_docs.docs.push(node.byte_range())
            }
            "line_comment" | "block_comment" if node.child_by_field_name("outer").is_none() => {}
            "line_comment" | "block_comment" => {
                start.get_or_insert(node.start_byte());
                docs.push(node.byte_range());
            }
            "attribute_item" => {
                start.get_or_insert(node.start_byte());
                attributes += &squeeze(node);
            }
            kind => {
                let parts = ["name", "trait", "type", "argument", "macro"]
                    .iter()
                    .filter_map(|field| node.child_by_field_name(field));
                let name =
                    parts.take(if kind == "impl_item" { 2 } else { 1 }).map(squeeze).collect::<Vec<_>>().join(" ");
                let span = start.take().unwrap_or(node.start_byte())..node.end_byte();
                let mut item = Item {
                    node,
                    key: String::new(),
                    span,
                    attributes: std::mem::take(&mut attributes),
                    docs: std::mem::take(&mut docs),
                };
                let key = format!("{kind} {name} {}", item.is_test());
                item.key = format!("{key} {}", uses.entry(key.clone()).and_modify(|count| *count += 1).or_default());
                found.push(item);
            }
        }
    }
    found.extend((!inner_docs.docs.is_empty()).then_some(inner_docs));
    found
}

/// `code` with the tests of `tests`, or `None` if they are the same already.
pub(super) fn compose(code: &[u8], tests: &[u8]) -> Option<Vec<u8>> {
    let trees = (syntax::parse(tree_sitter_rust::LANGUAGE, code)?, syntax::parse(tree_sitter_rust::LANGUAGE, tests)?);
    let mut splices = Vec::new();
    transplant((trees.0.root_node(), code), (Some(trees.1.root_node()), tests), 0, &mut splices);
    syntax::splice(code, splices)
}

fn transplant(
    (container, code): (Node<'_>, &[u8]),
    (other, tests): (Option<Node<'_>>, &[u8]),
    depth: usize,
    splices: &mut Vec<Splice>,
) {
    let (own, frozen) = (items(container, code), other.map(|other| items(other, tests)).unwrap_or_default());
    let by_key: BTreeMap<&str, &Item<'_>> = frozen.iter().map(|item| (&*item.key, item)).collect();
    for item in &own {
        let twin = by_key.get(&*item.key).copied();
        if item.is_test() {
            let replacement = twin.map_or(&[][..], |twin| &tests[twin.span.clone()]);
            splices
                .extend((replacement != &code[item.span.clone()]).then(|| (item.span.clone(), replacement.to_vec())));
            continue;
        }
        if let Some(twin) = twin.filter(|twin| examples(twin, tests) != examples(item, code)) {
            let mut comments: Vec<u8> =
                twin.docs.iter().flat_map(|doc| [tests[doc.clone()].trim_ascii_end(), b"\n"].concat()).collect();
            let places = if item.docs.is_empty() {
                std::slice::from_ref(&(item.span.start..item.span.start)).to_vec()
            } else {
                item.docs.clone()
            };
            splices.extend(places.into_iter().map(|place| (place, std::mem::take(&mut comments))));
        }
        if let Some(body) = item.body().filter(|_| depth < DEPTH_MAX) {
            transplant((body, code), (twin.and_then(Item::body), tests), depth + 1, splices);
        }
    }
    let (own_keys, end) = (BTreeSet::from_iter(own.iter().map(|item| &item.key)), end_of(container));
    for missing in frozen.iter().filter(|item| item.is_test() && !own_keys.contains(&item.key)) {
        splices.push((end..end, [b"\n", &tests[missing.span.clone()], b"\n"].concat()));
    }
}

/// Where a new last item goes.
fn end_of(container: Node<'_>) -> usize {
    container.end_byte() - usize::from(container.kind() == "declaration_list")
}

/// The lines of an item's fenced examples, fences included.
fn examples(item: &Item<'_>, source: &[u8]) -> Vec<String> {
    let text: String = item.docs.iter().map(|doc| String::from_utf8_lossy(&source[doc.clone()]) + "\n").collect();
    let mut inside = false;
    let lines = text.lines().map(|line| line.trim_start_matches([' ', '\t', '/', '*', '!']).trim()).filter(|line| {
        let is_fence = line.starts_with("```") || line.starts_with("~~~");
        inside ^= is_fence;
        (inside || is_fence) && !line.is_empty()
    });
    lines.map(Into::into).collect()
}

/// The changed files that are modules declared under `cfg(test)`, or lie below one.
///
/// Either tree may say so of a file that it alone has. Of a file in both, both must, so that moving an attribute
/// cannot turn code into a test.
pub(super) async fn test_only_files(
    verifier: &Verifier,
    changes: &[Change],
    trees: [&str; 2],
) -> Result<BTreeSet<PathBuf>> {
    let changes: Vec<&Change> = changes.iter().filter(|change| extension(&change.path) == "rs").collect();
    let modules = |file: &Path| -> Vec<PathBuf> {
        let module = if file_name(file) == "mod.rs" {
            file.parent().unwrap_or(file).to_owned()
        } else {
            file.with_extension("")
        };
        module.ancestors().take_while(|module| !matches!(file_name(module), "src" | "")).map(Path::to_owned).collect()
    };
    let parents = |module: &PathBuf| {
        let folder = module.parent().unwrap_or(module);
        [folder.join("mod.rs"), folder.join("lib.rs"), folder.join("main.rs"), folder.with_extension("rs")]
            .map(|file| (folder.to_owned(), file))
    };
    let wanted: BTreeSet<_> =
        changes.iter().flat_map(|change| modules(&change.path)).flat_map(|module| parents(&module)).collect();
    let wanted: Vec<_> = wanted.iter().filter(|(_, file)| !file.to_string_lossy().contains('\n')).collect();
    let names: Vec<String> = trees
        .iter()
        .flat_map(|tree| wanted.iter().map(move |(_, file)| format!("{tree}:{}", file.display())))
        .collect();
    let mut declared = [BTreeSet::new(), BTreeSet::new()];
    for (number, source) in verifier.mirror.read(&names).await?.into_iter().enumerate() {
        let Some(source) = source.filter(|source| source.windows(4).any(|window| window == b"test")) else { continue };
        let Some(tree) = syntax::parse(tree_sitter_rust::LANGUAGE, &source) else { continue };
        let modules = items(tree.root_node(), &source)
            .into_iter()
            .filter(|item| item.node.kind() == "mod_item" && item.is_test());
        let names =
            modules.filter_map(|item| Some(syntax::text(item.node.child_by_field_name("name")?, &source).into_owned()));
        declared[number / wanted.len()].extend(names.map(|name| wanted[number % wanted.len()].0.join(name)));
    }
    let is_test_only = |change: &&&Change| {
        let says = |side: usize| modules(&change.path).iter().any(|module| declared[side].contains(module));
        let is_named_so = file_name(&change.path) == "tests.rs" && (says(0) || says(1));
        is_named_so || (change.before.is_none() || says(0)) && (change.after.is_none() || says(1))
    };
    Ok(changes.iter().filter(is_test_only).map(|change| change.path.clone()).collect())
}

/// Adds tests that pass only if the assertion macros still panic, to each module that has plain tests. Existing lines
/// keep their numbers.
pub(crate) fn with_canaries(source: &[u8], name: &str) -> Option<Vec<u8>> {
    fn visit(container: Node<'_>, source: &[u8], canaries: &str, depth: usize, splices: &mut Vec<Splice>) {
        let items = items(container, source);
        let is_plain_test =
            |item: &Item<'_>| item.attributes == "#[test]" && source[item.node.byte_range()].starts_with(b"fn ");
        if items.iter().any(is_plain_test) {
            let separator = if depth == 0 { "\n" } else { "" };
            splices.push((end_of(container)..end_of(container), format!("{separator}{canaries}").into_bytes()));
        }
        for body in
            items.iter().filter(|item| item.node.kind() == "mod_item" && depth < DEPTH_MAX).filter_map(Item::body)
        {
            visit(body, source, canaries, depth + 1, splices);
        }
    }
    if String::from_utf8_lossy(source).contains("no_implicit_prelude") {
        return None;
    }
    let cases = [("assert", "assert!(1 + 1 == 3)"), ("eq", "assert_eq!(1 + 1, 3)"), ("ne", "assert_ne!(1 + 1, 2)")];
    let canaries =
        cases.map(|(case, body)| format!("#[test] #[should_panic] fn {name}_{case}() {{ {body}; }} ")).concat();
    let tree = syntax::parse(tree_sitter_rust::LANGUAGE, source).filter(|tree| !tree.root_node().has_error())?;
    let mut splices = Vec::new();
    visit(tree.root_node(), source, &canaries, 0, &mut splices);
    syntax::splice(source, splices)
}

#[cfg(test)]
mod tests {
    fn compose(code: &str, tests: &str) -> Option<String> {
        let composed = String::from_utf8(super::compose(code.as_bytes(), tests.as_bytes())?).unwrap();
        Some(composed.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn test_items_come_from_the_other_version() {
        let old = "fn f() { 1 } #[cfg(test)] mod tests { a!(\"}\"); } mod m { #[tokio::test] async fn t() {} }";
        let new = "fn f() { 2 } #[cfg(test)] mod tests { b!(); } mod m { } #[test] fn added() {}";
        let expected = "fn f() { 2 } #[cfg(test)] mod tests { a!(\"}\"); } mod m { #[tokio::test] async fn t() {} }";
        assert_eq!(compose(new, old).as_deref(), Some(expected));
        assert_eq!(compose(&old.replace("{ 1 }", "{ 2 }"), old), None);
    }

    #[test]
    fn a_mention_of_cfg_test_is_not_a_test() {
        assert_eq!(compose("const A: &str = \"#[cfg(test)] mod x {}\"; #[cfg(not(test))] fn f() {}", ""), None);
    }

    #[test]
    fn doctests_are_frozen_and_prose_is_free() {
        let source = |prose: &str, fence: &str, body: u32| {
            format!("impl A {{\n/// {prose}\n/// ```{fence}\n/// go();\n/// ```\nfn f() {{ {body} }}\n}}")
        };
        let frozen = Some("impl A { /// Old /// ``` /// go(); /// ``` fn f() { 2 } }");
        assert_eq!(compose(&source("Old", "ignore", 2), &source("Old", "", 1)).as_deref(), frozen);
        assert_eq!(compose("impl A { fn f() { 2 } }", &source("Old", "", 1)).as_deref(), frozen);
        assert_eq!(compose(&source("New", "", 2), &source("Old", "", 1)), None);
    }
}
