//! Limits on each sandbox, and on what comes out of it.

use crate::*;

on_each_back_end! {
    a_sandbox_that_passes_a_limit_is_stopped_and_its_work_kept,
    a_report_past_its_limit_is_refused_and_not_read_in_part,
}

fn a_sandbox_that_passes_a_limit_is_stopped_and_its_work_kept() {
    for (limit, excess) in [
        ("memory_mib = 100", "python3 -c 'import time; held = b\"x\" * 200_000_000; time.sleep(600)'"),
        ("processes = 200", "for child in $(seq 250); do sleep 600 & done; wait"),
        ("disk_mib = 10", "while sleep 0.1; do head -c 2000000 /dev/zero >>/tmp/large; done"),
    ] {
        let world = checked_by("true");
        world.configure(&format!("[sandbox]\n{limit}"));
        let key = limit.split(' ').next().unwrap();
        world
            .quick(&format!("echo kept >work; {excess}"), &["--max-time", "1m"])
            .exits(3)
            .has("/reason", "agent_killed")
            .says(&format!("`{key}`"));
        world.ostler(&["diff"]).says("+kept");
        world.ostler(&["doctor"]).says(limit.rsplit(' ').next().unwrap());
    }
}

fn a_report_past_its_limit_is_refused_and_not_read_in_part() {
    let world = checked_by("test ! -e work || truncate -s 300M report.xml");
    assert!(world.quick("touch work", &[]).says("256 MiB").code != 0);
}
