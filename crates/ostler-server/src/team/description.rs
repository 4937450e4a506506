//! The team server's OpenAPI description, made from its table of routes.

use ostler_core::name_of;
use ostler_engine::Problem;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::api::PREFIX;
use super::team_routes;

pub fn team_openapi() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
    let content = |schema: Value| json!({"application/json": {"schema": schema}});
    let refusal = json!({"type": "object", "required": ["message", "problem"], "properties": {"message": {"type": "string"}, "problem": schemas.subschema_for::<Problem>()}});
    for route in team_routes() {
        let input = (route.input)(&mut schemas).to_value();
        let in_path = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": if name == "number" { "integer" } else { "string" }}});
        let mut parameters = Vec::from_iter(route.names().map(in_path));
        let mut operation = json!({
            "operationId": route.name,
            "summary": route.about,
            "security": [{"token": Vec::from_iter(route.scope.map(name_of))}],
            "responses": {route.status().as_str(): {"description": "Done"}, "default": {"$ref": "#/components/responses/Refused"}},
        });
        let fields = input["properties"].as_object().cloned().unwrap_or_default();
        if route.method() == "GET" {
            let paging = ["page", "per_page"]
                .into_iter()
                .filter(|_| route.is_paged())
                .map(|name| (name.into(), json!({"type": "integer"})));
            parameters.extend(
                fields
                    .into_iter()
                    .chain(paging)
                    .map(|(name, schema)| json!({"name": name, "in": "query", "schema": schema})),
            );
        } else if !fields.is_empty() {
            operation["requestBody"] = json!({"required": true, "content": content(input)});
        }
        operation["parameters"] = parameters.into();
        paths[format!("{PREFIX}{}", route.path.replace('*', ""))][route.method().as_str().to_lowercase()] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Ostler's team server", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "responses": {"Refused": {"description": "Refused", "content": content(refusal)}},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    })
}
