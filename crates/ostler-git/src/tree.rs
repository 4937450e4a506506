//! Reads and composes trees, with no checkout.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::command::{fields, path};
use crate::{Mirror, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub mode: String,
    pub id: String,
}

impl Entry {
    pub fn is_submodule(&self) -> bool {
        self.mode == "160000"
    }

    pub fn is_file(&self) -> bool {
        self.mode.starts_with("100")
    }

    fn parse(mode: &str, id: &str) -> Option<Self> {
        (mode != "000000").then(|| Self { mode: mode.into(), id: id.into() })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub path: PathBuf,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
}

impl Mirror {
    pub async fn files(&self, tree: &str) -> Result<BTreeMap<PathBuf, Entry>> {
        let listed = self.git().args(["ls-tree", "-r", "-z", tree]).remembered().await?;
        let parse = |line: &[u8]| {
            let (head, name) = line.split_at(line.iter().position(|&byte| byte == b'\t')?);
            let mut words = std::str::from_utf8(head).ok()?.split(' ');
            Some((path(&name[1..]), Entry::parse(words.next()?, words.nth(1)?)?))
        };
        Ok(fields(&listed).filter_map(parse).collect())
    }

    pub async fn changes(&self, from: &str, to: &str) -> Result<Vec<Change>> {
        if from == to {
            return Ok(Vec::new());
        }
        let listed = self.git().args(["diff-tree", "-r", "-z", "--no-renames", from, to]).remembered().await?;
        let parse = |pair: &[&[u8]]| {
            let words: Vec<&str> = std::str::from_utf8(&pair[0][1..]).ok()?.split(' ').collect();
            let (before, after) = (Entry::parse(words[0], words[2]), Entry::parse(words[1], words[3]));
            Some(Change { path: path(pair[1]), before, after })
        };
        Ok(fields(&listed).collect::<Vec<_>>().chunks_exact(2).filter_map(parse).collect())
    }

    /// The files that moved between two trees, each as its old path and its new one.
    pub async fn renames(&self, from: &str, to: &str) -> Result<Vec<(PathBuf, PathBuf)>> {
        let query = ["diff-tree", "-r", "-z", "-M", "--diff-filter=R", "--name-status", from, to];
        let listed = self.git().args(query).paths().await?;
        Ok(listed.chunks_exact(3).map(|row| (row[1].clone(), row[2].clone())).collect())
    }

    pub async fn read(&self, names: &[impl AsRef<str>]) -> Result<Vec<Option<Vec<u8>>>> {
        crate::History::Copy(self).read(names).await
    }

    pub async fn write_blob(&self, content: Vec<u8>) -> Result<String> {
        self.git().args(["hash-object", "-w", "--stdin"]).input(content).line().await
    }

    /// `tree` with some paths replaced, or removed where the entry is `None`.
    pub async fn edit_tree(&self, tree: &str, edits: &[(&Path, Option<Entry>)]) -> Result<String> {
        let scratch = tempfile::tempdir_in(&self.root)?;
        let git = || self.git().env("GIT_INDEX_FILE", scratch.path().join("index"));
        let removed = Entry { mode: "0".into(), id: "0".repeat(tree.len()) };
        let line = |(path, entry): &(&Path, Option<Entry>)| {
            let Entry { mode, id } = entry.as_ref().unwrap_or(&removed);
            [format!("{mode} {id}\t").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat()
        };
        git().args(["read-tree", tree]).run().await?;
        let lines: Vec<u8> = edits.iter().flat_map(line).collect();
        git().args(["update-index", "--replace", "-z", "--index-info"]).input(lines).run().await?;
        git().args(["write-tree"]).line().await
    }

    /// The files of `tree` that have a line matching the extended regular expression `pattern`.
    pub async fn files_matching(&self, tree: &str, pattern: &str, globs: &[&str]) -> Result<Vec<PathBuf>> {
        let mut git = self.git().args(["grep", "-l", "-z", "-E", "-e", pattern, tree, "--"]).args(globs);
        let output = git.output().await?;
        match output.status.code() {
            Some(0 | 1) => Ok(fields(&output.stdout).map(|name| path(&name[tree.len() + 1..])).collect()),
            _ => Err(git.failure(&output)),
        }
    }
}
