//! The supervisor, as the built-in harness reaches it: in this process, or on a worker's server.

use std::sync::Arc;

use ostler_core::run::{Run, Save};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::Result;
use crate::driver::{Notice, Post, Query};
use crate::session::Alarm;
use crate::workers::Uplink;

pub(crate) enum Office {
    Here(Post),
    There(Arc<Uplink>),
}

impl Office {
    /// For what is never sent to a worker, such as a subscription's login.
    pub fn here(&self) -> Option<&Post> {
        if let Self::Here(post) = self { Some(post) } else { None }
    }

    /// It is at least as new as the last answer, or line of the protocol.
    pub fn run(&self) -> Run {
        match self {
            Self::Here(post) => post.driver.run(),
            Self::There(uplink) => uplink.run(),
        }
    }

    pub fn alarm(&self) -> Option<Alarm> {
        match self {
            Self::Here(post) => post.alarm(),
            Self::There(uplink) => uplink.alarm(),
        }
    }

    /// Marks each change of the run or the alarm.
    pub fn changes(&self) -> watch::Receiver<Option<String>> {
        match self {
            Self::Here(post) => post.driver.changes(),
            Self::There(uplink) => uplink.changes(),
        }
    }

    /// For what the harness can do nothing about if it fails.
    pub fn tell(&self, notice: Notice) {
        match self {
            Self::Here(post) => {
                post.take(notice).unwrap_or_else(|problem| eprintln!("run {}: {problem}", self.run().order.id))
            }
            Self::There(uplink) => uplink.tell(notice),
        }
    }

    pub async fn report(&self, notice: Notice) -> Result<()> {
        self.ask(Query::Take(notice)).await
    }

    pub async fn ask<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        match self {
            Self::Here(post) => Ok(serde_json::from_value(Box::pin(post.answer(query)).await?)?),
            Self::There(uplink) => uplink.ask(query).await,
        }
    }

    pub async fn save(&self, save: Save, is_finished: bool) -> Result<()> {
        match self {
            Self::Here(_) => self.ask(Query::Save { save, is_finished }).await,
            Self::There(uplink) => uplink.save(save, is_finished).await,
        }
    }
}
