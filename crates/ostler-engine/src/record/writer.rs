//! A recorder's second thread: it redacts, packs and spools, so that reading never waits for the disk.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ostler_record::{About, Batch, Boundary, Event, Intake, Segment};
use tokio::sync::{mpsc, watch};

use super::spool::{Slot, Spool, size_on_disk};
use crate::secrets::Secrets;
use crate::{Caller, Problem, Result, now};

/// How long an import waits for room in a full spool.
const ROOM_WAIT: Duration = Duration::from_secs(20);

pub(super) struct Parcel {
    pub events: Vec<Event>,
    pub progress: String,
    /// Set on the last one: its boundary, and the agent's outcome.
    pub ending: Option<(Boundary, String)>,
}

pub(super) struct Writer {
    pub about: About,
    pub number: u64,
    pub spool: Spool,
    pub slot: (Slot, File),
    pub spool_bytes_max: u64,
    /// An agent is at work, and so nothing may wait.
    pub is_live: bool,
    pub intake: Intake,
    pub caller: Caller,
    pub worktree: PathBuf,
    pub spooled: watch::Sender<()>,
}

impl Writer {
    pub fn run(mut self, mut parcels: mpsc::Receiver<Parcel>) -> Result<()> {
        let (mut secrets, mut lost, mut spool_bytes) = (Secrets::default(), 0, self.spool.bytes());
        let mut redactor = secrets.redactor();
        while let Some(Parcel { mut events, progress, ending }) = parcels.blocking_recv() {
            // The agent may have just written a new one.
            if secrets.gather(&self.caller.environment, &[&self.worktree, &self.caller.directory]) {
                redactor = secrets.redactor();
            }
            events.iter_mut().for_each(|event| self.intake.admit(&redactor, event));
            let count: u64 = events.iter().map(|event| event.header.lost.max(1)).fold(0, u64::saturating_add);
            if lost > 0 {
                events.insert(0, Event::gap(lost, &format!("{lost} events did not fit in the spool"), now()));
            }
            let (boundary, outcome) = ending.unzip();
            let batch = Batch {
                about: self.about.clone(),
                number: self.number,
                boundary: boundary.or(Boundary::within(&events)),
                outcome,
                progress,
                segment: Segment::pack(&events),
            };
            let bytes = batch.encode();
            // The last batch always goes in, because it carries the count.
            let written = match boundary.is_some() || self.has_room(&mut spool_bytes) {
                true => self.slot.0.write(self.number, &bytes).map_err(Problem::from),
                false => Err(Problem::refused("the spool is full, and the daemon does not empty it")
                    .hint("See `ostler record flush`. The same command then carries on where it stopped.")),
            };
            match written {
                Ok(()) => {
                    (self.number, lost, spool_bytes) =
                        (self.number + 1, 0, spool_bytes + size_on_disk(bytes.len() as u64))
                }
                Err(_) if self.is_live && boundary.is_none() => lost = lost.saturating_add(count),
                Err(problem) => return Err(problem),
            }
            self.spooled.send_replace(());
        }
        Ok(())
    }

    /// `estimate` only grows between looks, so the spool is measured only when it may be full.
    fn has_room(&self, estimate: &mut u64) -> bool {
        let started = Instant::now();
        while *estimate >= self.spool_bytes_max {
            *estimate = self.spool.bytes();
            if *estimate >= self.spool_bytes_max {
                if self.is_live || started.elapsed() > ROOM_WAIT {
                    return false;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        true
    }
}
