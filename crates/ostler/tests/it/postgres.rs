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

#[test]
fn several_writers_keep_one_chain_and_only_one_stores_each_step_of_a_run() {
    use ostler_core::supervisor::{Charge, Event, Step};

    for postgres in [None, Some(Postgres::start())] {
        let world = shop().on_sqlite();
        postgres.iter().for_each(|postgres| drop(world.ostler(&["store", "move", &postgres.url()]).exits(0)));
        let id = world.quick(FIX, &[]).exits(0).id();
        world.ostler(&["daemon", "stop"]).exits(0);
        let write = || {
            let (store, mut stored) = (ostler_store::Store::open(&world.root.join("state")).unwrap(), 0);
            while stored < 25 {
                let mut run = store.run(&id).unwrap().unwrap();
                let spend = ostler_core::money::Spend { cost: ostler_core::money::MicroUsd(7), ..Default::default() };
                (run.revision, run.spend) = (run.revision + 1, run.spend.plus(spend));
                let charges = vec![Charge { agent: "a".into(), model: "m".into(), spend, estimated: false }];
                let step = Step { events: vec![Event::Note { text: "one more".into() }], charges, effects: Vec::new() };
                match store.commit(&run, &step, "writer", run.order.created_at, false) {
                    Err(ostler_store::Error::Stale) => {}
                    done => stored += done.map(|()| 1).unwrap(),
                }
            }
            store
        };
        let stores =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(write)).map(|writer| writer.join().unwrap()));
        assert_eq!((stores[0].spent_since(0).unwrap().0, &world.show(&id)["cost_micro_usd"]), (700, &700.into()));
        assert_eq!(operations(&world, "note").iter().filter(|entry| entry["actor"] == "writer").count(), 100);
        world.ostler(&["verify", "--all"]).exits(0);
    }
}
