//! The JSON-RPC envelope.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Fits a large report without letting one harness exhaust memory.
pub const LINE_BYTES_MAX: usize = 4 << 20;

pub mod method {
    pub const INITIALIZE: &str = "initialize";
    pub const START: &str = "unit/start";
    pub const EVENT: &str = "unit/event";
    pub const HALT: &str = "unit/halt";
    pub const ABANDON: &str = "unit/abandon";
    pub const RESULT: &str = "unit/result";
    pub const GATE: &str = "gate/request";
    pub const PREPARE: &str = "stage/prepare";
    pub const BRIEF: &str = "stage/brief";
    pub const CHECK: &str = "stage/check";
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Frame {
    pub jsonrpc: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub params: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<RpcError>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RpcError {
    pub code: i64,
    pub message: String,
}

impl RpcError {
    pub const UNKNOWN_METHOD: i64 = -32601;
    pub const BAD_PARAMS: i64 = -32602;
    pub const UNSUPPORTED_VERSION: i64 = -32001;
}

impl Frame {
    pub fn request(id: u64, method: &str, params: impl Serialize) -> Self {
        Self { id: Some(id), ..Self::notification(method, params) }
    }

    pub fn notification(method: &str, params: impl Serialize) -> Self {
        Self { method: Some(method.into()), params: Some(json(params)), ..Self::blank() }
    }

    pub fn reply(id: u64, result: impl Serialize) -> Self {
        Self { id: Some(id), result: Some(json(result)), ..Self::blank() }
    }

    pub fn refusal(id: u64, code: i64, message: impl Into<String>) -> Self {
        Self { id: Some(id), error: Some(RpcError { code, message: message.into() }), ..Self::blank() }
    }

    pub fn to_line(&self) -> String {
        json(self).to_string()
    }

    fn blank() -> Self {
        Self { jsonrpc: "2.0".into(), ..Self::default() }
    }
}

fn json(value: impl Serialize) -> Value {
    serde_json::to_value(value).expect("wire types have string keys")
}
