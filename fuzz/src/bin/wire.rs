//! Whatever a harness writes, the monitor lets nothing through after its result.
#![no_main]

use ostler_protocol::{Empty, Inbound, Monitor, method};

libfuzzer_sys::fuzz_target!(|stream: &str| {
    let (mut monitor, mut has_ended) = (Monitor::default(), false);
    monitor.initialize(true);
    monitor.request(method::START, Empty {});
    for message in stream.lines().filter_map(|line| monitor.on_line(line).ok().flatten()) {
        assert!(!has_ended || !matches!(message, Inbound::Event(_) | Inbound::Request { .. } | Inbound::Result(_)));
        has_ended |= matches!(message, Inbound::Result(_));
    }
});
