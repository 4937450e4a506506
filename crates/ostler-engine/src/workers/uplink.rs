//! The worker's side of a stretch: what stands in for the supervisor there.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ostler_core::run::{Run, Save};
use ostler_gateway::CONNECTIONS_MAX;
use ostler_git::Mirror;
use ostler_sandbox::Job;
use ostler_verify::Workspace;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::line::{Down, Ear, Line, Purpose, Up, commits_of};
use super::worker::Attempt;
use crate::builtin::{self, Office};
use crate::context::Context;
use crate::driver::{Notice, Query, Wire};
use crate::session::Alarm;
use crate::{Problem, Result, lock};

pub(crate) struct Uplink {
    attempt: Attempt,
    mirror: Mirror,
    outbox: mpsc::UnboundedSender<Up>,
    asked: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Result<Value>>>>,
    news: Mutex<(Run, Option<Alarm>)>,
    changes: watch::Sender<Option<String>>,
}

/// Runs the built-in harness. It is dropped, with its sandbox, the moment that the line fails.
pub(super) async fn drive(attempt: Attempt, mut line: Line, run: Run, context: Context) -> Result<()> {
    let ((outbox, mut unsent), (orders, from_supervisor), (to_supervisor, mut lines)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel(), mpsc::channel(1));
    let (mirror, news, (asked, waiting, changes)) =
        (context.verifier.mirror.clone(), Mutex::new((run, None)), Default::default());
    let uplink = Arc::new(Uplink { attempt, mirror, outbox, asked, waiting, news, changes });
    let (office, context) =
        (Office::There(uplink.clone()), Arc::new(Context { uplink: Some(uplink.clone()), ..context }));
    let work = async {
        let relay = async {
            while let Some(line) = lines.recv().await {
                uplink.send(Up::Line(line));
            }
        };
        let harness = async {
            let wire = Wire { from_supervisor, to_supervisor };
            uplink.fetch_work().await?;
            builtin::run(&office, &context, wire).await
        };
        uplink.send(Up::Done(tokio::join!(harness, relay).0));
        std::future::pending().await
    };
    let speak = async {
        while let Some(up) = unsent.recv().await {
            line.mouth.say(up).await?;
        }
        Ok(())
    };
    tokio::select! {
        biased;
        heard = uplink.listen(&mut line.ear, orders) => heard,
        spoken = speak => spoken,
        never = work => never,
    }
}

impl Uplink {
    async fn listen(&self, ear: &mut Ear, orders: mpsc::UnboundedSender<String>) -> Result<()> {
        let mut orders = Some(orders);
        loop {
            match ear.hear().await? {
                Down::Line(Some(line)) => drop(orders.as_ref().map(|orders| orders.send(line))),
                Down::Line(None) => orders = None,
                Down::Received => return Ok(()),
                Down::Answer(id, answer) => drop(lock(&self.waiting).remove(&id).map(|asker| asker.send(answer))),
                Down::News(run, alarm) => {
                    *lock(&self.news) = (*run, alarm);
                    self.changes.send_replace(None);
                }
            }
        }
    }

    fn send(&self, up: Up) {
        // The line's failure ends the whole stretch.
        let _ = self.outbox.send(up);
    }

    async fn exchange<T: DeserializeOwned>(&self, up: impl FnOnce(u64) -> Up) -> Result<T> {
        let (id, (sender, answer)) = (self.asked.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        lock(&self.waiting).insert(id, sender);
        self.send(up(id));
        Ok(serde_json::from_value(answer.await.map_err(Problem::internal)??)?)
    }

    pub fn run(&self) -> Run {
        lock(&self.news).0.clone()
    }

    pub fn alarm(&self) -> Option<Alarm> {
        lock(&self.news).1.clone()
    }

    pub fn changes(&self) -> watch::Receiver<Option<String>> {
        self.changes.subscribe()
    }

    pub fn tell(&self, notice: Notice) {
        self.send(Up::Notice(notice));
    }

    pub async fn ask<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        self.exchange(|id| Up::Query(id, query)).await
    }

    pub async fn base_tip(&self) -> Result<String> {
        let tip: String = self.ask(Query::BaseTip).await?;
        self.attempt.fetch_base(&self.mirror, &tip).await.map(|()| tip)
    }

    async fn fetch_work(&self) -> Result<()> {
        let run = self.run();
        let others = [run.order.base, run.order.start].into_iter().chain(run.oracle.map(|oracle| oracle.commit));
        self.attempt.fetch(&self.mirror, commits_of(&run.work).chain(others).collect()).await
    }

    pub async fn save(&self, save: Save, is_finished: bool) -> Result<()> {
        let saved = self.run().work;
        if save != saved {
            self.attempt.push(&self.mirror, commits_of(&save).collect(), commits_of(&saved).collect()).await?;
        }
        self.ask::<()>(Query::Save { save, is_finished }).await?;
        // The server adds its trailers to what is finished.
        if is_finished { self.fetch_work().await } else { Ok(()) }
    }

    /// Leads `job` to the server's gateway, for as long as the result is kept.
    pub async fn connect<'a>(
        &self,
        workspace: &'a Workspace,
        job: &mut Job<'a>,
        has_fallback: bool,
    ) -> Result<DropGuard> {
        job.environment
            .extend(self.exchange::<Vec<(String, String)>>(|id| Up::OpenGateway { id, has_fallback }).await?);
        let (_folder, socket) = workspace.way_out(job)?;
        let (listener, attempt, closed) =
            (tokio::net::UnixListener::bind(socket)?, self.attempt.clone(), CancellationToken::new());
        let (room, guard) = (Arc::new(Semaphore::new(CONNECTIONS_MAX)), closed.clone().drop_guard());
        tokio::spawn(closed.clone().run_until_cancelled_owned(async move {
            while let Ok(place) = room.clone().acquire_owned().await {
                let (Ok((stream, _)), attempt) = (listener.accept().await, attempt.clone()) else { continue };
                let tunnel =
                    async move { Result::Ok((attempt.dial(Purpose::Gateway).await?.splice(stream).await, place)) };
                tokio::spawn(closed.clone().run_until_cancelled_owned(tunnel));
            }
        }));
        Ok(guard)
    }
}
