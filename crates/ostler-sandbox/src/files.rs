//! Files that a sandbox can write, and safe ways for the host to touch them.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// The private folders of one sandbox, removed when this is dropped.
#[derive(Debug)]
pub struct Scratch {
    root: PathBuf,
    lasts: bool,
}

impl Scratch {
    pub fn new(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        let scratch = Self { root: tempfile::Builder::new().prefix("s").tempdir_in(parent)?.keep(), lasts: false };
        [scratch.home(), scratch.temp(), scratch.exchange()].iter().try_for_each(fs::create_dir)?;
        Ok(scratch)
    }

    /// One that may hold work, and so stays, even past a crash, until [`Self::discard`]. It may exist already.
    pub fn lasting(root: PathBuf) -> io::Result<Self> {
        let scratch = Self { root, lasts: true };
        [scratch.home(), scratch.temp(), scratch.exchange()].iter().try_for_each(fs::create_dir_all)?;
        Ok(scratch)
    }

    pub fn discard(self) -> io::Result<()> {
        remove_tree(&self.root)
    }

    pub fn home(&self) -> PathBuf {
        self.own("home")
    }

    pub fn temp(&self) -> PathBuf {
        self.own("tmp")
    }

    /// For files that the host and the program pass each other.
    pub fn exchange(&self) -> PathBuf {
        self.own("exchange")
    }

    /// A path that the program cannot reach unless it is mounted.
    pub fn own(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub(crate) async fn copy_of(&self, folder: &Path) -> io::Result<PathBuf> {
        let copy = self.fresh_folder("copy-")?;
        copy_tree(folder, &copy).await.map(|()| copy)
    }

    pub(crate) fn fresh_folder(&self, prefix: &str) -> io::Result<PathBuf> {
        let folder = tempfile::Builder::new().prefix(prefix).tempdir_in(&self.root)?.keep();
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        Ok(folder)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.lasts {
            return;
        }
        let root = self.root.clone();
        // A build cache can take seconds to remove. What a dying daemon leaves is swept at the next start.
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(move || remove_tree(&root))),
            Err(_) => drop(remove_tree(&root)),
        }
    }
}

/// Removes a folder, even one whose parts were made read-only.
pub fn remove_tree(folder: &Path) -> io::Result<()> {
    fn unlock(folder: &Path) -> io::Result<()> {
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        let mut entries = fs::read_dir(folder)?.flatten();
        entries.try_for_each(|entry| if entry.file_type()?.is_dir() { unlock(&entry.path()) } else { Ok(()) })
    }
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(_) => unlock(folder).and_then(|()| fs::remove_dir_all(folder)),
        removed => removed,
    }
}

/// Copies what `from` holds into the folder `to`. Links stay links.
pub async fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    let mut copy = tokio::process::Command::new("cp");
    let output = copy.args(["-RPpT", "--remove-destination", "--reflink=auto"]).args([from, to]).output().await?;
    output.status.success().then_some(()).ok_or_else(|| io::Error::other(String::from_utf8_lossy(&output.stderr)))
}

/// Opens a regular file. A link would reach outside the sandbox's view, and a pipe would never end.
pub fn open_untrusted(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    file.metadata()?.is_file().then_some(file).ok_or_else(|| io::Error::other("not a regular file"))
}

/// The start of a file that a sandbox wrote, as text.
pub fn read_untrusted(path: &Path, bytes_max: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    open_untrusted(path)?.take(bytes_max).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Puts a file into an untrusted tree, replacing whatever is in its way, and following no link.
pub fn write_within(root: &Path, relative: &Path, content: &mut impl Read, mode: u32) -> io::Result<()> {
    let mut path = root.to_owned();
    for name in relative.parent().into_iter().flatten() {
        path.push(name);
        if !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let _ = fs::remove_file(&path);
            fs::create_dir(&path)?;
        }
    }
    let path = root.join(relative);
    fs::remove_file(&path).or_else(|_| remove_tree(&path))?;
    let mut file = File::create_new(path)?;
    io::copy(content, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode & 0o777))
}

/// A name for `socket` that fits a socket address however deep its folder lies. It holds while the file stays open.
pub fn short_socket_path(socket: &Path) -> io::Result<(File, PathBuf)> {
    let folder = File::open(socket.parent().unwrap_or(socket))?;
    let path =
        Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(socket.file_name().unwrap_or_default());
    Ok((folder, path))
}
