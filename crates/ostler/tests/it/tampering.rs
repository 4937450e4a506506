//! Someone with the database, and without the key, rewrites history.

use ostler_record::{Envelope, Event, Key, Link, Payloads, Segment, Session};
use ostler_testkit::{Ran, World};
use rusqlite::{Connection, params};
use serde_json::json;

use crate::{FIX, RESULT, shop, tool_call};

/// A closed session of 101 events in its last segment, behind as many large calls as are asked for.
struct Scene {
    world: World,
    id: String,
    db: Connection,
}

impl Scene {
    fn new(large_calls: usize) -> Self {
        let world = shop().on_sqlite();
        let size = |number: usize| if number < large_calls { 100_000 } else { 10 };
        let calls: String = (0..large_calls + 50)
            .map(|number| tool_call(number, &format!("ls {number}"), &"x".repeat(size(number))))
            .collect();
        world.write("../stream", &(calls + RESULT));
        let id = world.ostler(&["record", "import", "../stream", "--json"]).exits(0).json()["session"]
            .as_str()
            .unwrap()
            .into();
        let scene = Self { db: database(&world), world, id };
        scene.verify(&[]).exits(0).has("/events", 2 * large_calls + 101).has("/partial", false);
        scene
    }

    fn verify(&self, flags: &[&str]) -> Ran {
        self.world.ostler(&[&["verify", &self.id, "--json"], flags].concat())
    }

    #[track_caller]
    fn is_caught(&self, kind: &str, events: [u64; 2]) -> Ran {
        self.verify(&[])
            .exits(1)
            .has("/ok", false)
            .has("/chains_ok", false)
            .has("/faults/0/kind", kind)
            .has("/faults/0/events", json!(events))
    }

    /// Changes the events of the first segment. With `repair`, every stored hash and count agrees with them afterwards.
    fn rewrite(&self, repair: bool, change: impl FnOnce(&mut Vec<Event>)) -> (u64, Link) {
        let read = |row: &rusqlite::Row| {
            Ok((Segment { headers: row.get(0)?, payloads: Payloads::Kept(row.get(1)?) }, row.get(2)?))
        };
        let (segment, is_aged): (Segment, bool) =
            self.db.query_row("SELECT headers, payloads, aged FROM segments WHERE first = 0", [], read).unwrap();
        let (Payloads::Kept(bytes) | Payloads::Digests(bytes)) = segment.payloads.clone();
        let mut events =
            if is_aged { Segment { payloads: Payloads::Digests(bytes.clone()), ..segment } } else { segment }
                .unpack()
                .unwrap();
        change(&mut events);
        let (packed, mut marks) = (Segment::pack(&events), Vec::new());
        let head = packed.chain(Link::genesis(&self.id), |_, link| marks.extend(link.mark())).unwrap();
        let (Payloads::Kept(payloads) | Payloads::Digests(payloads)) = packed.payloads;
        let values = params![packed.headers, if is_aged { bytes } else { payloads }];
        self.db.execute("UPDATE segments SET headers = ?, payloads = ? WHERE first = 0", values).unwrap();
        if repair {
            let values = params![head.0, marks, events.len() as i64];
            self.db.execute("UPDATE segments SET head = ?, marks = ?, next = ? WHERE first = 0", values).unwrap();
        }
        (events.len() as u64, head)
    }
}

fn database(world: &World) -> Connection {
    let db = Connection::open(world.root.join("state/ostler.db")).unwrap();
    db.pragma_update(None, "foreign_keys", false).unwrap();
    db
}

#[test]
fn an_edit_a_reordering_and_a_deletion_are_located() {
    type Edit = fn(&mut Vec<Event>);
    let changes: [(Edit, _, _); 4] = [
        (|events| events[41].payload.push('!'), "edited", [42, 42]),
        (|events| events[40].header.tokens_out = Some(1), "edited", [41, 41]),
        (|events| events.swap(7, 8), "edited", [8, 8]),
        (|events| drop(events.drain(21..23)), "removed", [22, 23]),
    ];
    for (change, kind, events) in changes {
        let scene = Scene::new(0);
        scene.rewrite(false, change);
        scene.is_caught(kind, events).has("/emitters_ok", kind == "edited");
    }
}

#[test]
fn repaired_hashes_do_not_match_the_signed_head() {
    let scene = Scene::new(0);
    scene.rewrite(true, |events| events[41].payload.clear());
    scene.is_caught("edited", [1, 101]).says("rewritten");
}

#[test]
fn a_cut_tail_is_caught_even_with_its_checkpoint_gone() {
    let scene = Scene::new(0);
    scene.rewrite(true, |events| events.truncate(90));
    scene.is_caught("removed", [91, 101]).has("/emitters_ok", false);
    scene.db.execute_batch("DELETE FROM checkpoints; DELETE FROM segments").unwrap();
    scene.verify(&[]).exits(1).says("0 of its 1 checkpoints").has("/faults/1/events", json!([1, 101]));
    scene.db.execute_batch("DELETE FROM sessions").unwrap();
    scene.verify(&[]).exits(1).says("the whole session is gone");
    scene.world.ostler(&["verify", "--all"]).exits(1).says(&scene.id);
}

#[test]
fn a_seal_by_another_key_is_not_trusted() {
    let scene = Scene::new(0);
    let (events, head) = scene.rewrite(true, |events| events.truncate(90));
    let seal: String = scene.db.query_row("SELECT seal FROM sessions", [], |row| row.get(0)).unwrap();
    let forged = Session { events, head, checkpoints: 0, ..Envelope::parse(&seal).unwrap().claim().unwrap() };
    let (key, own_id) = (Key::from_seed(&[7; 32]), Envelope::parse(&seal).unwrap().key_id().to_owned());
    scene.db.execute("DELETE FROM checkpoints", []).unwrap();
    for (claimed_id, words) in
        [(key.id(), format!("{}, which is not trusted", key.id())), (own_id, "changed after it was signed".into())]
    {
        scene
            .db
            .execute("UPDATE sessions SET seal = ?", [key.sign(&forged).to_json().replace(&key.id(), &claimed_id)])
            .unwrap();
        scene.verify(&[]).exits(1).has("/chains_ok", false).has("/faults/0/chain", &*scene.id).says(&words);
    }
}

#[test]
fn payloads_age_out_on_the_record_and_what_is_left_is_still_guarded() {
    let scene = Scene::new(0);
    let world = &scene.world;
    world.ostler(&["gc", "--json"]).exits(0).has("/aged_payloads", 0);
    world.configure("[record]\nkeep_days = 0.00000001\n");
    world.ostler(&["gc", "--json"]).exits(0).has("/aged_payloads", 101);
    world.ostler(&["ops", "--verb", "swept", "--json"]).has("/0/session", &*scene.id).has("/0/events", 101);
    world.ostler(&["record", "show", "--events", "--json"]).has("/1/payload", json!(null)).has("/0/tokens_in", 100);
    scene.verify(&[]).exits(0).has("/not_retained", 101).has("/events", 101);
    scene.rewrite(false, |events| events[40].header.tokens_out = Some(1));
    scene.is_caught("edited", [41, 41]);
}

#[test]
fn payloads_that_no_sweep_dropped_are_missed() {
    let scene = Scene::new(0);
    let read = |row: &rusqlite::Row| Ok(Segment { headers: row.get(0)?, payloads: Payloads::Kept(row.get(1)?) });
    let segment = scene.db.query_row("SELECT headers, payloads FROM segments", [], read).unwrap();
    let (Payloads::Kept(digests) | Payloads::Digests(digests)) = segment.aged().unwrap().payloads;
    scene.db.execute("UPDATE segments SET aged = 1, payloads = ?", [digests]).unwrap();
    scene.is_caught("removed", [1, 101]).says("not by a sweep");
}

#[test]
fn a_window_says_what_it_covered_and_is_held_to_a_signed_head() {
    let scene = Scene::new(30);
    scene.rewrite(false, |events| events[3].payload.push('!'));
    scene.is_caught("edited", [4, 4]);
    let window = ["--from", "50", "--to", "55"];
    scene
        .verify(&window)
        .exits(0)
        .has("/partial", true)
        .has("/covered/0/from", 50)
        .has("/covered/0/to", 161)
        .has("/events", 112);
    scene.verify(&["--since-checkpoint"]).exits(0).has("/events", 0).has("/partial", true);
    scene.verify(&["--since-checkpoint=0"]).exits(1);
    scene.db.execute("DELETE FROM segments WHERE first < 50 AND next >= 50", []).unwrap();
    scene.verify(&window).exits(1).has("/faults/0/kind", "removed");
}

#[test]
fn the_operation_log_is_guarded_and_a_later_write_covers_nothing_up() {
    let cases = [
        ("UPDATE operations SET actor = 'x' WHERE seq = 3", "event 3: edited"),
        ("DELETE FROM operations WHERE seq = 3", "event 3: deleted"),
        ("DELETE FROM operations WHERE seq > 5", "events 6 to"),
        ("DELETE FROM operations WHERE seq > 5; DELETE FROM log_seal", "operations"),
    ];
    for (statement, words) in cases {
        let world = shop().on_sqlite();
        world.quick(FIX, &[]).exits(0);
        database(&world).execute_batch(statement).unwrap();
        world.ostler(&["verify"]).exits(1).says(words);
        world.ostler(&["key", "rotate"]).exits(0);
        world.ostler(&["verify"]).exits(1).says(words);
    }
}

#[test]
fn a_store_that_was_put_back_to_an_older_copy_does_not_match_the_notes() {
    let world = shop().on_sqlite();
    let id = world.quick(FIX, &["--tier", "ship", "--max-time", "1m"]).exits(3).id();
    world.sh("\"$OSTLER\" daemon stop; mkdir ../older; cp ../state/ostler.db* ../older");
    world.ostler(&["reject", "-m", "Once more"]).exits(3);
    world.ostler(&["ship"]).exits(0);
    world.sh("\"$OSTLER\" daemon stop; rm ../state/ostler.db*; cp ../older/* ../state");
    world.ostler(&["verify", &id]).exits(1).says(&format!("{id}.2: the whole session is gone"));
}

#[test]
fn a_sweep_does_not_sign_for_an_emptied_session_and_a_new_log_does_not_hide_the_old() {
    let scene = Scene::new(0);
    let seal: String = scene.db.query_row("SELECT seal FROM sessions", [], |row| row.get(0)).unwrap();
    let emptied = Session { events: 0, ..Envelope::parse(&seal).unwrap().claim().unwrap() };
    scene.db.execute("UPDATE sessions SET seal = ?", [Key::from_seed(&[7; 32]).sign(&emptied).to_json()]).unwrap();
    scene.world.configure("[record]\nkeep_days = 0.00000001\n");
    scene.world.ostler(&["gc"]).exits(0);
    scene.verify(&[]).exits(1).says("its seal was changed before a later write");

    let scene = Scene::new(0);
    scene.db.execute_batch("DELETE FROM operations; DELETE FROM log_seal").unwrap();
    scene.world.ostler(&["key", "rotate"]).exits(0);
    scene.world.ostler(&["verify", "--all"]).exits(1).says("the operation that opened it is gone");
}

#[test]
fn one_session_that_was_put_back_to_an_older_seal_does_not_match_the_log() {
    let world = shop().on_sqlite();
    let id = world.start("echo ready; exec sleep 60", &[]);
    world.await_line(&id, "ready");
    let db = database(&world);
    db.execute_batch("CREATE TABLE older AS SELECT seal FROM sessions").unwrap();
    world.ostler(&["halt"]).exits(0);
    db.execute_batch("UPDATE sessions SET seal = (SELECT seal FROM older); DELETE FROM checkpoints").unwrap();
    world.ostler(&["verify", &format!("{id}.1")]).exits(1).says("it is an older copy");
}
