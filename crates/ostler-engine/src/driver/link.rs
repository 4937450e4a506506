//! The line between the supervisor and one harness. Everything that the harness says passes the monitor.

use std::sync::{Arc, Mutex};

use ostler_core::run::Reason;
use ostler_core::supervisor::{Input, NEEDS_KEY};
use ostler_protocol::{Empty, Frame, Monitor, Repo, Resume, WireCaps, WorkItem, WorkItemKind, WorkOrder, method};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Driver;
use crate::context::Context;
use crate::{Result, builtin, lock};

/// A harness that talks faster than the store can write is made to wait.
const LINES_BUFFERED: usize = 16;

/// The harness's end: lines in, and lines out.
pub(crate) struct Wire {
    pub from_supervisor: mpsc::UnboundedReceiver<String>,
    pub to_supervisor: mpsc::Sender<String>,
}

/// The supervisor's end. Dropping it closes the harness's input.
pub(super) struct Link {
    to_harness: mpsc::UnboundedSender<String>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    monitor: Mutex<Monitor>,
    order: Mutex<Option<WorkOrder>>,
    stopped: CancellationToken,
}

impl Link {
    pub fn send(&self, frame: &Frame) {
        // A harness that has gone is reported by its task.
        let _ = self.to_harness.send(frame.to_line());
    }

    pub fn send_order(&self) {
        let order = lock(&self.shared.order).take();
        self.send(&lock(&self.shared.monitor).request(method::START, order));
    }

    pub fn stop(self, request: Option<&'static str>) {
        request.into_iter().for_each(|request| self.send(&lock(&self.shared.monitor).request(request, Empty {})));
        self.shared.stopped.cancel();
    }
}

impl Driver {
    pub(super) fn spawn_harness(self: &Arc<Self>) -> Link {
        let (to_harness, from_supervisor) = mpsc::unbounded_channel();
        let (to_supervisor, lines) = mpsc::channel(LINES_BUFFERED);
        let (link, driver) = (Link { to_harness, shared: Arc::default() }, self.clone());
        link.send(&lock(&link.shared.monitor).initialize());
        let conversation = self.clone().converse(link.shared.clone(), Wire { from_supervisor, to_supervisor }, lines);
        tokio::spawn(async move {
            // In a task of its own, so that even a panic ends in `Exited`.
            match tokio::spawn(conversation).await {
                Ok(Ok(())) => {}
                Ok(Err(problem)) => driver.interrupt(Reason::HarnessLost, problem.in_full()),
                Err(panic) => driver.interrupt(Reason::HarnessLost, panic.to_string()),
            }
            let _ = driver.engine.store.close_sessions(&driver.run().order.id);
            {
                let mut state = lock(&driver.state);
                (state.link, state.permit) = (None, None);
            }
            driver.set_step(None);
            driver.tell(Input::Exited);
        });
        link
    }

    async fn converse(
        self: Arc<Self>,
        shared: Arc<Shared>,
        wire: Wire,
        mut lines: mpsc::Receiver<String>,
    ) -> Result<()> {
        let context = self.context().await?;
        self.salvage(&context).await?;
        if context.launch.accounts.is_some() && context.upstreams.is_empty() {
            self.interrupt(Reason::NeedsKey, NEEDS_KEY);
            return Ok(());
        }
        match shared.stopped.run_until_cancelled(self.admit(&context)).await {
            Some(Ok(())) => {}
            Some(Err(problem)) => return Ok(self.interrupt(Reason::DailyCap, problem.in_full())),
            None => return Ok(()),
        }
        let order = self.work_order(&context).await?;
        *lock(&shared.order) = Some(order);
        let listen = async {
            while let Some(line) = lines.recv().await {
                let heard = lock(&shared.monitor).on_line(&line);
                match heard {
                    Ok(message) => message.into_iter().for_each(|message| self.tell(Input::Message(message))),
                    Err(violation) => self.tell(Input::Violation(context.redact(&violation.to_string()))),
                }
            }
        };
        tokio::join!(builtin::run(&self, &context, wire), listen).0
    }

    async fn work_order(&self, context: &Context) -> Result<WorkOrder> {
        let run = self.run();
        let (order, caps) = (&run.order, run.caps);
        let checks = context.base_project(&order.base_branch).await?.checks;
        let slug = context.launch.site.repo.worktree.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(WorkOrder {
            unit_id: order.id.clone(),
            work_item: WorkItem {
                kind: WorkItemKind::RoadmapItem,
                reference: format!("ostler:{}", order.id),
                fingerprint: None,
            },
            tier: order.tier.on_the_wire(),
            task: self.engine.store.task(&order.id)?,
            repo: Repo { url: String::new(), slug, base_branch: order.base_branch.clone() },
            branch: run.branch(),
            test_cmd: checks.iter().map(|check| &*check.run).collect::<Vec<_>>().join(" && "),
            caps: WireCaps {
                usd: caps.usd.minus(run.spend.cost).usd(),
                wall_clock_secs: caps.time_ms.saturating_sub(run.elapsed_ms).div_ceil(1000),
                min_review_rounds: if order.quick { 1 } else { order.review_rounds },
            },
            resume: (run.elapsed_ms > 0 || run.oracle_frozen).then_some(Resume { oracle_frozen: run.oracle_frozen }),
        })
    }
}
