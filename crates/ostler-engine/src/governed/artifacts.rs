//! Diagnostic reads. An artifact's id is its digest, so no page can come from another version, or from a file.

use ostler_core::run::Run;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Engine, Problem, Result};

pub const PAGE_BYTES_MAX: usize = 8 << 10;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    /// The SHA-256 of its text.
    pub id: String,
    pub kind: String,
    pub bytes: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactPage {
    pub text: String,
    /// Null on the last page.
    pub next_offset: Option<usize>,
}

impl Engine {
    pub fn artifacts(&self, id: &str) -> Result<Vec<Artifact>> {
        let describe = |(kind, text): (&str, String)| Artifact {
            id: ostler_core::sha256(&text),
            kind: kind.into(),
            bytes: text.len(),
        };
        Ok(self.texts(&self.stored_run(id)?)?.into_iter().map(describe).collect())
    }

    pub fn artifact(&self, id: &str, artifact: &str, offset: usize) -> Result<ArtifactPage> {
        if !(8..=64).contains(&artifact.len()) || !artifact.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(Problem::usage("an artifact is named by its id: 8 to 64 hexadecimal digits"));
        }
        let mut texts = self.texts(&self.stored_run(id)?)?.into_iter().map(|(_, text)| text);
        let text = texts.find(|text| ostler_core::sha256(text).starts_with(artifact)).ok_or_else(|| {
            Problem::refused(format!("run {id} has no such artifact; it may have changed"))
                .hint(format!("`ostler inspect {id}` lists them."))
        })?;
        let rest = text.get(offset..).ok_or_else(|| Problem::usage("no page starts at that offset"))?;
        let length = rest.floor_char_boundary(PAGE_BYTES_MAX);
        Ok(ArtifactPage { text: rest[..length].into(), next_offset: (length < rest.len()).then_some(offset + length) })
    }

    fn texts(&self, run: &Run) -> Result<Vec<(&'static str, String)>> {
        let (mut history, mut after) = (String::new(), 0);
        while let page @ [.., last] = &self.store.operations(&run.order.id, after)?[..] {
            history.extend(page.iter().map(|operation| format!("{}\n", json!(operation))));
            after = last.seq;
        }
        let mut parts = vec![("verdict", json!(run.verdict)), ("marks", json!(run.marks))];
        parts.extend(run.governance.iter().flat_map(|it| {
            [
                ("plan_review", json!(it.plan_review)),
                ("sealed", json!(it.sealed)),
                ("blockers", json!(it.blockers)),
                ("seats", json!(it.seats)),
                ("conditions", json!(run.conditions(None))),
            ]
        }));
        parts.retain(|(_, value)| !value.is_null() && *value != json!([]));
        let plan = run.governance.iter().flat_map(|it| &it.plan).map(|plan| ("plan", super::plan_text(plan)));
        Ok(plan
            .chain(parts.into_iter().map(|(kind, value)| (kind, format!("{value:#}\n"))))
            .chain([("history", history)])
            .collect())
    }
}
