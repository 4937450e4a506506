//! Harness protocol 0.1: JSON-RPC 2.0, one object a line.
//!
//! This crate knows what a message means and whether it is legal on the wire. It knows nothing of phases or time.

mod frame;
mod monitor;
mod types;

pub use frame::{Frame, LINE_BYTES_MAX, RpcError, method};
pub use monitor::{Inbound, Monitor, Request, Violation};
pub use types::*;

pub const VERSION: &str = "0.1";

/// The extension under which a harness may ask Ostler to prepare, brief and check its stages.
pub const STAGES_EXTENSION: &str = "stages";

/// Versions are compatible when their major numbers are equal.
pub fn compatible(version: &str) -> bool {
    version.split('.').next() == VERSION.split('.').next()
}

/// The JSON schema of a line, with the parameters and results of every method among its definitions.
pub fn schema() -> serde_json::Value {
    let mut generator = schemars::SchemaGenerator::default();
    let methods = serde_json::json!({
        method::INITIALIZE: {"params": generator.subschema_for::<Initialize>(), "result": generator.subschema_for::<Hello>()},
        method::START: {"params": generator.subschema_for::<WorkOrder>(), "result": generator.subschema_for::<Empty>()},
        method::EVENT: {"params": generator.subschema_for::<UnitEvent>()},
        method::GATE: {"params": generator.subschema_for::<GateRequest>(), "result": generator.subschema_for::<GateReply>()},
        method::RESULT: {"params": generator.subschema_for::<UnitResult>()},
        method::BRIEF: {"result": generator.subschema_for::<Brief>()},
        method::CHECK: {"result": generator.subschema_for::<Checked>()},
    });
    let mut schema = generator.into_root_schema_for::<Frame>().to_value();
    let by_method = methods.as_object().into_iter().flatten().filter(|(_, parts)| !parts["params"].is_null()).map(
        |(name, parts)| {
            let condition = serde_json::json!({"properties": {"method": {"const": name}}, "required": ["method"]});
            serde_json::json!({"if": condition, "then": {"properties": {"params": parts["params"]}}})
        },
    );
    schema["allOf"] = by_method.collect();
    schema["title"] = format!("Harness protocol {VERSION}").into();
    schema["x-methods"] = methods;
    schema
}
