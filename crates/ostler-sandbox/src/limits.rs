//! Limits on one sandbox, which its init process enforces. They need no cgroup, and hold for root too.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal, getrlimit, setrlimit};

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// Adding up a large tree takes a while, so it is done rarely, and only once the whole disk has filled by that much.
const MEASURE_DISK_EVERY: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// The memory of all its processes together, files apart.
    pub memory_mib: u64,
    pub processes: u64,
    /// What it may add to its checkout, home and temporary folder.
    pub disk_mib: u64,
}

impl Default for Limits {
    fn default() -> Self {
        let installed_kib = field(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), "MemTotal:");
        Self { memory_mib: (installed_kib * 3 / 4 / 1024).max(1024), processes: 4096, disk_mib: 50 << 10 }
    }
}

fn field(status: &str, name: &str) -> u64 {
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

impl Limits {
    /// The kernel's own limits stop what grows faster than [`Self::watch`] looks.
    pub(crate) fn impose(&self, is_contained: bool) -> io::Result<()> {
        // In a container with no namespace of users, all of the user's processes on the host would count.
        let tasks = if is_contained && !rustix::process::getuid().is_root() { u64::MAX - 1 } else { self.tasks() };
        for (resource, wanted) in [(Resource::Nproc, tasks), (Resource::Core, 0)] {
            let limit = Some(getrlimit(resource).maximum.map_or(wanted, |most| most.min(wanted)));
            setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
        }
        // So that nothing inside can stop the watch with a debugger.
        Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
    }

    /// Processes and threads together.
    pub(crate) fn tasks(&self) -> u64 {
        self.processes.saturating_mul(4)
    }

    /// Ends this process, and so the sandbox, when a limit is passed.
    pub(crate) fn watch(self, to_stdout: bool) {
        let free_mib = || rustix::fs::statvfs(".").map_or(0, |disk| (disk.f_bavail * disk.f_frsize) >> 20);
        let (free_at_start, started) = (free_mib(), std::time::SystemTime::now());
        std::thread::spawn(move || {
            let mut measured: Option<Instant> = None;
            let passed = loop {
                std::thread::sleep(LOOK_EVERY);
                let (processes, memory_mib) = census();
                if processes > self.processes {
                    break format!("{} processes (`processes`", self.processes);
                }
                if memory_mib > self.memory_mib {
                    break format!("{} MiB of memory (`memory_mib`", self.memory_mib);
                }
                if free_at_start.saturating_sub(free_mib()) > self.disk_mib
                    && measured.is_none_or(|last| last.elapsed() > MEASURE_DISK_EVERY)
                {
                    if written_mib(started) > self.disk_mib {
                        break format!("{} MiB of disk (`disk_mib`", self.disk_mib);
                    }
                    measured = Some(Instant::now());
                }
            };
            let words = format!("\nostler: the sandbox passed its limit of {passed} under [sandbox] in config.toml)\n");
            let _ = if to_stdout {
                io::stdout().write_all(words.as_bytes())
            } else {
                io::stderr().write_all(words.as_bytes())
            };
            std::process::exit(128 + Signal::KILL.as_raw());
        });
    }
}

fn census() -> (u64, u64) {
    let processes = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit());
    let statuses = processes.filter_map(|process| fs::read_to_string(process.path().join("status")).ok());
    let (count, kib) = statuses.fold((0, 0), |(count, kib), status| {
        (count + 1, kib + field(&status, "RssAnon:") + field(&status, "RssShmem:"))
    });
    (count, kib >> 10)
}

fn written_mib(since: std::time::SystemTime) -> u64 {
    let since = since.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64);
    let mut places: Vec<PathBuf> = std::env::current_dir()
        .into_iter()
        .chain(std::env::home_dir())
        .chain(["/tmp".into(), "/ostler/exchange".into()])
        .collect();
    places.sort();
    places.dedup_by(|inner, outer| inner.starts_with(outer));
    let files = places.iter().flat_map(walkdir::WalkDir::new).flatten().filter_map(|entry| entry.metadata().ok());
    files.filter(|file| file.ctime() >= since).map(|file| file.blocks() * 512).sum::<u64>() >> 20
}
