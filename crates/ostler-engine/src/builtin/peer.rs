//! The harness's side of the protocol.

use std::sync::atomic::{AtomicU64, Ordering};

use ostler_protocol::{
    Capabilities, DeliveryKind, Empty, Frame, Gate, HarnessInfo, Hello, Isolation, Metering, Metric, Observation,
    STAGES_EXTENSION, UnitEvent, VERSION, WorkOrder, method,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::{Flow, Stop};
use crate::driver::Wire;

pub(super) struct Peer {
    to_supervisor: mpsc::Sender<String>,
    replies: Mutex<mpsc::UnboundedReceiver<Value>>,
    asked: AtomicU64,
    closed: CancellationToken,
}

impl Peer {
    /// Answers `initialize` and `unit/start`. `None` if the supervisor hangs up first.
    pub async fn greet(wire: Wire, isolated: bool) -> Option<(Self, WorkOrder)> {
        let Wire { mut from_supervisor, to_supervisor } = wire;
        let mut answer = async |expected: &str, result: Value| {
            let request: Frame = serde_json::from_str(&from_supervisor.recv().await?).ok()?;
            let id = request.id.filter(|_| request.method.as_deref() == Some(expected))?;
            to_supervisor.send(Frame::reply(id, result).to_line()).await.ok()?;
            request.params
        };
        answer(method::INITIALIZE, serde_json::json!(hello(isolated))).await?;
        let order = serde_json::from_value(answer(method::START, serde_json::json!(Empty {})).await?).ok()?;

        let ((replied, replies), closed) = (mpsc::unbounded_channel(), CancellationToken::new());
        let (closer, acknowledger) = (closed.clone().drop_guard(), to_supervisor.downgrade());
        tokio::spawn(async move {
            let _closer = closer;
            while let Some(Ok(frame)) = from_supervisor.recv().await.map(|line| serde_json::from_str::<Frame>(&line)) {
                match (frame.result, frame.id.zip(acknowledger.upgrade())) {
                    (Some(result), _) => drop(replied.send(result)),
                    // The only requests from here on are to halt and to abandon.
                    (None, Some((id, sender))) => return drop(sender.send(Frame::reply(id, Empty {}).to_line()).await),
                    (None, None) => return,
                }
            }
        });
        Some((Self { to_supervisor, replies: Mutex::new(replies), asked: AtomicU64::new(0), closed }, order))
    }

    pub async fn notify(&self, method: &str, params: impl Serialize) {
        self.send(Frame::notification(method, params)).await;
    }

    pub async fn observe(&self, observation: Observation) {
        self.notify(method::EVENT, UnitEvent::Observed { observation }).await;
    }

    /// Says that work is going on.
    pub async fn beat(&self) {
        self.notify(method::EVENT, UnitEvent::Metric(Metric::default())).await;
    }

    /// The reply comes after all that was said before it has been committed, so an attempt is counted before it starts.
    pub async fn ask<T: DeserializeOwned>(&self, method: &str, params: impl Serialize) -> Flow<T> {
        self.send(Frame::request(self.asked.fetch_add(1, Ordering::Relaxed), method, params)).await;
        let reply = self.replies.lock().await.recv().await.ok_or(Stop::Told)?;
        Ok(serde_json::from_value(reply)?)
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    async fn send(&self, frame: Frame) {
        // The supervisor's end stays open for as long as this one does.
        let _ = self.to_supervisor.send(frame.to_line()).await;
    }
}

fn hello(isolated: bool) -> Hello {
    Hello {
        protocol_version: VERSION.into(),
        harness: HarnessInfo { name: "ostler".into(), version: env!("CARGO_PKG_VERSION").into() },
        capabilities: Capabilities {
            isolation: if isolated { Isolation::Container } else { Isolation::Host },
            // The gateway meters, and the harness claims nothing.
            metering: Metering::None,
            gates: vec![Gate::Oracle],
            delivery: DeliveryKind::Bundle,
            resume: true,
            halt: true,
        },
        extensions: vec![STAGES_EXTENSION.into()],
    }
}
