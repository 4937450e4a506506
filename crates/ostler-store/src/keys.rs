//! The signing key, and every public key that there has been.

use std::io::Write;
use std::path::{Path, PathBuf};

use ostler_core::Millis;
use ostler_core::supervisor::Event;
use ostler_record::{Envelope, Key, Keyring, Predicate};

use crate::{Error, Result, Store, operations};

pub(crate) const PRIVATE_FILE: &str = "signing-key.pem";
pub(crate) const PUBLIC_FILE: &str = "public-keys.pem";

pub(crate) struct Keys {
    pub signing: Key,
    pub ring: Keyring,
}

impl Keys {
    pub fn open(home: &Path) -> Result<Self> {
        let file = home.join(PRIVATE_FILE);
        match read(&file)? {
            Some(pem) => Self::publish(home, Key::from_pem(&pem).map_err(at(&file))?),
            None => Self::create(home),
        }
    }

    /// The public half is on disk first, so that nothing is ever signed by an unknown key.
    fn create(home: &Path) -> Result<Self> {
        let (file, mut seed) = (home.join(PRIVATE_FILE), [0; 32]);
        getrandom::fill(&mut seed).map_err(at(&file))?;
        let keys = Self::publish(home, Key::from_seed(&seed))?;
        replace(home, PRIVATE_FILE, &keys.signing.private_pem()).map_err(at(&file))?;
        Ok(keys)
    }

    fn publish(home: &Path, signing: Key) -> Result<Self> {
        let (file, mut ring) = (home.join(PUBLIC_FILE), read_ring(home)?);
        let before = ring.to_pem();
        ring.add(&signing.public_pem()).map_err(at(&file))?;
        if ring.to_pem() != before {
            replace(home, PUBLIC_FILE, &ring.to_pem()).map_err(at(&file))?;
        }
        Ok(Self { signing, ring })
    }
}

pub(crate) fn read_ring(home: &Path) -> Result<Keyring> {
    let (file, mut ring) = (home.join(PUBLIC_FILE), Keyring::default());
    read(&file)?.map_or(Ok(()), |pem| ring.add(&pem).map_err(at(&file)))?;
    Ok(ring)
}

pub(crate) fn read(file: &Path) -> Result<Option<String>> {
    file.exists().then(|| std::fs::read_to_string(file).map_err(at(file))).transpose()
}

pub(crate) fn replace(home: &Path, name: &str, text: &str) -> std::io::Result<()> {
    let mut staged = tempfile::NamedTempFile::new_in(home)?;
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_data()?;
    staged.persist(home.join(name))?;
    std::fs::File::open(home)?.sync_data()
}

pub(crate) fn at<E: ToString>(file: &Path) -> impl Fn(E) -> Error {
    move |error| Error::File(PathBuf::from(file), error.to_string())
}

impl Store {
    pub fn sign(&self, predicate: &impl Predicate) -> Result<Envelope> {
        self.write(|db| Ok(db.keys.signing.sign(predicate)))
    }

    /// The present key's id, and its public half.
    pub fn public_key(&self) -> Result<(String, String)> {
        self.write(|db| Ok((db.keys.signing.id(), db.keys.signing.public_pem())))
    }

    /// The old private key is destroyed. Its public half stays trusted.
    pub fn rotate_key(&self, at: Millis) -> Result<()> {
        let key = self.keys().insert(Keys::create(&self.home)?).signing.id();
        self.write(|db| operations::append(db, None, "person", at, &[Event::KeyRotated { key }]))
    }
}
