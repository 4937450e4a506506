//! A team server's routes as MCP tools.

use hyper::Method;
use ostler_core::hosting::Scope;
use ostler_engine::{Problem, Result};
use ostler_server::{Route, team_routes};
use schemars::SchemaGenerator;
use serde_json::{Map, Value, json};

use super::Server;
use super::server::step;

const OF_REPO: &str = "/repos/{owner}/{repo}";
/// Sets them apart from the tools that act on this machine.
const PREFIX: &str = "server_";
/// They are there for other clients' sake.
const LEFT_OUT: [&str; 5] = ["list_line_comments", "list_check_runs", "list_writers", "append_events", "read_readme"];

/// Those of one repository that an agent may use.
fn routes() -> impl Iterator<Item = &'static Route> {
    team_routes().filter(|route| {
        route.path.starts_with(OF_REPO) && route.scope <= Some(Scope::RepoWrite) && !LEFT_OUT.contains(&route.name)
    })
}

/// Each with its name and the schema of its input.
pub fn tools(schemas: &mut SchemaGenerator) -> Vec<(String, &'static Route, Map<String, Value>)> {
    let tool = |route: &'static Route| {
        let mut input = (route.input)(schemas).to_value();
        input["properties"]["repository"] = json!({"type": "string", "description": "OWNER/NAME. With none, it is the one that a remote here points to"});
        let names = Vec::from_iter(route.names().skip(2));
        for name in names.iter().chain(route.is_paged().then_some(&"page")) {
            input["properties"][*name] =
                json!({"type": if ["number", "page"].contains(name) { "integer" } else { "string" }});
        }
        input["required"] = input["required"]
            .as_array()
            .into_iter()
            .flatten()
            .cloned()
            .chain(names.into_iter().map(Value::from))
            .collect();
        (format!("{PREFIX}{}", route.name), route, input.as_object().cloned().unwrap_or_default())
    };
    routes().map(tool).collect()
}

/// `None` if there is no such tool.
pub async fn call_tool(mut server: Server, name: &str, mut input: Map<String, Value>) -> Option<Result<Value>> {
    let route = routes().find(|route| name.strip_prefix(PREFIX) == Some(route.name))?;
    let spelled = |value: &Value| step(&value.as_str().map_or_else(|| value.to_string(), String::from));
    let call = async {
        let mut path = route
            .path
            .replace(OF_REPO, &server.repo(input.remove("repository").as_ref().and_then(Value::as_str)).await?)
            .replace('*', "");
        for name in route.names().skip(2) {
            let value =
                input.remove(name).map(|value| spelled(&value)).filter(|value| !value.trim_matches('.').is_empty());
            path = path
                .replace(&format!("{{{name}}}"), &value.ok_or_else(|| Problem::usage(format!("`{name}` is missing")))?);
        }
        if route.method() != Method::GET {
            return server.call(route.method(), &path, input.into()).await;
        }
        let query = input
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| format!("{}={}", step(name), spelled(value)));
        server.get(&format!("{path}?{}", Vec::from_iter(query).join("&"))).await
    };
    Some(call.await)
}
