//! Ostler's git notes.

use std::path::Path;

use crate::{History, Identity, Result, UserRepo};

pub const NOTES_REF: &str = "refs/notes/ostler";
/// A team server's own statements, which no push can replace.
pub const SERVER_NOTES_REF: &str = "refs/notes/ostler-server";

/// Texts, each with the keys that it is filed under.
#[derive(Debug, Clone, Default)]
pub struct Note(pub Vec<(String, Vec<String>)>);

impl UserRepo {
    /// An id of the right length to file a note under, for a name that is no object's.
    pub fn note_key(&self, name: &str) -> String {
        use sha2::Digest;
        hex::encode(&sha2::Sha256::digest(name)[..if self.object_format == "sha1" { 20 } else { 32 }])
    }

    /// It fails, and changes nothing, if the notes move meanwhile.
    pub async fn add_notes(&self, notes: &[Note]) -> Result<()> {
        self.add_notes_to(if self.is_hosted { SERVER_NOTES_REF } else { NOTES_REF }, notes).await
    }

    pub(crate) async fn add_notes_to(&self, reference: &str, notes: &[Note]) -> Result<()> {
        let is_loose = self.git_dir.join(reference).is_file();
        let exists = is_loose
            || self.shared_git().args(["rev-parse", "-q", "--verify", reference]).line_if_any().await?.is_some();
        let (Identity { name, email }, mut script) = (Identity::default(), String::new());
        let mut commit =
            format!("commit {reference}\ncommitter {name} <{email}> now\ndata <<END\nSign for a change\nEND\n");
        commit.extend(exists.then(|| format!("from {reference}^0\n")));
        for ((text, keys), mark) in notes.iter().flat_map(|note| &note.0).zip(1..) {
            script += &format!("blob\nmark :{mark}\ndata {}\n{text}\n\n", text.len() + 1);
            for [flat, fanned, deep] in keys.iter().map(|key| spellings(key)) {
                commit += &format!("D {flat}\nD {deep}\nM 100644 :{mark} {fanned}\n");
            }
        }
        script += &commit;
        self.shared_git().args(["fast-import", "--quiet", "--date-format=now"]).input(script).run().await
    }

    /// The note under each key. A clone has no notes until they are fetched, so an origin on this machine is read too.
    pub async fn notes(&self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut notes = self.own_notes(keys).await?;
        if notes.iter().all(Option::is_none)
            && let Some(url) = self.setting("remote.origin.url").await?
            && let Ok(origin) =
                self.worktree.join(Path::new(url.strip_prefix("file://").unwrap_or(&url))).canonicalize()
        {
            let git_dir = Some(origin.join(".git")).filter(|inner| inner.exists()).unwrap_or(origin);
            let mut origin = self.clone();
            origin.git_dir = git_dir;
            notes = origin.own_notes(keys).await.unwrap_or(notes);
        }
        Ok(notes)
    }

    async fn own_notes(&self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        let references = &[NOTES_REF, SERVER_NOTES_REF][self.is_hosted.into()..];
        let places = |key: &String| {
            Vec::from_iter(
                references.iter().flat_map(|reference| spellings(key).map(|path| format!("{reference}:{path}"))),
            )
        };
        let found = History::User(self).read(&Vec::from_iter(keys.iter().flat_map(places))).await?;
        Ok(found.chunks(3 * references.len()).map(|places| places.iter().flatten().next().cloned()).collect())
    }
}

/// Git spreads notes over folders as their number grows.
fn spellings(key: &str) -> [String; 3] {
    [key.into(), format!("{}/{}", &key[..2], &key[2..]), format!("{}/{}/{}", &key[..2], &key[2..4], &key[4..])]
}
