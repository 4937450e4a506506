//! Stands in for `cluster` in a build without Temporal.

use std::sync::Arc;

use ostler_engine::workers::Dispatch;
use ostler_engine::{Problem, Result};

use crate::output::Output;
use crate::places::Places;

pub async fn dispatch(_: &str) -> Result<Arc<dyn Dispatch>> {
    Err(Problem::usage("this Ostler was built without workers").hint("Build it with `--features temporal`."))
}

pub async fn work(_: &Places, options: crate::cli::team::Worker, _: Output) -> Result<()> {
    dispatch(&options.temporal).await.map(drop)
}
