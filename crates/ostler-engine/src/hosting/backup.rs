//! Copies a server's state while it runs, and puts a copy back.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use ostler_core::Millis;
use ostler_core::hosting::Repo;
use ostler_git::{Hosted, UserRepo};
use ostler_store::{Select, Store};
use serde::{Deserialize, Serialize};

use crate::record::{Archive, Extent};
use crate::space::children;
use crate::{Problem, Result, now};

/// Written last, so that only a whole copy has one.
const MARKER: &str = "backup.json";
const STAGED: &str = "restoring";
pub(super) const SQLITE_FILES: [&str; 3] = ["ostler.db", "ostler.db-wal", "ostler.db-shm"];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Backup {
    pub at: Millis,
    pub repositories: usize,
    pub operations: u64,
}

/// The copy is of one moment, and is verified. `config_file` goes with it.
pub async fn back_up(home: &Path, config_file: &Path, into: &Path) -> Result<Backup> {
    if !Store::read(home)?.exists() {
        return Err(Problem::usage(format!("there is no store in {}", home.display())));
    }
    let unusable = |error| {
        Problem::usage(format!("{} cannot be created: {error}", into.display()))
            .hint("Name a folder that does not exist yet.")
    };
    into.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::DirBuilder::new().mode(0o700).create(into))
        .map_err(unusable)?;
    copy(home, config_file, &into.canonicalize()?).await.inspect_err(|_| drop(fs::remove_dir_all(into)))
}

async fn copy(home: &Path, config_file: &Path, into: &Path) -> Result<Backup> {
    let (at, still) = (now(), lock_refs(home, true).await?);
    let (source, mut refs) = (Store::read(home)?, Vec::new());
    let (repos, git) = (source.records::<Repo>(&Select::default())?, |home: &Path, repo: &Repo| {
        Hosted(UserRepo::hosted(home.join(repo.git_dir())))
    });
    for repo in &repos {
        refs.push(git(home, repo).refs().await?);
    }
    drop(still);
    source.copy_into(into)?;
    for (repo, refs) in repos.iter().zip(refs) {
        git(into, repo).create(&repo.default_branch).await?;
        git(into, repo).copy_from(&git(home, repo), &refs).await?;
    }

    for file in children(&home.join("tls")) {
        fs::create_dir_all(into.join("tls"))?;
        fs::copy(&file, into.join("tls").join(file.file_name().unwrap_or_default()))?;
    }
    config_file.exists().then(|| fs::copy(config_file, into.join("config.toml"))).transpose()?;
    let backup = Backup { at, repositories: repos.len(), operations: verify_copy(into)? };
    rustix::fs::syncfs(fs::File::open(into)?).map_err(std::io::Error::from)?;
    fs::write(into.join(MARKER), serde_json::to_string(&backup)?)?;
    Ok(backup)
}

/// Gives how many operations it holds.
pub(super) fn verify_copy(folder: &Path) -> Result<u64> {
    let verified = Archive::open(folder)?.verify_all(None, Extent::Whole)?;
    // A session that arrived with a gap is true to what happened.
    match verified.faults.iter().find(|fault| fault.kind != ostler_record::audit::FaultKind::Missing) {
        Some(fault) => Err(Problem::refused(format!("the record does not verify: {}: {}", fault.chain, fault.detail))),
        None => Ok(verified.operations),
    }
}

/// Whoever moves a branch shares this lock. A backup has it alone, while it notes the refs and its moment in the store.
async fn lock_refs(home: &Path, is_alone: bool) -> Result<fs::File> {
    let folder = fs::File::open(home)?;
    let take = move || if is_alone { folder.lock() } else { folder.lock_shared() }.map(|()| folder);
    Ok(tokio::task::spawn_blocking(take).await.map_err(Problem::internal)??)
}

impl crate::Engine {
    pub(crate) async fn let_refs_move(&self) -> Result<fs::File> {
        lock_refs(&self.home, false).await
    }
}

/// Checks a backup, and lays it ready. The next daemon to start puts it in place.
pub async fn stage_restore(from: &Path, home: &Path, config_file: &Path, replaces: bool) -> Result<Backup> {
    let marker = fs::read(from.join(MARKER)).ok().and_then(|marker| serde_json::from_slice::<Backup>(&marker).ok());
    let backup = marker
        .ok_or_else(|| Problem::usage(format!("{} is not a whole backup: it has no {MARKER}", from.display())))?;
    if !replaces && Store::read(home)?.last_operation()? > 0 {
        let problem = Problem::refused(format!("{} has state of its own", home.display()));
        return Err(problem.hint("`--replace` sets that aside, in the folder `replaced` there."));
    }
    let from = from.canonicalize()?;
    ostler_sandbox::remove_tree(&home.join(STAGED))?;
    back_up(&from, &from.join("config.toml"), &home.join(STAGED)).await?;
    if from.join("config.toml").exists() && !config_file.exists() {
        fs::create_dir_all(config_file.with_file_name(""))?;
        fs::copy(from.join("config.toml"), config_file)?;
    }
    Ok(backup)
}

pub fn is_restore_due(home: &Path) -> bool {
    home.join(STAGED).join(MARKER).exists()
}

/// For whoever holds the daemon's lock. It is safe to repeat after a crash.
pub fn finish_restore(home: &Path) -> Result<()> {
    let staged = home.join(STAGED);
    let Ok(marker) = fs::read(staged.join(MARKER)) else { return Ok(()) };
    let aside = home.join("replaced").join(serde_json::from_slice::<Backup>(&marker)?.at.to_string());
    let set_aside = |name: &str| match home.join(name).exists() {
        true => fs::create_dir_all(&aside).and_then(|()| fs::rename(home.join(name), aside.join(name))),
        false => Ok(()),
    };
    if staged.join("ostler.db").exists() {
        SQLITE_FILES.into_iter().chain([ostler_store::URL_FILE, Repo::FOLDER]).try_for_each(set_aside)?;
    }
    for name in ["ostler.db", "signing-key.pem", "public-keys.pem", Repo::FOLDER, "tls"]
        .into_iter()
        .filter(|name| staged.join(name).exists())
    {
        set_aside(name)?;
        fs::rename(staged.join(name), home.join(name))?;
    }
    Ok(fs::remove_dir_all(staged)?)
}
