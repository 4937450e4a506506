//! What is particular to PostgreSQL. `TEST_STORE=postgres` runs every other test on it too.

use ostler_testkit::{Postgres, eventually};

use crate::*;

#[test]
fn a_store_moves_whole_and_verifies_and_an_edit_there_is_found() {
    let (world, postgres) = (shop().on_sqlite(), Postgres::start());
    let first = world.quick(&format!("printf 'a\\0b \\303\\251\\n'; {FIX}"), &["--land"]).exits(0).id();
    let read = || {
        world.sh(&format!(
            "\"$OSTLER\" ops --json --limit 1000; \"$OSTLER\" show {first} --json; \"$OSTLER\" logs {first} --full"
        ))
    };
    let before = read();
    world.ostler(&["store", "move", "postgres://ostler@/postgres?host=/nowhere"]).exits(1);
    world.ostler(&["store", "move", &postgres.url()]).exits(0).says("verifies there");
    assert_eq!(read(), before);
    assert_eq!(world.sh("stat -c %a ../state/store-url; ls ../state | grep -c ostler.db || :"), "600\n0");
    world.quick("touch more", &["--land"]).exits(0);
    world.ostler(&["verify", "--all"]).exits(0);

    world
        .try_sh(&format!("OSTLER_HOME=../other \"$OSTLER\" store move '{}'", postgres.url()))
        .exits(1)
        .says("not empty");
    world.sh("mkdir ../twin && cp ../state/store-url ../state/*.pem ../twin");
    world.try_sh("OSTLER_HOME=../twin \"$OSTLER\" daemon run").says("another daemon drives");
    postgres.sql("UPDATE operations SET actor = 'someone' WHERE seq = 3");
    world.ostler(&["verify", "--all"]).exits(1);
}

#[test]
fn a_run_carries_on_after_the_database_has_been_away() {
    let (world, mut postgres) = (shop().on_sqlite(), Postgres::start());
    world.ostler(&["store", "move", &postgres.url()]).exits(0);
    let id = world.start(&format!("test -e begun || {{ touch begun; echo working; sleep 2; }}; {FIX}"), &["--land"]);
    world.await_line(&id, "working");
    postgres.stop();
    eventually("a write fails", || world.read("../state/daemon.log").contains("the store failed").then_some(()));
    postgres.start_again();
    world.ostler(&["wait", &id, "--json"]).exits(0).has("/attempts", 1);
    assert_eq!(operations(&world, "landed").len(), 1);
    world.ostler(&["verify", "--all"]).exits(0);
}
