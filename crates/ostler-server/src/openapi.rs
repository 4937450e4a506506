//! The HTTP API's description, made from the table of operations.

use ostler_engine::Problem;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::operations::{Access, OPERATIONS};

pub fn openapi() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), Map::new());
    let content = |schema| json!({"application/json": {"schema": schema}});
    let refusal = json!({"description": "Refused", "content": content(schemas.subschema_for::<Problem>())});
    for operation in OPERATIONS {
        let security = if operation.access == Access::Decides {
            json!([{"person": []}])
        } else {
            json!([{"person": []}, {"agent": []}])
        };
        let post = json!({
            "operationId": operation.name,
            "summary": operation.about,
            "security": security,
            "requestBody": {"required": true, "content": content((operation.input)(&mut schemas))},
            "responses": {"200": {"description": "Done", "content": content((operation.output)(&mut schemas))}, "default": refusal},
        });
        paths.insert(format!("/api/v1/{}", operation.name), json!({"post": post}));
    }
    let bearer = json!({"type": "http", "scheme": "bearer"});
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Ostler", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {"schemas": schemas.take_definitions(true), "securitySchemes": {"person": bearer, "agent": bearer}},
    })
}
