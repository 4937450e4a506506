//! Agents' processes, as the kernel lists them.

struct Process {
    name: String,
    parent: u32,
    started: u64,
}

/// `None` once it has ended, even if nobody has collected it yet.
fn look_up(pid: u32) -> Option<Process> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    let process =
        Process { name: name.into(), parent: fields.get(1)?.parse().ok()?, started: fields.get(19)?.parse().ok()? };
    (fields[0] != "Z").then_some(process)
}

fn command_line(pid: u32) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()
}

/// `pid` and its ancestors, each with its start, which tells it from a later process of that number.
pub(super) fn lineage(pid: u32) -> impl Iterator<Item = (u32, u64)> {
    let found = |pid| Some((pid, look_up(pid)?));
    std::iter::successors(found(pid), move |(_, process)| found(process.parent))
        .map(|(pid, process)| (pid, process.started))
}

/// Tells an agent from a person's shell or script that has called its hook.
pub(super) fn is_named(pid: u32, name: &str) -> bool {
    let arguments = command_line(pid);
    // The program, or the script that an interpreter runs.
    let words = arguments.split(|byte| *byte == 0).filter(|word| !word.starts_with(b"-")).take(2);
    words.flat_map(|word| word.split(|byte| b"/.- ".contains(byte)).rev().take(4)).any(|part| part == name.as_bytes())
}

/// The program that started this one, past any shell that it used for that.
pub fn agent_process() -> Option<(u32, u64)> {
    let is_go_between = |pid: u32| {
        let arguments = command_line(pid);
        let has_command = arguments
            .split(|byte| *byte == 0)
            .skip(1)
            .take(2)
            .any(|flag| flag.starts_with(b"-") && flag.ends_with(b"c"));
        has_command && look_up(pid).is_some_and(|process| process.name.ends_with("sh"))
    };
    lineage(std::os::unix::process::parent_id()).find(|(pid, _)| !is_go_between(*pid))
}
