//! Connects the agents that people start themselves, and puts everything back.

mod edit;
mod plan;

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use edit::Entry;
use ostler_agents::hooks::TEST_EVENT;
use ostler_engine::{Caller, Problem, Result};
use ostler_git::UserRepo;
use plan::Program;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client::Client;
use crate::places::{CONFIG_VARIABLE, Places};

#[derive(Serialize)]
pub struct Connection {
    pub agent: String,
    pub connected: bool,
    pub files: Vec<PathBuf>,
    pub notes: Vec<String>,
}

/// What has been done to one repository.
#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    /// Each worktree with an agent that is connected in it.
    agents: Vec<(PathBuf, String)>,
    files: BTreeMap<PathBuf, Touched>,
    folders: Vec<PathBuf>,
    /// The tracked files whose changes git was told to skip.
    hidden: Vec<PathBuf>,
    /// Where the repository was when this was written.
    top: PathBuf,
}

impl Ledger {
    /// Follows a repository that has been moved or copied.
    fn at(self, top: &Path) -> Self {
        let moved = |path: &PathBuf| {
            path.strip_prefix(&self.top)
                .map_or(path.clone(), |rest| top.components().chain(rest.components()).collect())
        };
        Self {
            agents: self.agents.iter().map(|(worktree, agent)| (moved(worktree), agent.clone())).collect(),
            folders: self.folders.iter().map(moved).collect(),
            hidden: self.hidden.iter().map(moved).collect(),
            files: self.files.into_iter().map(|(file, touched)| (moved(&file), touched)).collect(),
            top: top.into(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Touched {
    before: Option<String>,
    after: String,
    entries: Vec<Entry>,
}

pub async fn connect(places: &Places, client: &mut Client, agent: &str) -> Result<Connection> {
    client.ensure_daemon().await?;
    let (connection, program) = (settle(places, &client.caller, agent, true).await?, program(places)?);
    let (word, mut hook) = (fastrand::u64(..).to_string(), Command::new("sh"));
    let line =
        format!("echo '{}' | {}", json!({"hook_event_name": TEST_EVENT, "session_id": word}), program.hook(agent, ""));
    let has_come_back = hook.args(["-c", &line]).env_clear().output()?.stdout == word.as_bytes();
    let lost = || {
        Problem::refused("the hooks are installed, but a test event did not reach the daemon")
            .hint("Run `ostler doctor`.")
    };
    has_come_back.then_some(connection).ok_or_else(lost)
}

pub async fn disconnect(places: &Places, caller: &Caller, agent: &str) -> Result<Connection> {
    settle(places, caller, agent, false).await
}

fn program(places: &Places) -> Result<Program> {
    let (home, config) = (places.home.display(), places.config_file.display());
    let program = std::env::current_exe()?.display().to_string();
    Ok(Program(vec![
        "/usr/bin/env".into(),
        format!("OSTLER_HOME={home}"),
        format!("{CONFIG_VARIABLE}={config}"),
        program,
    ]))
}

/// Brings every file in line with the agents that are now connected. It writes nothing unless it can write all.
async fn settle(places: &Places, caller: &Caller, agent: &str, connected: bool) -> Result<Connection> {
    let repo = UserRepo::discover(&caller.directory, &caller.environment).await?;
    let turn = std::fs::File::open(&repo.git_dir)?;
    turn.lock()?;
    let ledger_file = repo.git_dir.join("ostler-connected.json");
    let ledger: Ledger = read(&ledger_file)?.map_or(Ok(Ledger::default()), |text| serde_json::from_str(&text))?;
    let mut ledger = ledger.at(repo.git_dir.parent().unwrap_or(&repo.git_dir));
    let this = (repo.worktree.clone(), agent.to_owned());
    ledger.agents.retain(|other| *other != this && other.0.exists());
    ledger.agents.extend(connected.then_some(this));
    ledger.agents.sort();

    let (program, mut notes) = (program(places)?, Vec::new());
    let mut wanted = wanted(&repo, &ledger, &program, &mut notes).await?;
    for file in ledger.files.keys() {
        wanted.entry(file.clone()).or_default();
    }
    let (mut writes, mut files) = (Vec::new(), Vec::new());
    for (file, entries) in wanted {
        let unusable = |why: String| {
            Problem::usage(format!("{} cannot be changed: {why}", file.display())).hint("Nothing was changed.")
        };
        let apply = |text: String, entries: &[Entry], present| {
            entries.iter().try_fold(text, |text, entry| entry.apply(&text, present)).map_err(unusable)
        };
        let is_own = program.files(agent).iter().any(|(own, _)| repo.worktree.join(own) == file);
        if !is_own
            && !file.starts_with(&repo.git_dir)
            && ledger.files.get(&file).is_some_and(|touched| touched.entries == entries)
        {
            continue;
        }
        let (now, touched) = (read(&file)?, ledger.files.remove(&file));
        let before = match (touched, now.clone()) {
            (Some(touched), Some(now)) if touched.after == now => touched.before,
            (Some(touched), Some(now)) => Some(apply(now, &touched.entries, false)?),
            (_, now) => now,
        };
        let after = if entries.is_empty() {
            before.clone()
        } else {
            Some(apply(before.clone().unwrap_or_default(), &entries, true)?)
        };
        files.extend(
            (after != now || is_own && connected)
                .then(|| file.strip_prefix(&repo.worktree).unwrap_or(&file).to_owned()),
        );
        if let Some(after) = after.clone().filter(|_| !entries.is_empty()) {
            ledger.folders.extend(file.ancestors().skip(1).take_while(|folder| !folder.exists()).map(Into::into));
            ledger.files.insert(file.clone(), Touched { before, after, entries });
        }
        writes.push((file, after, now));
    }

    if connected {
        write(&ledger_file, &json!(ledger).to_string())?;
    }
    for (file, after, now) in writes {
        if after != now {
            after.map_or_else(|| Ok(std::fs::remove_file(&file)?), |text| write(&file, &text))?;
        }
        let Some(name) = file.strip_prefix(&repo.worktree).ok().and_then(Path::to_str) else { continue };
        let is_held = ledger.files.contains_key(&file);
        if is_held && !file.starts_with(&repo.git_dir) && repo.hide_changes(name, true).await? {
            notes.push(format!(
                "Git tracks {name}, and is now told to skip changes to it. Disconnect before you commit or pull one."
            ));
            ledger.hidden.push(file.clone());
        } else if !is_held && ledger.hidden.extract_if(.., |hidden| *hidden == file).count() > 0 {
            repo.hide_changes(name, false).await?;
        }
    }
    ledger.folders.sort_by(|one, other| other.cmp(one));
    ledger.folders.retain(|folder| std::fs::remove_dir(folder).is_err());
    write(&ledger_file, &json!(ledger).to_string())?;
    if ledger.agents.is_empty() {
        std::fs::remove_file(&ledger_file)?;
    }
    notes.extend(plan::trust_note(agent).map(Into::into));
    notes.retain(|_| connected);
    Ok(Connection { agent: agent.into(), connected, files, notes })
}

async fn wanted(
    repo: &UserRepo,
    ledger: &Ledger,
    program: &Program,
    notes: &mut Vec<String>,
) -> Result<BTreeMap<PathBuf, Vec<Entry>>> {
    let mut wanted = BTreeMap::<PathBuf, Vec<Entry>>::new();
    for (worktree, agent) in &ledger.agents {
        for (name, entries) in program.files(agent) {
            let (file, exclusion) = (worktree.join(&name), Entry::LastLine(format!("/{}", name.display())));
            if let Some(link) = file.ancestors().take_while(|part| part != worktree).find(|part| part.is_symlink()) {
                return Err(Problem::refused(format!(
                    "{} is a link, and Ostler writes only inside the repository",
                    link.display()
                )));
            }
            // Git overwrites an excluded file without asking, so none that is the user's is excluded.
            if ledger.files.get(&file).map_or(!file.exists(), |touched| touched.before.is_none()) {
                wanted.entry(repo.git_dir.join("info/exclude")).or_default().push(exclusion);
            }
            wanted.insert(file, entries);
        }
    }
    let (hook, line) = (repo.commit_settings().await?.hooks.join("prepare-commit-msg"), program.hook("git", " \"$1\""));
    let is_shell = |text: Vec<u8>| {
        text.split(|byte| *byte == b'\n')
            .next()
            .is_some_and(|first| first.starts_with(b"#!") && first.trim_ascii().ends_with(b"sh"))
    };
    if !hook.starts_with(repo.git_dir.join("hooks"))
        || hook.is_symlink()
        || hook.metadata().is_ok_and(|found| found.permissions().mode() & 0o100 == 0)
        || std::fs::read(&hook).is_ok_and(|text| !is_shell(text))
    {
        notes
            .push(format!("{} is not Ostler's to change. For the intent trailer, have it run: {line}", hook.display()));
    } else if !ledger.agents.is_empty() {
        wanted.insert(hook, vec![Entry::FirstLine(line)]);
    }
    Ok(wanted)
}

fn read(file: &Path) -> Result<Option<String>> {
    let unreadable = |error| Problem::usage(format!("{} cannot be read: {error}", file.display()));
    file.exists().then(|| std::fs::read_to_string(file).map_err(unreadable)).transpose()
}

/// All at once, and with the file's own mode.
fn write(file: &Path, text: &str) -> Result<()> {
    let folder = file.parent().unwrap_or(file);
    std::fs::create_dir_all(folder)?;
    let new_mode = PermissionsExt::from_mode(if text.starts_with("#!") { 0o755 } else { 0o600 });
    let mut fresh = tempfile::NamedTempFile::new_in(folder)?;
    fresh.write_all(text.as_bytes())?;
    fresh.as_file().set_permissions(file.metadata().map_or(new_mode, |old| old.permissions()))?;
    fresh.as_file().sync_all()?;
    Ok(fresh.persist(file).map(drop).map_err(|error| error.error)?)
}
