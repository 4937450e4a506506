//! Removes from a kept checkout whatever was written since it was handed out.
//!
//! It goes by each file's change time, which no unprivileged process can set. Git's own test can be fooled within a
//! second, and git never looks inside a `.git` entry.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

pub(crate) fn changed_at(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

pub(crate) fn scrub(folder: &Path, since: (i64, i64)) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        let touched = changed_at(&metadata) >= since;
        if !metadata.is_dir() {
            if touched || entry.file_name() == ".git" {
                fs::remove_file(entry.path())?;
            }
            continue;
        }
        if touched && metadata.mode() & 0o7777 != 0o755 {
            fs::set_permissions(entry.path(), Permissions::from_mode(0o755))?;
        }
        let is_git_dir = entry.file_name() == ".git";
        scrub(&entry.path(), if is_git_dir { (i64::MIN, 0) } else { since })?;
        if touched || is_git_dir {
            // Fails, rightly, when tracked files are left in it.
            let _ = fs::remove_dir(entry.path());
        }
    }
    Ok(())
}
