//! Gemini CLI.

use ostler_gateway::Provider;
use ostler_record::Status;
use serde_json::{Value, json};

use crate::{Agent, Launch, Setting, Tokens, Transcript, number, text};

pub(crate) struct Gemini;

/// It can exit before it has flushed a pipe, so it writes to a file, and the file is followed.
const START: &str = r#"stream=$(mktemp); exec 3<&0
gemini --output-format stream-json --skip-trust --approval-mode yolo "$@" <&3 >"$stream" &
tail --lines=+1 --follow --sleep-interval=0.05 --pid=$! "$stream" </dev/null; wait $!"#;

impl Agent for Gemini {
    fn name(&self) -> &'static str {
        "gemini"
    }

    fn install_command(&self) -> &'static str {
        "npm install -g @google/gemini-cli"
    }

    fn providers(&self) -> &'static [Provider] {
        &[Provider::Gemini]
    }

    fn launch(&self, setting: &Setting<'_>) -> Launch {
        let settings = json!({
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": false},
            "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
            "context": {"fileName": ["GEMINI.md", "AGENTS.md"]},
        });
        let mut argv = crate::script(START);
        argv.extend(setting.command("", "--model"));
        argv.extend(setting.resume.map(|session| format!("--resume={session}")));
        Launch { argv, home_files: vec![(".gemini/settings.json", settings.to_string())], ..Launch::default() }
    }

    fn read(&self, line: &Value, transcript: &mut Transcript) -> bool {
        transcript.identify(&line["session_id"]);
        let error = text(&line["error"]["message"]);
        match text(&line["type"]) {
            "init" => transcript.custom("start", Status::Success, text(&line["model"])),
            // The user's message is the prompt, which is on record already.
            "message" if line["role"] == "user" => {}
            "message" => transcript.saying(text(&line["content"])),
            "tool_use" => {
                transcript.call_started(text(&line["tool_id"]), text(&line["tool_name"]), &line["parameters"])
            }
            "tool_result" => {
                let status = match text(&line["error"]["type"]) {
                    "tool_not_registered" | "policy_violation" => Status::Rejected,
                    _ if error.contains("blocked") => Status::Rejected,
                    _ if line["status"] == "success" => Status::Success,
                    _ => Status::Failure,
                };
                return transcript.call_ended(text(&line["tool_id"]), status, line["output"].as_str().unwrap_or(error));
            }
            "error" => transcript.custom("warning", Status::Failure, text(&line["message"])),
            "result" => {
                // Its output count leaves reasoning out, and its total does not.
                let [input, output, total] =
                    ["input_tokens", "output_tokens", "total_tokens"].map(|key| number(&line["stats"][key]));
                transcript.used_in_total(Tokens { input, output: output.max(total.saturating_sub(input)) });
                transcript.ended((line["status"] != "success").then_some(error));
            }
            _ => return false,
        }
        true
    }
}
