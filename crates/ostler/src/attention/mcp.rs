//! The public operations as MCP tools, under an agent's credential.

use ostler_engine::{Problem, Result};
use ostler_server::{Access, OPERATIONS};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::client::Client;
use crate::places::Places;
use crate::team::{self, Server};

const INSTRUCTIONS: &str = "Ostler has an agent do a task in a sandbox, verifies the result, and lands it by policy. Use \
    start_run, wait_for_run and land; or for your own work, commit to a branch and use open_proposal. Decisions that are meant \
    for a person wait in `ostler inbox`.";

struct Tools {
    places: Places,
    agent: String,
    has_server: bool,
}

pub(super) async fn serve(places: Places, agent: String) -> Result<()> {
    let has_server = Server::logged_in(&places.caller()?)?.is_some();
    let service = Tools { places, agent, has_server }
        .serve((tokio::io::stdin(), tokio::io::stdout()))
        .await
        .map_err(Problem::usage)?;
    service.waiting().await.map(drop).map_err(Problem::internal)
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("ostler", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        let mut schemas =
            SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true).into_generator();
        let tools = OPERATIONS.iter().filter(|operation| operation.access != Access::Decides).map(|operation| {
            let mut input = std::mem::take((operation.input)(&mut schemas).ensure_object());
            // Some model providers refuse a tool with none.
            input.entry("properties").or_insert(json!({}));
            Tool::new(operation.name, operation.about, input)
                .with_annotations(ToolAnnotations::new().read_only(operation.access == Access::Reads))
        });
        let mut tools = Vec::from_iter(tools);
        for (name, route, input) in team::tools(&mut schemas).into_iter().filter(|_| self.has_server) {
            let annotations = ToolAnnotations::new().read_only(route.method() == "GET");
            tools.push(
                Tool::new(name, format!("On the team server: {}", route.about), input).with_annotations(annotations),
            );
        }
        Ok(ListToolsResult::with_all_items(tools))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        let (operation, input) =
            (OPERATIONS.iter().find(|operation| operation.name == request.name), request.arguments.unwrap_or_default());
        let called = async {
            let mut client = Client::new(self.places.clone())?;
            client.caller.agent = Some(self.agent.clone());
            match (operation, Server::logged_in(&client.caller)) {
                (Some(operation), _) => client.operate::<Value>(operation.name, input.into()).await.map(Some),
                (None, server) => match server? {
                    Some(server) => team::call_tool(server, &request.name, input).await.transpose(),
                    None => Ok(None),
                },
            }
        };
        let unknown = || ErrorData::invalid_params(format!("there is no tool `{}`", request.name), None);
        Ok(match called.await.transpose().ok_or_else(unknown)? {
            Ok(result) if result.is_object() => CallToolResult::structured(result),
            Ok(result) => CallToolResult::structured(json!({"result": result})),
            Err(problem) => CallToolResult::structured_error(json!(problem)),
        }
        .into())
    }
}
