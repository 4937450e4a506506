//! What is handed over beside the program: its package, its manual, and the map of its crates.

use crate::*;

const TOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{TOP}/{path}")).unwrap()
}

#[test]
fn the_debian_package_runs_the_demo_and_completes_commands() {
    let world = checked_by("true");
    world.sh(&format!(
        "DEB_COMPRESSION=0 '{TOP}/scripts/make-deb' \"$OSTLER\" .. && dpkg-deb -x ../ostler_*.deb ../unpacked"
    ));
    world.try_sh("dpkg-deb -f ../ostler_*.deb Depends").says("libc6 (>=").says("bubblewrap");
    world
        .try_sh("top=$PWD/../unpacked; cd / && PATH=/usr/bin:/bin \"$top/usr/bin/ostler\" demo")
        .exits(0)
        .says("landed");
    world.try_sh("zcat ../unpacked/usr/share/man/man1/ostler.1.gz").says(".SS ostler token create");
    let complete = ". ../unpacked/usr/share/bash-completion/completions/ostler; COMP_WORDS=(ostler bak); COMP_CWORD=1; _ostler ostler bak ostler; echo $COMPREPLY";
    assert_eq!(world.sh(&format!("bash -c '{complete}'")), "bakeoff");
}

#[test]
fn the_reference_is_current_and_help_leads_with_what_most_need() {
    let world = checked_by("true");
    assert!(
        world.ostler(&["manual", "--markdown"]).stdout == read("docs/commands.md"),
        "run `ostler manual --markdown >docs/commands.md`"
    );
    assert!(world.ostler(&["--help"]).stdout.contains("believe\n\nMost people need:\n  run "));
}

#[test]
fn each_crate_depends_only_on_those_below_it_in_the_architecture() {
    let page = read("docs/architecture.md");
    let layers = Vec::from_iter(page.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()));
    let depth = |name: &str| {
        layers.iter().position(|layer| *layer == name).unwrap_or_else(|| panic!("{name} is not in the table"))
    };
    let kept_to = [
        ("rusqlite", "ostler-store"),
        ("tokio-postgres", "ostler-store"),
        ("axum", "ostler-server"),
        ("clap", "ostler"),
        ("temporalio-sdk", "ostler-temporal"),
    ];
    for folder in std::fs::read_dir(format!("{TOP}/crates")).unwrap().flatten() {
        let name = folder.file_name().into_string().unwrap();
        let manifest: toml::Table = read(&format!("crates/{name}/Cargo.toml")).parse().unwrap();
        for needed in manifest["dependencies"].as_table().unwrap().keys().filter(|_| name != "ostler-testkit") {
            assert!(!needed.starts_with("ostler") || depth(needed) > depth(&name), "{name} depends on {needed}");
            assert!(
                kept_to.iter().all(|(library, owner)| library != needed || *owner == name),
                "{name} depends on {needed}"
            );
            assert!(name != "ostler-core" || needed != "tokio");
        }
    }
}
