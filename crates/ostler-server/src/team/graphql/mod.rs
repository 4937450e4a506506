//! GitHub's GraphQL API, within limits on depth and cost.
//!
//! An object is JSON. A field is read from that, unless `read` or `write` has to fetch it.

mod read;
mod search;
mod write;

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use apollo_compiler::executable::{Selection, SelectionSet};
use apollo_compiler::resolvers::{AsyncObjectValue, AsyncResolvedValue, Execution, FieldError, ResolveInfo};
use apollo_compiler::response::JsonMap;
use apollo_compiler::validation::Valid;
use apollo_compiler::{ExecutableDocument, Schema};
use axum::Json;
use axum::extract::Request;
use futures_util::future::BoxFuture;
use ostler_engine::{Problem, ProblemKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Visitor;
use super::api::{Denied, in_words, read_body};

const BODY_BYTES_MAX: usize = 2 << 20;
/// Ten times gh's longest.
const QUERY_BYTES_MAX: usize = 32 << 10;
const DEPTH_MAX: usize = 20;
/// In the query, with its fragments written out.
const FIELDS_MAX: usize = 1000;
/// A field costs one, and so does each 256 bytes of text. One that starts git costs `GIT_COST`.
const COST_MAX: i64 = 100_000;
const GIT_COST: i64 = 100;
const TIME_MAX: Duration = Duration::from_secs(10);
const NOT_FOUND: &str = "Could not resolve: ";

static SCHEMA: LazyLock<Valid<Schema>> = LazyLock::new(|| {
    Schema::parse_and_validate(include_str!("schema.graphql"), "schema.graphql").expect("the schema is valid")
});

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Asked {
    query: String,
    operation_name: Option<String>,
    variables: Option<JsonMap>,
}

struct Query {
    visitor: Visitor,
    budget: AtomicI64,
    /// A merge moves it on, since that takes as long as its checks.
    deadline: Mutex<Instant>,
}

struct Object {
    query: Arc<Query>,
    kind: String,
    data: Value,
}

pub(super) async fn answer(visitor: Visitor, request: Request) -> std::result::Result<Json<Value>, Denied> {
    let body = read_body(request.into_body(), BODY_BYTES_MAX).await?;
    let asked =
        serde_json::from_slice(&body).map_err(|error| Problem::usage(format!("the body cannot be used: {error}")))?;
    // The executor stays on one thread. There, a client that hangs up does not stop a change halfway.
    let runtime = tokio::runtime::Handle::current();
    let answered = tokio::task::spawn_blocking(move || runtime.block_on(execute(visitor, asked)))
        .await
        .map_err(Problem::internal)?;
    Ok(Json(answered.unwrap_or_else(|message| json!({"errors": [{"message": message}]}))))
}

async fn execute(visitor: Visitor, asked: Asked) -> std::result::Result<Value, String> {
    if asked.query.len() > QUERY_BYTES_MAX {
        return Err(format!("the query is longer than {QUERY_BYTES_MAX} bytes"));
    }
    let unserved = |errors: apollo_compiler::validation::DiagnosticList| {
        let faults = Vec::from_iter(errors.iter().take(5).map(|error| error.error.to_string()));
        format!("{}. Ostler serves a part of GitHub's schema, which introspection lists", faults.join("; "))
    };
    let document = ExecutableDocument::parse_and_validate(&SCHEMA, asked.query, "query")
        .map_err(|invalid| unserved(invalid.errors))?;
    let operation =
        document.operations.get(asked.operation_name.as_deref()).map_err(|error| error.message().to_string())?;
    measure(&document, &operation.selection_set, 1, &mut 0)?;
    apollo_compiler::introspection::check_max_depth(&document, operation)
        .map_err(|error| error.message().to_string())?;
    let query = Arc::new(Query { visitor, budget: COST_MAX.into(), deadline: (Instant::now() + TIME_MAX).into() });
    let (root, variables) = (
        Object { query, kind: operation.object_type().to_string(), data: Value::Null },
        asked.variables.unwrap_or_default(),
    );
    let execution = Execution::new(&SCHEMA, &document)
        .operation(operation)
        .raw_variable_values(&variables)
        .enable_schema_introspection(true);
    let mut response = execution.execute_async(&root).await.map_err(|error| error.message().to_string())?;
    response.errors.dedup_by(|one, other| one.message == other.message);
    let mut response = json!(response);
    for error in response.get_mut("errors").and_then(Value::as_array_mut).into_iter().flatten() {
        let message = error["message"].as_str().unwrap_or_default().trim_start_matches("resolver error: ").to_owned();
        error["type"] = if message.starts_with(NOT_FOUND) { "NOT_FOUND" } else { "UNPROCESSABLE" }.into();
        error["message"] = message.into();
    }
    Ok(response)
}

fn measure(
    document: &ExecutableDocument,
    selections: &SelectionSet,
    depth: usize,
    fields: &mut usize,
) -> std::result::Result<(), String> {
    for selection in &selections.selections {
        *fields += 1;
        if depth > DEPTH_MAX || *fields > FIELDS_MAX {
            return Err(format!("a query can be {DEPTH_MAX} deep, and have {FIELDS_MAX} fields"));
        }
        match selection {
            Selection::Field(field) => measure(document, &field.selection_set, depth + 1, fields)?,
            Selection::InlineFragment(inline) => measure(document, &inline.selection_set, depth, fields)?,
            Selection::FragmentSpread(spread) => {
                measure(document, &document.fragments[&spread.fragment_name].selection_set, depth, fields)?
            }
        }
    }
    Ok(())
}

impl Query {
    fn spend(&self, cost: i64) -> Result<()> {
        let costly = || {
            Problem::refused(format!("the query costs more than {COST_MAX} points, or 10 seconds"))
                .hint("Ask for fewer items, or fewer fields.")
        };
        let is_in_time = Instant::now() < *self.deadline.lock().unwrap_or_else(PoisonError::into_inner);
        (self.budget.fetch_sub(cost, Ordering::Relaxed) >= cost && is_in_time).then_some(()).ok_or_else(costly)
    }

    fn extend_deadline(&self) {
        *self.deadline.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now() + TIME_MAX;
    }

    fn value_of<'a>(self: &Arc<Self>, kind: &'a str, data: Value) -> AsyncResolvedValue<'a> {
        match data {
            Value::Array(items) => {
                AsyncResolvedValue::list(Vec::from_iter(items.into_iter().map(|item| self.value_of(kind, item))))
            }
            Value::Object(_) => AsyncResolvedValue::object(Object {
                query: self.clone(),
                kind: data["__typename"].as_str().unwrap_or(kind).into(),
                data,
            }),
            leaf => AsyncResolvedValue::leaf(leaf),
        }
    }
}

impl Object {
    async fn field(&self, info: &ResolveInfo<'_>) -> Result<Value> {
        let (query, name, kind) = (&self.query, info.field_name(), &info.field_definition().ty);
        query.spend(1)?;
        let value = match self.data.get(name) {
            Some(value) => value.clone(),
            None if self.kind == "Mutation" => write::mutate(query, name, &json!(info.arguments())["input"]).await?,
            None if kind.inner_named_type() == "Unused" => read::connection(Vec::new(), 0, 0),
            None if name == "edges" => {
                self.data["nodes"].as_array().into_iter().flatten().map(|node| json!({"node": node})).collect()
            }
            None if kind.is_list() => json!([]),
            None => read::fetch(query, &self.kind, name, &self.data, &json!(info.arguments())).await?,
        };
        query.spend(value.as_str().map_or(0, |text| text.len() as i64 / 256)).map(|()| value)
    }
}

impl AsyncObjectValue for Object {
    fn type_name(&self) -> &str {
        &self.kind
    }

    fn resolve_field<'a>(
        &'a self,
        info: &'a ResolveInfo<'a>,
    ) -> BoxFuture<'a, std::result::Result<AsyncResolvedValue<'a>, FieldError>> {
        Box::pin(async move {
            let value = self.field(info).await.map_err(|mut problem| {
                let start = if problem.kind == ProblemKind::NotFound { NOT_FOUND } else { "" };
                FieldError { message: format!("{start}{}", in_words(&mut problem)) }
            })?;
            Ok(self.query.value_of(info.field_definition().ty.inner_named_type(), value))
        })
    }
}
