//! The formats of an export, and checking one with nothing but a public key.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ostler_core::governed::{Condition, Governance};
use ostler_core::sha256;
use ostler_record::audit::FaultKind;
use ostler_record::{Envelope, Keyring, Predicate, Subject};
use ostler_sandbox::open_untrusted;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::record::Verification;

pub(super) const PAYLOAD: &str = "payload";
pub(super) const DESCRIPTOR: &str = "descriptor.json";
pub(super) const RECEIPT: &str = "receipt.json";
pub(super) const MARKER: &str = "complete.json";
/// Enough to describe a million files.
const JSON_BYTES_MAX: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Descriptor {
    pub commit: String,
    pub tree: String,
    pub base: String,
    /// The paths that differ from the base, deleted ones included.
    pub changed: Vec<String>,
    pub files: BTreeMap<String, Described>,
    /// Their commits. Their files are not exported.
    pub submodules: BTreeMap<String, String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Described {
    /// Git's: 100644, 100755, or 120000 for a link, whose content is its target.
    pub mode: String,
    pub sha256: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Receipt {
    pub run: String,
    pub at: u64,
    pub descriptor_sha256: String,
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub governance: Governance,
}

impl Predicate for Receipt {
    const TYPE: &'static str = "urn:ostler:acceptance:1";

    fn subject(&self) -> Subject {
        Subject { name: DESCRIPTOR.into(), digest: [("sha256".into(), self.descriptor_sha256.clone())].into() }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Marker {
    pub receipt_sha256: String,
}

pub(crate) fn is_export(folder: &Path) -> bool {
    [DESCRIPTOR, RECEIPT, MARKER, PAYLOAD].iter().filter(|name| folder.join(name).exists()).count() >= 2
}

type Fault = (FaultKind, &'static str, String);

impl Verification {
    /// Also gives the run that it is of, where the receipt holds.
    pub(crate) fn of_export(folder: &Path, keys: &Keyring) -> (Self, Option<String>) {
        let mut result = Self::default();
        let read = read_signed(folder, keys).map_err(|(kind, name, detail)| result.fault(kind, name, detail));
        let run = read.ok().map(|(receipt, descriptor)| {
            result.compare(folder, descriptor, &receipt);
            receipt.run
        });
        (result.concluded(), run)
    }

    fn compare(&mut self, folder: &Path, mut descriptor: Descriptor, receipt: &Receipt) {
        let by = receipt.governance.acceptance.as_ref().map_or("nobody", |signoff| &signoff.by);
        let files = ostler_core::text::count(descriptor.files.len(), "file");
        self.notes.push(format!(
            "An export of {files} of run {}, accepted by {by}, with the tree {}.",
            receipt.run, descriptor.tree
        ));
        self.signed_heads = 1;
        for entry in walkdir::WalkDir::new(folder).min_depth(1).sort_by_file_name() {
            let path = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) => entry.into_path(),
                Err(error) => return self.fault(FaultKind::Missing, PAYLOAD, error.to_string()),
            };
            let name = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy();
            match name.strip_prefix("payload/").and_then(|inside| descriptor.files.remove(inside)) {
                Some(expected) if describe(&path).is_ok_and(|found| found == expected) => {}
                Some(_) => self.fault(FaultKind::Edited, &name, "it is not what was accepted"),
                None if [DESCRIPTOR, RECEIPT, MARKER].contains(&&*name) => {}
                None => self.fault(FaultKind::Edited, &name, "it was added"),
            }
        }
        descriptor
            .files
            .keys()
            .for_each(|name| self.fault(FaultKind::Removed, &format!("payload/{name}"), "it is gone"));
    }
}

fn read_signed(folder: &Path, keys: &Keyring) -> Result<(Receipt, Descriptor), Fault> {
    let read = |name: &'static str, what: &str| {
        let mut bytes = Vec::new();
        let read =
            open_untrusted(&folder.join(name)).and_then(|file| file.take(JSON_BYTES_MAX).read_to_end(&mut bytes));
        read.map(|_| bytes).map_err(|error| (FaultKind::Missing, name, format!("{what}: {error}")))
    };
    let edited = |name, detail: &str| (FaultKind::Edited, name, detail.to_owned());
    let marker = read(MARKER, "the export is not complete")?;
    let (signed, described) = (read(RECEIPT, "it cannot be read")?, read(DESCRIPTOR, "it cannot be read")?);
    let receipt = Envelope::parse(&signed).and_then(|envelope| envelope.open::<Receipt>(keys));
    let receipt = receipt.map_err(|error| edited(RECEIPT, &error.to_string()))?;
    let marker = serde_json::from_slice::<Marker>(&marker).ok();
    marker
        .filter(|marker| marker.receipt_sha256 == sha256(&signed))
        .ok_or_else(|| edited(MARKER, "it is not this receipt's"))?;
    let descriptor = serde_json::from_slice::<Descriptor>(&described)
        .ok()
        .filter(|_| sha256(&described) == receipt.descriptor_sha256);
    let descriptor = descriptor.ok_or_else(|| edited(DESCRIPTOR, "it is not the one that was signed for"))?;
    let Governance { acceptance, sealed, .. } = &receipt.governance;
    let is_accepted =
        acceptance.as_ref().is_some_and(|signoff| signoff.digest == receipt.governance.acceptance_digest())
            && sealed.as_ref().is_some_and(|sealed| sealed.tree == descriptor.tree)
            && receipt.conditions.iter().all(|condition| condition.met == Some(true));
    is_accepted.then_some((receipt, descriptor)).ok_or_else(|| edited(RECEIPT, "it does not accept these files"))
}

fn describe(path: &Path) -> std::io::Result<Described> {
    if let Ok(target) = path.read_link() {
        return Ok(Described { mode: "120000".into(), sha256: sha256(target.as_os_str().as_bytes()) });
    }
    let (mut file, mut hash, mut buffer) = (open_untrusted(path)?, Sha256::new(), vec![0; 64 << 10]);
    while let length @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..length]);
    }
    let mode = if file.metadata()?.permissions().mode() & 0o100 == 0 { "100644" } else { "100755" };
    Ok(Described { mode: mode.into(), sha256: hex::encode(hash.finalize()) })
}
