//! Joins the engine to Temporal, on a server and on its workers.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ostler_engine::workers::{CancellationToken, Dispatch, Worker, queues_of};
use ostler_engine::{Problem, Result};
use ostler_temporal::Temporal;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::team;
use crate::output::{Output, progress};
use crate::places::Places;

struct Queue(Temporal);

impl Dispatch for Queue {
    fn dispatch(&self, job: String, queue: String, withdrawn: CancellationToken) -> BoxFuture<'static, String> {
        self.0.clone().dispatch(job, queue, withdrawn).boxed()
    }
}

async fn connect(address: &str) -> Result<Temporal> {
    let unreachable = |error| Problem::refused(format!("Temporal cannot be reached at {address}: {error}"));
    Temporal::connect(address).await.map_err(unreachable)
}

pub async fn dispatch(address: &str) -> Result<Arc<dyn Dispatch>> {
    Ok(Arc::new(Queue(connect(address).await?)))
}

pub async fn work(places: &Places, options: team::Worker, output: Output) -> Result<()> {
    let stranger = || {
        Problem::usage("a worker needs its server's address, and a token with the scope `worker`")
            .hint("Use `ostler login URL`, or set OSTLER_URL, OSTLER_TOKEN and OSTLER_CA.")
    };
    let server = ostler_forge::Login::of(&places.caller()?.environment).ok_or_else(stranger)?;
    let queues =
        std::collections::BTreeSet::from_iter(&options.label).into_iter().map(|label| queues_of(label).map(Into::into));
    let (of_runs, of_checks): (Vec<_>, Vec<_>) = queues.collect::<Result<Vec<(_, _)>>>()?.into_iter().unzip();
    // Apart from a daemon's, so that both can be on one machine.
    let own = Places { home: places.home.join("worker"), ..places.clone() };
    let taken = || {
        Problem::refused(format!("a worker already runs on {}", places.home.display()))
            .hint("Give this one another OSTLER_HOME.")
    };
    let _lock = places.create_home().and_then(|()| crate::daemon::try_lock(&own))?.ok_or_else(taken)?;
    crate::daemon::raise_file_limit();

    let (name, url) = (
        options.name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into()),
        server.url.clone(),
    );
    let worker = Worker::start(
        &own.home,
        places.home.clone(),
        &own.config_file,
        &std::env::current_exe()?,
        name.clone(),
        server,
    )
    .await?;
    let temporal = connect(&options.temporal).await?;
    let attempt: ostler_temporal::Attempt = Arc::new(move |job: String, epoch| {
        let say_why = move |job: String, problem: Problem| eprintln!("job {job}, epoch {epoch}: {problem}");
        worker
            .clone()
            .attempt(job.clone(), epoch)
            .map(move |ended| ended.map_err(|problem| say_why(job, problem)).is_ok())
            .boxed()
    });

    let (mut terminate, mut interrupt, draining) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, CancellationToken::new());
    let signals = async {
        for _ in 0..2 {
            futures_util::future::select(terminate.recv().boxed(), interrupt.recv().boxed()).await;
            progress(if draining.is_cancelled() {
                "Other workers will take over."
            } else {
                "Finishing its jobs. A second signal ends it now."
            });
            draining.cancel();
        }
    };
    output.print(&json!({"name": name, "server": url, "labels": options.label}), |_| {
        format!("{name} works for {url}, on: {}", options.label.join(", "))
    });
    // The runs that it is finishing may need their checks from it.
    let (drained, cores) = (CancellationToken::new(), std::thread::available_parallelism().map_or(2, usize::from));
    let runs = temporal
        .work(&name, (of_runs, options.runs.into()), attempt.clone(), draining.cancelled())
        .inspect(|_| drained.cancel());
    let checks = temporal.work(&name, (of_checks, cores), attempt, drained.cancelled());
    tokio::select! {
        ended = futures_util::future::try_join(runs, checks) => ended.map(drop).map_err(Problem::refused),
        () = signals => Ok(()),
    }
}
