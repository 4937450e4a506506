//! Tells a suite that cannot start from one that is merely red.

use crate::inventory::{Inventory, Status};
use crate::project::Files;
use crate::workspace::Finished;
use crate::{file_name, pattern};

/// The line that names a program or dependency that the sandbox lacks.
pub(crate) fn missing_piece(finished: &Finished, inventory: &Inventory, files: &Files) -> Option<String> {
    if inventory.is_too_large {
        return Some("its test report is past the limit of 256 MiB or a million tests".into());
    }
    if let Some(copy) = &inventory.imported_copy {
        return Some(format!(
            "the tests import {copy} and not the repository's own code; install the project with `pip install -e .`"
        ));
    }
    let exit = finished.exit.filter(|exit| !exit.success())?;
    if inventory.tests.values().any(|test| test.status == Status::Passed && !test.is_group) {
        return None;
    }
    // A missing piece of the project itself is what the task may be about.
    let is_own = |name: &str| {
        files
            .keys()
            .any(|path| path.iter().any(|part| part == name) || file_name(path).strip_suffix(".py") == Some(name))
    };
    let python = pattern!(r#"No module named ['"]?([A-Za-z0-9_]+)"#);
    let node = pattern!(r#"Cannot find (module|package) ['"][^./'"]"#);
    let program = pattern!(
        r"(^|: )[^./\s:][^\s:]*: (command )?not found$|^make.*: [^./\s:]+: No such file or directory$|^bwrap: "
    );
    let download = pattern!(
        r"(?x)no\ matching\ package\ named | failed\ to\ download | attempting\ to\ make\ an\ HTTP\ request | you\ are\ in\ the\ offline\ mode
        | missing\ go\.sum\ entry | module\ lookup\ disabled | rustup\ could\ not\ choose | toolchain\ '.*'\ is\ not\ installed
        | no\ such\ command:\ ` | linker\ `.*`\ not\ found | pyenv:\ version\ .*\ is\ not\ installed"
    );
    let details = inventory.tests.values().flat_map(|test| test.detail.lines());
    let found = finished.output.lines().chain(details).find(|line| {
        python.captures(line).is_some_and(|found| !is_own(&found[1]))
            || [node, program, download].iter().any(|kind| kind.is_match(line))
    });
    // 125 is how a container engine fails.
    let ran_nothing =
        || finished.output.lines().last().filter(|line| matches!(exit.0, 125..=127) && !line.contains(" ./"));
    found.or_else(ran_nothing).map(|line| line.trim().into())
}
