//! Rootless Podman, with an image made of this machine's own files.

use crate::World;
use crate::namespace::{as_ordinary_user, run_again};

const INSIDE: &str = "OSTLER_TEST_CONTAINERS";
const IMPORT: &str = r#"set -e
mkdir -p ~/.config/containers "$XDG_RUNTIME_DIR"; chmod 700 "$XDG_RUNTIME_DIR"
printf '[storage]\ndriver = "overlay"\n[storage.options.overlay]\nignore_chown_errors = "true"\n' >~/.config/containers/storage.conf
printf '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n' >~/.config/containers/containers.conf
programs=$(for name in sh cat chmod cp curl cut env git grep head ln ls mkdir mkfifo mv nohup rev rm sed seq setsid sleep touch truncate; do
    ls "/usr/bin/$name"; done)
libraries=$(ldd $programs /usr/bin/python3 | grep -o '/[^ ]*\.so[^ ]*' | sort -u)
tar -chf - /bin/sh $programs $libraries 2>/dev/null | podman import -q --change 'ENV FROM_THE_IMAGE=yes' - tested"#;

/// Runs `test` as someone other than root, with each world's `ostler.toml` naming an image.
pub fn in_containers(test: impl FnOnce()) {
    if is_wanted() { test() } else { run_again(as_ordinary_user(), INSIDE) }
}

pub(crate) fn is_wanted() -> bool {
    std::env::var_os(INSIDE).is_some()
}

pub(crate) fn furnish(world: &mut World) {
    world.set("XDG_RUNTIME_DIR", &world.root.join("run").display().to_string());
    world.sh(IMPORT);
    assert_eq!(world.sh("podman info --format '{{.Host.Security.Rootless}}'"), "true");
    let settings = std::fs::read_to_string(world.repo.join("ostler.toml")).unwrap_or_default();
    world.commit(&[("ostler.toml", &(settings + "\n[sandbox]\nimage = \"tested\"\n"))]);
}

/// Podman keeps a process, to hold its namespaces open.
pub(crate) fn clear(world: &World) {
    world.try_sh("podman rm -af -t 0; kill $(cat \"$XDG_RUNTIME_DIR/libpod/tmp/pause.pid\")");
}
