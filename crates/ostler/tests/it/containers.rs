//! What is particular to containers. `sandbox` and `limits` hold the guarantees that both back ends share.

use ostler_testkit::in_containers;

use crate::*;

#[test]
fn the_image_stands_in_for_the_system_and_needs_no_bubblewrap() {
    in_containers(|| {
        let mut world = shop();
        world.write("../bin/bwrap", "#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1\n");
        world.put_on_path(&world.root.join("bin"));
        world.ostler(&["doctor"]).exits(0).says("on the image tested");
        let look = format!(
            "test $FROM_THE_IMAGE = yes && test ! -e /usr/bin/tar && \"$OSTLER_BIN\" --version && ! (exec 3<>/ostler/lifeline) && {FIX}"
        );
        world.quick(&look, &["--land"]).exits(0).has("/verdict/sandboxed", true);
        assert_eq!(world.sh("podman ps -aq"), "");

        world.sh("sed -i s/tested/absent/ ostler.toml && git commit -qam 'Name another image'");
        world.quick(FIX, &[]).exits(1).says("the image `absent` is not here");
        world.sh("sed -i '/sandbox/,$d' ostler.toml && git commit -qam 'Name no image'");
        world.ostler(&["doctor"]).says("No permissions").says("podman: put `image = ");
        world.configure("[sandbox]\nimage = 'tested'");
        world.quick("test $FROM_THE_IMAGE = yes && touch more", &[]).exits(0);
    });
}

#[test]
fn what_the_setup_step_installs_is_there_for_each_sandbox_and_none_can_change_it() {
    in_containers(|| {
        let world = World::new(
            OSTLER,
            &[
                (
                    "ostler.toml",
                    "setup = 'mkdir deps && echo whole >deps/lib'\n[checks]\ntest = 'grep whole deps/lib'\n",
                ),
                (".gitignore", "deps\n"),
            ],
        );
        world.quick("grep whole deps/lib && echo broken >deps/lib && touch work", &["--land"]).exits(0);
    });
}
