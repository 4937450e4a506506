//! OpenCode, versions 1 and 2.

use ostler_gateway::{Provider, Usage};
use ostler_record::Status;
use serde_json::{Value, json};

use crate::{Agent, Form, Launch, Setting, Transcript, number, text};

pub(crate) struct OpenCode;

/// Without `--standalone`, version 2 hands the work to a background service. Version 1 refuses the flag.
const START: &str = r#"case $(opencode --version </dev/null) in [01].*) ;; *) set -- --standalone "$@" ;; esac
exec opencode run --format json --auto --title Ostler "$@""#;

/// OpenCode's name for each provider, what it expects after the base URL, how its models' names start, and a default.
const PROVIDERS: [(Provider, &str, &str, &str, &str); 3] = [
    (Provider::Anthropic, "anthropic", "/v1", "claude", "claude-sonnet-5-5"),
    (Provider::OpenAi, "openai", "", "gpt-", "gpt-5.5"),
    (Provider::Gemini, "google", "/v1beta", "gemini", "gemini-2.5-pro"),
];

impl Agent for OpenCode {
    fn name(&self) -> &'static str {
        "opencode"
    }

    fn install_command(&self) -> &'static str {
        "npm install -g opencode-ai"
    }

    fn providers(&self) -> &'static [Provider] {
        &Provider::ALL
    }

    /// It has no last event, so a clean exit with no error is its word that it has finished.
    fn reports_its_end(&self) -> bool {
        false
    }

    fn launch(&self, setting: &Setting<'_>) -> Launch {
        let (provider, model, mut entry) = provider_for(setting);
        entry["models"] = json!({model: {}});
        // The repository's config could redirect the model URL. Turning it off drops its instructions too.
        let instructions = ["AGENTS.md", "CLAUDE.md"].map(|name| setting.workspace.join(name));
        let config = json!({
            "model": format!("{provider}/{model}"), "share": "disabled", "instructions": instructions, "provider": {provider: entry},
        });
        let switches = [
            "OPENCODE_DISABLE_PROJECT_CONFIG",
            "OPENCODE_DISABLE_MODELS_FETCH",
            "OPENCODE_DISABLE_AUTOUPDATE",
            "OPENCODE_DISABLE_LSP_DOWNLOAD",
        ];
        // With these in place, version 1 does not try to install its plug-in package.
        let dependencies = json!({"dependencies": {"@opencode-ai/plugin": "*"}});
        let mut argv = crate::script(START);
        argv.extend(setting.resume.map(|session| format!("--session={session}")));
        Launch {
            argv,
            environment: switches.map(|name| (name, "1".into())).into(),
            home_files: vec![
                (".config/opencode/opencode.json", config.to_string()),
                (".config/opencode/package.json", dependencies.to_string()),
                (".config/opencode/package-lock.json", json!({"packages": {"": dependencies}}).to_string()),
                (".config/opencode/node_modules/.keep", String::new()),
            ],
        }
    }

    fn recognises(&self, line: &Value) -> Option<Form> {
        line["sessionID"].is_string().then_some(Form::Stream)
    }

    fn read(&self, line: &Value, transcript: &mut Transcript) -> bool {
        transcript.identify(&line["sessionID"]);
        let part = &line["part"];
        match text(&line["type"]) {
            // A tool call is printed only when it ends, so a step in progress is all that shows one in flight.
            "step_start" => transcript.in_step = true,
            "text" => transcript.said("assistant", text(&part["text"])),
            "reasoning" => transcript.said("reasoning", text(&part["text"])),
            "tool_use" => read_call(part, transcript),
            "step_finish" => {
                let [uncached, cache_read, cache_write, output, reasoning] =
                    ["/input", "/cache/read", "/cache/write", "/output", "/reasoning"]
                        .map(|at| part["tokens"].pointer(at).map_or(0, number));
                let usage = Usage {
                    uncached,
                    cache_read,
                    cache_write,
                    cache_write_long: 0,
                    output: output.saturating_add(reasoning),
                };
                // It states 0 for a model whose price it does not know.
                transcript.used(text(&part["id"]), usage, part["cost"].as_f64().filter(|usd| *usd > 0.0));
                transcript.in_step = false;
                if part["reason"] == "stop" {
                    transcript.ended(None);
                }
            }
            "error" => {
                let error = &line["error"];
                transcript.was_aborted = error["type"] == "aborted" || error["name"] == "MessageAbortedError";
                transcript.ended(Some(
                    error["data"]["message"].as_str().or(error["message"].as_str()).unwrap_or(text(&error["name"])),
                ));
            }
            _ => return false,
        }
        true
    }
}

/// OpenCode's name for the provider, the model, and the provider's entry in its config.
fn provider_for<'a>(setting: &Setting<'a>) -> (&'static str, &'a str, Value) {
    let key = |provider: Provider| setting.gateway.get(provider.key_variable());
    for (provider, name, path, family, default) in PROVIDERS {
        let model = setting.model.map_or(Some(default), |model| {
            model
                .strip_prefix(name)
                .and_then(|rest| rest.strip_prefix('/'))
                .or((model.starts_with(family) && !model.contains("oss")).then_some(model))
        });
        if let Some((url, model)) = setting.base_url(provider).zip(model) {
            return (name, model, json!({"options": {"baseURL": format!("{url}{path}"), "apiKey": key(provider)}}));
        }
    }
    let options = json!({"baseURL": setting.base_url(Provider::OpenAi), "apiKey": key(Provider::OpenAi)});
    ("ostler", setting.model.unwrap_or_default(), json!({"npm": "@ai-sdk/openai-compatible", "options": options}))
}

fn read_call(part: &Value, transcript: &mut Transcript) {
    let (state, id) = (&part["state"], part["callID"].as_str().unwrap_or(text(&part["id"])));
    let exit = state["metadata"]["exit"].as_i64().or(state["metadata"]["metadata"]["exit"].as_i64());
    let (status, output) = match state["error"].as_str() {
        Some(error) if error.contains("permission") && !error.contains("EACCES") => (Status::Rejected, error),
        Some(error) => (Status::Failure, error),
        None if exit.is_some_and(|exit| exit != 0) => (Status::Failure, text(&state["output"])),
        None => (Status::Success, text(&state["output"])),
    };
    transcript.call_started(id, text(&part["tool"]), &state["input"]);
    transcript.call_ended(id, status, output);
}
