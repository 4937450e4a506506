//! Bake-offs and swarms.

use ostler_core::Millis;
use ostler_core::group::{Field, Group, Progress};
use ostler_core::run::Run;
use ostler_core::supervisor::Event;

use crate::runs::parse;
use crate::sql::values;
use crate::{Result, Store, operations, watches};

impl Store {
    /// False if the id is taken. `templates` is the engine's JSON for starting its runs.
    pub fn create_group(&self, group: &Group, request: Option<&str>, templates: &str, actor: &str) -> Result<bool> {
        self.write(|db| {
            let insert = "INSERT INTO groups VALUES (?, ?, 0, ?, ?) ON CONFLICT (id) DO NOTHING";
            let is_new = db
                .run(insert, values![group.id, request.map(crate::key), templates, serde_json::to_string(group)?])?
                > 0;
            let created =
                is_new.then(|| Event::Group { id: group.id.clone(), what: format!("created: {}", group.title) });
            operations::append(db, None, actor, group.created_at, created.as_slice()).map(|()| is_new)
        })
    }

    /// Writes a group with its row of the board. `what` says for the log what `actor` did, if anything.
    pub fn save_group(&self, field: Field<'_>, actor: &str, what: Option<String>, at: Millis) -> Result<()> {
        let (group, is_at_rest) = (field.group, field.progress().0 != Progress::Working);
        self.write(|db| {
            let update = "UPDATE groups SET at_rest = ?, state = ? WHERE id = ?";
            db.run(update, values![is_at_rest, serde_json::to_string(group)?, group.id])?;
            operations::append(
                db,
                None,
                actor,
                at,
                what.map(|what| Event::Group { id: group.id.clone(), what }).as_slice(),
            )?;
            watches::change(db, &group.id, at, |watch| watch.follow_group(at, field)).map(drop)
        })
    }

    pub fn group(&self, id: &str) -> Result<Option<Group>> {
        Ok(parse(self.strings("SELECT state FROM groups WHERE id = ?", values![id])?)?.pop())
    }

    pub fn group_created_by(&self, request: &str) -> Result<Option<String>> {
        Ok(self.strings("SELECT id FROM groups WHERE request = ?", values![crate::key(request)])?.pop())
    }

    pub fn templates(&self, id: &str) -> Result<String> {
        Ok(self.strings("SELECT templates FROM groups WHERE id = ?", values![id])?.concat())
    }

    pub fn group_ids_starting_with(&self, prefix: &str) -> Result<Vec<String>> {
        self.strings("SELECT id FROM groups WHERE id >= ?1 AND id < ?1 || '~' ORDER BY id LIMIT 10", values![prefix])
    }

    pub fn groups_under_way(&self) -> Result<Vec<String>> {
        self.strings("SELECT id FROM groups WHERE at_rest = 0", values![])
    }

    /// Oldest first.
    pub fn runs_of_group(&self, id: &str) -> Result<Vec<Run>> {
        parse(self.strings("SELECT state FROM runs WHERE in_group = ? ORDER BY number", values![id])?)
    }
}
