//! Whatever an agent writes, its reader does not panic.
#![no_main]

use ostler_agents::{AGENTS, Transcript};

libfuzzer_sys::fuzz_target!(|stream: &str| {
    for agent in AGENTS {
        let mut transcript = Transcript::default();
        stream.lines().for_each(|line| transcript.read(line, |value, transcript| agent.read(value, transcript)));
        transcript.close();
        std::hint::black_box((transcript.tokens(), transcript.take_events()));
    }
});
