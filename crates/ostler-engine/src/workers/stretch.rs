//! The server's side of a stretch: the run's supervisor, record and gateway, for a harness on a worker.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use ostler_core::lifecycle::Phase;
use ostler_core::run::{WaitCause, Waiting};
use ostler_core::supervisor::Input;
use ostler_gateway::Entrance;
use ostler_protocol::Inbound;
use ostler_sandbox::{GATEWAY_PORT, Scratch, short_socket_path};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::line::{Assignment, Down, Line, Up, Work, redacted};
use super::postings::Job;
use crate::context::{Context, Launch};
use crate::driver::{Driver, Ears, Notice, Parting, Post, Query};
use crate::{Result, lock};

/// How long a worker may take to save, once its run has been stopped.
const GRACE: Duration = Duration::from_secs(180);

struct Stretch<'a> {
    post: &'a Post,
    job: &'a Job,
    ears: &'a Ears,
    gateway: Option<(Entrance, Scratch)>,
}

impl Driver {
    pub(crate) async fn converse_with_worker(
        self: &Arc<Self>,
        context: &Arc<Context>,
        ears: &Ears,
        orders: UnboundedReceiver<String>,
    ) -> Result<Parting> {
        let (order, taken_over) = (self.run().order, lock(&self.posting).take());
        let mut posting = taken_over.map_or_else(|| self.engine.post(context, &order.id, false), Ok)?;
        let detail = super::untaken(context);
        self.feed(Input::Waiting(Some(Waiting { cause: WaitCause::Worker, detail, until: None })))?;
        let Some(mut arrival) = ears.stopped.run_until_cancelled(posting.next_worker()).await.transpose()? else {
            return Ok(Parting::Exited);
        };
        self.feed(Input::Waiting(None))?;
        self.feed(Input::Note(format!(
            "The worker {} has taken the run, in epoch {}.",
            arrival.worker, arrival.epoch
        )))?;

        let (base, launch) =
            (context.base_tip(&order.base_branch).await?, Launch { accounts: None, ..context.launch.clone() });
        let assignment = Assignment::new(context, &base, Work::Stretch((self.run(), launch).into()));
        let stretch = Stretch { post: &Post::new(self, context), job: &posting.job, ears, gateway: None };
        let overstay = ears.stopped.cancelled().then(|()| tokio::time::sleep(GRACE));
        let ending = tokio::select! {
            biased;
            () = arrival.ended.cancelled() => None,
            () = overstay => None,
            ending = stretch.serve(&mut arrival.line, assignment, orders) => ending.ok(),
        };
        match ending {
            Some(ending) => {
                posting.finish(arrival);
                ending
            }
            None => {
                *lock(&self.posting) = Some(posting);
                Ok(Parting::Lost)
            }
        }
    }
}

impl Stretch<'_> {
    /// The outer error is the line's, and the inner one the harness's.
    async fn serve(
        mut self,
        line: &mut Line,
        assignment: Assignment,
        mut orders: UnboundedReceiver<String>,
    ) -> Result<Result<Parting>> {
        let (post, mut answering, mut is_open, mut told) = (self.post, FuturesUnordered::new(), true, None);
        let mut changes = post.driver.changes();
        line.mouth.say(assignment).await?;
        loop {
            let down = tokio::select! {
                order = orders.recv(), if is_open => {
                    is_open = order.is_some();
                    Some(Down::Line(order))
                }
                Some(answer) = answering.next() => Some(answer),
                _ = changes.changed() => None,
                up = line.ear.hear() => match self.redacted(up?)? {
                    Up::Line(line) => self.hear(&line).map(|()| None)?,
                    Up::Notice(notice) => post.take(notice).ok().and(None),
                    Up::OpenGateway { id, has_fallback } => Some(Down::Answer(id, self.open_gateway(has_fallback))),
                    // At once, so that it keeps its place among the notices.
                    Up::Query(id, Query::Take(notice)) => Some(Down::Answer(id, post.take(notice).map(Into::into))),
                    Up::Query(id, query) => {
                        answering.push(post.answer(query).map(move |answer| Down::Answer(id, answer)).boxed());
                        None
                    }
                    Up::Done(ending) => return Ok(ending.map(|()| Parting::Exited)),
                },
            };
            let (run, alarm) = (post.driver.run(), post.alarm());
            if run.phase == Phase::AwaitingOracleApproval && !run.is_stopping() {
                return Ok(Ok(Parting::Released));
            }
            let news = Some((run.revision, alarm.clone()));
            if std::mem::replace(&mut told, news.clone()) != news {
                line.mouth.say(Down::News(run.into(), alarm)).await?;
            }
            if let Some(down) = down {
                line.mouth.say(down).await?;
            }
        }
    }

    fn redacted(&self, up: Up) -> Result<Up> {
        let context = &self.post.context;
        match up {
            // The record redacts for itself, and counts what it removes.
            Up::Notice(Notice::Record(_)) | Up::Query(_, Query::Take(Notice::Record(_))) => Ok(up),
            Up::Line(line) => Ok(Up::Line(redacted(context, serde_json::from_str::<Value>(&line)?)?.to_string())),
            other => redacted(context, other),
        }
    }

    fn hear(&self, line: &str) -> Result<()> {
        let Post { driver, context, .. } = self.post;
        match self.ears.classify(driver, context, line) {
            // The clocks start only now, since fetching the code is no fault of the harness's.
            Some(Inbound::StartAck) => driver.feed(Input::Message(Inbound::StartAck)).and(driver.feed(Input::Launched)),
            message => message.map_or(Ok(()), |message| driver.feed(Input::Message(message))),
        }
    }

    /// Closes that of the last session.
    fn open_gateway(&mut self, has_fallback: bool) -> Result<Value> {
        let shared = &self.post.driver.engine.shared;
        let scratch = Scratch::new(&shared.scratch)?;
        *lock(&self.job.gateway) = scratch.own("gateway.sock");
        let (_folder, socket) = short_socket_path(&scratch.own("gateway.sock"))?;
        let entrance = shared.gateway.open_socket(self.post.policy(has_fallback)?, &socket, GATEWAY_PORT)?;
        Ok(json!(self.gateway.insert((entrance, scratch)).0.environment()))
    }
}
