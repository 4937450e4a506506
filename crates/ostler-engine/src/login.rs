//! Subscription logins: the lasting folder in which an agent keeps its own credential, and metering from its transcripts.
//!
//! Ostler never opens the credential. Sessions on one login take turns, because a refresh token works only once.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use ostler_agents::{Agent, Subscription};
use ostler_core::money::Spend;
use ostler_gateway::Prices;
use ostler_sandbox::{open_untrusted, remove_tree};

use crate::{Problem, Result};

/// A longer transcript line holds a tool's output, and no usage.
const LINE_BYTES_MAX: u64 = 16 << 20;

#[derive(Clone)]
pub struct Login {
    pub agent: &'static str,
    pub subscription: &'static Subscription,
    /// What the agent sees as its folder in the home.
    pub folder: PathBuf,
}

impl Login {
    pub(crate) fn of(home: &Path, agent: &dyn Agent) -> Option<Self> {
        Some(Self {
            agent: agent.name(),
            subscription: agent.subscription()?,
            folder: home.join("logins").join(agent.name()),
        })
    }

    pub fn named(home: &Path, name: &str) -> Result<Self> {
        ostler_agents::find(name).and_then(|agent| Self::of(home, agent)).ok_or_else(|| {
            let able: Vec<&str> = ostler_agents::AGENTS
                .iter()
                .filter(|agent| agent.subscription().is_some())
                .map(|agent| agent.name())
                .collect();
            Problem::usage(format!("`{name}` cannot work on a subscription"))
                .hint(format!("These can: {}.", able.join(", ")))
        })
    }

    pub fn credential(&self) -> PathBuf {
        self.folder.join(self.subscription.credential)
    }

    pub fn exists(&self) -> bool {
        self.credential().symlink_metadata().is_ok_and(|found| found.is_file())
    }

    /// Takes the credential that the agent has just written into the fresh home `signed_in`.
    pub fn adopt(&self, signed_in: &Path) -> Result<()> {
        fs::create_dir_all(&self.folder)?;
        let written = signed_in.join(self.subscription.folder).join(self.subscription.credential);
        fs::rename(written, self.credential())
            .map_err(|_| Problem::refused(format!("{} ended without signing in", self.agent)))
    }

    /// Removes all but the credential, so that nothing one session wrote reaches the next.
    pub(crate) fn clear(&self) -> Result<()> {
        for entry in
            fs::read_dir(&self.folder)?.flatten().filter(|entry| entry.file_name() != self.subscription.credential)
        {
            fs::remove_file(entry.path()).or_else(|_| remove_tree(&entry.path()))?;
        }
        Ok(())
    }
}

/// Follows the transcripts in a login's folder.
pub(crate) struct SoftMeter {
    login: Login,
    read_to: HashMap<PathBuf, u64>,
    charged: HashMap<String, Spend>,
}

impl SoftMeter {
    pub fn new(login: Login) -> Self {
        Self { login, read_to: HashMap::new(), charged: HashMap::new() }
    }

    /// What each model has been used for since the last call. A reply that is written out again counts once.
    pub fn news(&mut self, prices: &Prices) -> Vec<(String, Spend)> {
        let entries = walkdir::WalkDir::new(&self.login.folder).max_depth(6).into_iter().flatten();
        let mut news = Vec::new();
        for path in entries
            .map(walkdir::DirEntry::into_path)
            .filter(|path| path.extension().is_some_and(|kind| kind == "jsonl"))
        {
            let Ok(mut file) = open_untrusted(&path) else { continue };
            let position = self.read_to.entry(path).or_default();
            let (_, mut line) = (file.seek(SeekFrom::Start(*position)), Vec::new());
            let mut reader = BufReader::new(file);
            while (&mut reader).take(LINE_BYTES_MAX).read_until(b'\n', &mut line).is_ok()
                && (line.ends_with(b"\n") || line.len() as u64 == LINE_BYTES_MAX)
            {
                *position += line.len() as u64;
                let value = serde_json::from_slice(&std::mem::take(&mut line)).unwrap_or_default();
                let Some((id, model, usage)) = (self.login.subscription.read_usage)(&value) else { continue };
                let charged = self.charged.entry(id.into()).or_default();
                let more = prices.spend(model, &usage).minus(*charged);
                *charged = charged.plus(more);
                news.extend((more != Spend::default()).then(|| (model.to_owned(), more)));
            }
        }
        news
    }
}
