//! What a setup step left behind, and which trees it is good for.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ostler_sandbox::remove_tree;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT, utimensat};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::project::Files;
use crate::{Result, Workspace, file_name};

/// Kept under `root/tree` and `root/home`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layers {
    pub root: PathBuf,
    pub in_tree: Vec<PathBuf>,
    pub in_home: Vec<PathBuf>,
    pub inputs: Inputs,
    inputs_digest: String,
}

/// The tracked files that the step read, and the folders that it listed. It may have built something from them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Inputs {
    files: BTreeSet<String>,
    folders: BTreeSet<String>,
}

impl Inputs {
    pub fn digest(&self, files: &Files) -> String {
        let is_in = |set: &BTreeSet<String>, path: &Path| set.contains(&*path.to_string_lossy());
        let read = files.iter().filter(|(path, _)| is_in(&self.files, path)).map(|(path, entry)| (path, &entry.id));
        let names = files.keys().flat_map(|path| path.ancestors());
        let listed = names.filter(|path| path.parent().is_some_and(|folder| is_in(&self.folders, folder)));
        ostler_git::digest(format!("{:?}", (Vec::from_iter(read), BTreeSet::from_iter(listed))))
    }
}

/// Finds a step's inputs by their access times. Where the file system keeps none, everything counts as read.
pub(crate) struct ReadWatch<'a> {
    checkout: &'a Path,
    files: &'a Files,
    folders: BTreeSet<&'a Path>,
    is_reliable: bool,
}

impl<'a> ReadWatch<'a> {
    pub fn start(checkout: &'a Path, files: &'a Files) -> Result<Self> {
        let never = Timestamps {
            last_access: Timespec::default(),
            last_modification: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        };
        let reset = |path: &Path| {
            utimensat(CWD, checkout.join(path), &never, AtFlags::SYMLINK_NOFOLLOW).map_err(std::io::Error::from)
        };
        let folders: BTreeSet<&Path> = files.keys().flat_map(|path| path.ancestors().skip(1)).collect();
        let (mut watch, probe) = (Self { checkout, files, folders, is_reliable: true }, Path::new(".git/HEAD"));
        reset(probe).and_then(|()| fs::read(checkout.join(probe)))?;
        watch.is_reliable = watch.was_read(probe);
        files.keys().map(PathBuf::as_path).chain(watch.folders.iter().copied()).try_for_each(reset)?;
        Ok(watch)
    }

    fn was_read(&self, path: &Path) -> bool {
        !self.is_reliable || !self.checkout.join(path).symlink_metadata().is_ok_and(|found| found.atime() == 0)
    }

    pub fn finish(self) -> Inputs {
        let read = |path: &Path| self.was_read(path).then(|| path.to_string_lossy().into_owned());
        Inputs {
            files: self.files.keys().filter_map(|path| read(path)).collect(),
            folders: self.folders.iter().copied().filter_map(read).collect(),
        }
    }
}

impl Layers {
    pub fn load(root: &Path) -> Option<Self> {
        // The sweep goes by this time.
        fs::File::open(root).and_then(|folder| folder.set_modified(std::time::SystemTime::now())).ok()?;
        Some(Self { root: root.into(), ..serde_json::from_slice(&fs::read(root.join("layers.json")).ok()?).ok()? })
    }

    /// Whether the step would have read the same in a tree with these files.
    pub fn suit(&self, files: &Files) -> bool {
        self.inputs.digest(files) == self.inputs_digest
    }

    /// Moves what the step left out of its workspace. The index is written last, so a cut-short move is never used.
    pub async fn take(workspace: &Workspace, root: &Path, mut inputs: Inputs, files: &Files) -> Result<Self> {
        remove_tree(root)?;
        let (tree, home) = (root.join("tree"), root.join("home"));
        fs::create_dir_all(&tree)?;
        fs::rename(workspace.scratch.home(), &home)?;
        let mut in_tree = workspace.checkout.untracked().await?;
        in_tree
            .retain(|path| file_name(path) != "__pycache__" && holds_anything(&workspace.checkout.path().join(path)));
        for path in &in_tree {
            fs::create_dir_all(tree.join(path).parent().unwrap_or(&tree))?;
            fs::rename(workspace.checkout.path().join(path), tree.join(path))?;
        }
        let entries = fs::read_dir(&home)?.flatten().filter(|entry| holds_anything(&entry.path()));
        let in_home = entries.map(|entry| entry.file_name().into()).collect();
        // Package managers look through folders as a matter of course. A new file there changes nothing that they install.
        if in_tree.iter().all(|path| {
            matches!(file_name(path), "node_modules" | ".venv" | "Cargo.lock") || file_name(path).ends_with(".egg-info")
        }) {
            inputs.folders.clear();
        }
        let layers = Self { root: root.into(), in_tree, in_home, inputs_digest: inputs.digest(files), inputs };
        fs::write(root.join("layers.json"), serde_json::to_vec(&layers).map_err(std::io::Error::other)?)?;
        Ok(layers)
    }
}

/// False for the bare mount points that a sandbox leaves behind.
fn holds_anything(path: &Path) -> bool {
    WalkDir::new(path).follow_root_links(false).into_iter().flatten().any(|entry| !entry.file_type().is_dir())
}

pub(crate) fn is_real_folder(root: &Path, relative: &Path) -> bool {
    relative.ancestors().all(|folder| root.join(folder).symlink_metadata().is_ok_and(|found| found.is_dir()))
}
