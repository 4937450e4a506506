//! Signatures: Ed25519 keys, DSSE envelopes, and the in-toto statements inside them.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";

#[derive(Debug, thiserror::Error)]
#[error("it is not an Ed25519 {0} key in PEM form")]
pub struct KeyError(&'static str);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SignatureError {
    #[error("it is not a signed statement of the expected kind")]
    Malformed,
    #[error("it is signed by the key {0}, which is not trusted")]
    UnknownKey(String),
    #[error("it was changed after it was signed")]
    Altered,
}

pub struct Key(SigningKey);

impl Key {
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(seed))
    }

    pub fn from_pem(pem: &str) -> Result<Self, KeyError> {
        SigningKey::from_pkcs8_pem(pem).map(Self).map_err(|_| KeyError("private"))
    }

    pub fn private_pem(&self) -> String {
        self.0.to_pkcs8_pem(LineEnding::LF).expect("a key always encodes").to_string()
    }

    pub fn public_pem(&self) -> String {
        self.0.verifying_key().to_public_key_pem(LineEnding::LF).expect("a key always encodes")
    }

    pub fn id(&self) -> String {
        id_of(&self.0.verifying_key())
    }

    pub fn sign<P: Predicate>(&self, predicate: &P) -> Envelope {
        let (kind, predicate_type) = (STATEMENT_TYPE.into(), P::TYPE.into());
        let statement = Statement { kind, subject: vec![predicate.subject()], predicate_type, predicate };
        let payload = serde_json::to_vec(&statement).expect("plain data always encodes");
        let sig = BASE64_STANDARD.encode(self.0.sign(&signed_bytes(&payload)).to_bytes());
        let signatures = vec![Signature { keyid: self.id(), sig }];
        Envelope { payload_type: PAYLOAD_TYPE.into(), payload: BASE64_STANDARD.encode(payload), signatures }
    }
}

fn id_of(key: &VerifyingKey) -> String {
    hex::encode(&crate::chain::digest(key.as_bytes())[..8])
}

/// DSSE's pre-authentication encoding.
fn signed_bytes(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload].concat()
}

/// The public keys that are trusted.
#[derive(Debug, Clone, Default)]
pub struct Keyring(BTreeMap<String, VerifyingKey>);

impl Keyring {
    /// Adds each key in `pem`, of which there must be one at least.
    pub fn add(&mut self, pem: &str) -> Result<(), KeyError> {
        let read = |block: &str| {
            let body: String = block.split_once("-----END PUBLIC KEY-----")?.0.split_whitespace().collect();
            VerifyingKey::from_public_key_der(&BASE64_STANDARD.decode(body).ok()?).ok()
        };
        let keys: Option<Vec<_>> = pem.split("-----BEGIN PUBLIC KEY-----").skip(1).map(read).collect();
        let keys = keys.filter(|keys| !keys.is_empty()).ok_or(KeyError("public"))?;
        self.0.extend(keys.into_iter().map(|key| (id_of(&key), key)));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_pem(&self) -> String {
        self.0.values().filter_map(|key| key.to_public_key_pem(LineEnding::LF).ok()).collect()
    }
}

/// What a statement says.
pub trait Predicate: Serialize + DeserializeOwned {
    const TYPE: &'static str;

    fn subject(&self) -> Subject;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub name: String,
    pub digest: BTreeMap<String, String>,
}

impl Subject {
    pub fn of_chain(name: &str, head: crate::Link) -> Self {
        Self { name: name.into(), digest: [("sha256".into(), head.to_string())].into() }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement<P> {
    #[serde(rename = "_type")]
    kind: String,
    subject: Vec<Subject>,
    predicate_type: String,
    predicate: P,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Envelope {
    payload_type: String,
    payload: String,
    signatures: Vec<Signature>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Signature {
    keyid: String,
    sig: String,
}

impl Envelope {
    pub fn parse(json: impl AsRef<[u8]>) -> Result<Self, SignatureError> {
        serde_json::from_slice(json.as_ref()).map_err(|_| SignatureError::Malformed)
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn key_id(&self) -> &str {
        self.signatures.first().map_or("", |signature| &signature.keyid)
    }

    /// What it says, whoever signed it.
    pub fn claim<P: Predicate>(&self) -> Result<P, SignatureError> {
        let statement = serde_json::from_slice::<Statement<P>>(&self.payload()?).ok();
        let statement = statement.filter(|statement| statement.predicate_type == P::TYPE);
        statement.map(|statement| statement.predicate).ok_or(SignatureError::Malformed)
    }

    pub fn open<P: Predicate>(&self, keys: &Keyring) -> Result<P, SignatureError> {
        let unknown = || SignatureError::UnknownKey(self.key_id().chars().take(16).collect());
        let trusted = self.signatures.iter().find_map(|signature| Some((keys.0.get(&signature.keyid)?, signature)));
        let (key, Signature { sig, .. }) = trusted.ok_or_else(unknown)?;
        let signature = BASE64_STANDARD.decode(sig).ok().and_then(|bytes| bytes[..].try_into().ok());
        key.verify_strict(&signed_bytes(&self.payload()?), &signature.ok_or(SignatureError::Altered)?)
            .map_err(|_| SignatureError::Altered)?;
        self.claim()
    }

    fn payload(&self) -> Result<Vec<u8>, SignatureError> {
        let payload = BASE64_STANDARD.decode(&self.payload).ok();
        payload.filter(|_| self.payload_type == PAYLOAD_TYPE).ok_or(SignatureError::Malformed)
    }
}
