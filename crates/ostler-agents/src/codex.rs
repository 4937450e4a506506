//! Codex.

use ostler_gateway::Provider;
use ostler_record::Status;
use serde_json::{Value, json};

use crate::{Agent, Launch, Setting, Tokens, Transcript, number, text};

pub(crate) struct Codex;

impl Agent for Codex {
    fn name(&self) -> &'static str {
        "codex"
    }

    fn install_command(&self) -> &'static str {
        "npm install -g @openai/codex"
    }

    fn providers(&self) -> &'static [Provider] {
        &[Provider::OpenAi]
    }

    fn launch(&self, setting: &Setting<'_>) -> Launch {
        let (url, key) = (json!(setting.base_url(Provider::OpenAi)), Provider::OpenAi.key_variable());
        // A login shell would replace the user's PATH with the system's.
        let config = format!(
            r#"model_provider = "ostler"
approval_policy = "never"
allow_login_shell = false
check_for_update_on_startup = false
web_search = "disabled"
analytics = {{ enabled = false }}
features = {{ plugins = false, apps = false }}
model_providers.ostler = {{ name = "ostler", base_url = {url}, env_key = "{key}", wire_api = "responses" }}
"#
        );
        let mut argv = setting.command("codex exec --json --sandbox danger-full-access", "--model");
        argv.push("-".into());
        Launch { argv, home_files: vec![(".codex/config.toml", config)], ..Launch::default() }
    }

    fn read(&self, line: &Value, transcript: &mut Transcript) -> bool {
        match text(&line["type"]) {
            "thread.started" => transcript.session_id = line["thread_id"].as_str().map(Into::into),
            "turn.started" => {}
            "item.started" | "item.updated" => return read_item(&line["item"], false, transcript),
            "item.completed" => return read_item(&line["item"], true, transcript),
            "turn.completed" => {
                let usage = &line["usage"];
                transcript.used_in_total(Tokens {
                    input: number(&usage["input_tokens"]),
                    output: number(&usage["output_tokens"]),
                });
                transcript.ended(None);
            }
            "turn.failed" => transcript.ended(Some(text(&line["error"]["message"]))),
            // Only `turn.failed` is a failure. These are retries and warnings.
            "error" => transcript.custom("warning", Status::Failure, text(&line["message"])),
            _ => return false,
        }
        true
    }
}

fn read_item(item: &Value, completed: bool, transcript: &mut Transcript) -> bool {
    let (name, input) = match text(&item["type"]) {
        "command_execution" => ("shell", json!({"command": item["command"]})),
        "file_change" => ("edit", json!({"path": item["changes"][0]["path"], "changes": item["changes"]})),
        "mcp_tool_call" => (text(&item["tool"]), item["arguments"].clone()),
        kind @ ("agent_message" | "reasoning") => {
            if completed {
                transcript.said(if kind == "reasoning" { kind } else { "assistant" }, text(&item["text"]));
            }
            return true;
        }
        _ => return false,
    };
    let id = text(&item["id"]);
    transcript.call_started(id, name, &input);
    if completed {
        let status = match text(&item["status"]) {
            "completed" => Status::Success,
            "declined" => Status::Rejected,
            _ => Status::Failure,
        };
        let output = item["aggregated_output"].as_str().or(item["error"]["message"].as_str());
        transcript.call_ended(id, status, output.or(item["result"]["content"][0]["text"].as_str()).unwrap_or_default());
    }
    true
}
