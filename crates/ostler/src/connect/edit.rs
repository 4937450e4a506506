//! Adds Ostler's entries to a file's text, and takes them out, leaving all else as it is.

use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toml_edit::{DocumentMut, Item, Table, TableLike};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// In JSON, the value at this path.
    Key(Vec<String>, Value),
    /// In JSON, one element of the list at this path.
    Element(Vec<String>, Value),
    /// In TOML, keys of the table `mcp_servers.ostler`.
    McpTable(String),
    /// In a script, after its `#!` line.
    FirstLine(String),
    LastLine(String),
    Whole(String),
}

type Edited = Result<String, String>;

impl Entry {
    /// With `present` false, it takes the entry out.
    pub fn apply(&self, text: &str, present: bool) -> Edited {
        let (mark, text) = text.strip_prefix('\u{feff}').map_or(("", text), |rest| ("\u{feff}", rest));
        let edited = match self {
            Self::Key(path, _) | Self::Element(path, _) => {
                let root = CstRootNode::parse(text, &Default::default()).map_err(|error| error.to_string())?;
                self.in_object(&root.object_value_or_create().ok_or("it is not a JSON object")?, path, present)?;
                root.to_string()
            }
            Self::McpTable(table) => in_toml(text, table, present)?,
            Self::FirstLine(line) | Self::LastLine(line) if !present => text.replacen(&format!("{line}\n"), "", 1),
            Self::FirstLine(line) => {
                let (first, rest) =
                    if text.is_empty() { ("#!/bin/sh", "") } else { text.split_once('\n').unwrap_or((text, "")) };
                format!("{first}\n{line}\n{rest}")
            }
            Self::LastLine(line) => {
                format!("{text}{}{line}\n", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" })
            }
            Self::Whole(whole) if text == whole || text.is_empty() => if present { whole } else { "" }.into(),
            Self::Whole(_) if present => return Err("it holds something else".into()),
            Self::Whole(_) => text.into(),
        };
        Ok(format!("{mark}{edited}"))
    }

    /// Says whether the entry was there.
    fn in_object(&self, object: &CstObject, path: &[String], present: bool) -> Result<bool, String> {
        let (name, found) = (&path[0], object.get(&path[0]));
        let misshapen = || format!("`{name}` is not of the kind that the agent expects");
        if found.is_none() && !present {
            return Ok(false);
        }
        let (was_there, is_empty) = match (self, &path[1..]) {
            (Self::Key(_, value), []) => {
                let is_ours = found
                    .as_ref()
                    .map(|found| found.value().and_then(|node| node.to_serde_value()).as_ref() == Some(value));
                match is_ours {
                    None => drop(object.append(name, input(value))),
                    Some(false) if present => return Err(format!("it already has an entry `{name}`")),
                    Some(_) => {}
                }
                (is_ours == Some(true), true)
            }
            (Self::Element(_, value), []) => {
                let list = object.array_value_or_create(name).ok_or_else(misshapen)?;
                let ours = list.elements().into_iter().find(|node| node.to_serde_value().as_ref() == Some(value));
                let was_there = ours.is_some();
                match ours {
                    None if present => drop(list.append(input(value))),
                    Some(node) if !present => node.remove(),
                    _ => {}
                }
                (was_there, list.elements().is_empty())
            }
            (_, rest) => {
                let inner = object.object_value_or_create(name).ok_or_else(misshapen)?;
                (self.in_object(&inner, rest, present)?, inner.properties().is_empty())
            }
        };
        found.filter(|_| was_there && is_empty && !present).into_iter().for_each(|found| found.remove());
        Ok(was_there)
    }
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => CstInputValue::Bool(*value),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.iter().map(|(name, value)| (name.clone(), input(value))).collect())
        }
    }
}

fn in_toml(text: &str, keys: &str, present: bool) -> Edited {
    fn within<'t>(table: &'t mut dyn TableLike, name: &str) -> Result<&'t mut dyn TableLike, String> {
        let mut unnamed = Table::new();
        unnamed.set_implicit(true);
        table.entry(name).or_insert(Item::Table(unnamed)).as_table_like_mut().ok_or(format!("`{name}` is not a table"))
    }
    let parse = |text: &str| text.parse::<DocumentMut>().map_err(|error| error.to_string());
    let mut document = parse(text)?;
    let servers = within(document.as_table_mut(), "mcp_servers")?;
    let ours = within(servers, "ostler")?;
    for (name, value) in parse(keys)?.iter() {
        if !present {
            ours.remove(name);
        } else if ours.insert(name, value.clone()).is_some() {
            return Err("it already has an entry `ostler`".into());
        }
    }
    if ours.is_empty() {
        servers.remove("ostler");
    }
    let edited = document.to_string();
    Ok(if text.contains("\r\n") { edited.replace("\r\n", "\n").replace('\n', "\r\n") } else { edited })
}
