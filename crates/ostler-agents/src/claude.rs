//! Claude Code.

use ostler_gateway::{Provider, Usage};
use ostler_record::Status;
use serde_json::Value;

use crate::{Agent, Launch, Quota, Setting, Subscription, Tokens, Transcript, items, number, text};

pub(crate) struct Claude;

const API_USAGE: [&str; 4] =
    ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"];

impl Agent for Claude {
    fn name(&self) -> &'static str {
        "claude"
    }

    fn install_command(&self) -> &'static str {
        "npm install -g @anthropic-ai/claude-code"
    }

    fn providers(&self) -> &'static [Provider] {
        &[Provider::Anthropic]
    }

    fn launch(&self, setting: &Setting<'_>) -> Launch {
        // The repository's settings could redirect the model URL, so only the user's are read. That also drops its
        // CLAUDE.md, which the added directory brings back.
        let words = "claude -p --output-format stream-json --verbose --permission-mode bypassPermissions \
                     --setting-sources user --strict-mcp-config";
        let mut argv = setting.command(words, "--model");
        argv.push(format!("--add-dir={}", setting.workspace.display()));
        argv.extend(setting.resume.map(|session| format!("--resume={session}")));
        let switches = [
            "CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            // Without this, root may not bypass permissions.
            "IS_SANDBOX",
        ];
        Launch { argv, environment: switches.map(|name| (name, "1".into())).into(), ..Launch::default() }
    }

    fn subscription(&self) -> Option<&'static Subscription> {
        Some(&Subscription {
            login_arguments: &["auth", "login", "--claudeai"],
            folder: ".claude",
            credential: ".credentials.json",
            hosts: &["api.anthropic.com", "platform.claude.com", "claude.ai"],
            read_usage: |line| {
                let message = &line["message"];
                let model = message["model"].as_str().filter(|model| *model != "<synthetic>")?;
                Some((message["id"].as_str()?, model, Usage::of_anthropic(message)?))
            },
        })
    }

    fn read(&self, line: &Value, transcript: &mut Transcript) -> bool {
        transcript.identify(&line["session_id"]);
        let message = &line["message"];
        match (text(&line["type"]), text(&line["subtype"])) {
            ("assistant", _) => read_assistant(message, transcript),
            ("user", _) => return read_results(message, transcript),
            ("result", subtype) => read_end(line, subtype, transcript),
            ("rate_limit_event", _) => {
                let limit = &line["rate_limit_info"];
                transcript.quota =
                    (limit["status"] == "rejected").then(|| Quota { resets_at: limit["resetsAt"].as_u64() });
            }
            ("stream_event", _) => {}
            ("system", "init") => transcript.custom("start", Status::Success, text(&line["model"])),
            ("system", "permission_denied") => transcript.call_rejected(text(&line["tool_use_id"])),
            ("system", "api_retry") => {
                let words = format!("retrying after {} {}", line["error_status"], text(&line["error"]));
                transcript.custom("retry", Status::Failure, &words);
                transcript.step = Some(words);
            }
            _ => return false,
        }
        true
    }
}

fn read_assistant(message: &Value, transcript: &mut Transcript) {
    if message["usage"].is_object() && message["model"] != "<synthetic>" {
        transcript.used(text(&message["id"]), tokens(&message["usage"], API_USAGE));
    }
    for block in items(&message["content"]) {
        match text(&block["type"]) {
            "tool_use" => transcript.call_started(text(&block["id"]), text(&block["name"]), &block["input"]),
            "thinking" => transcript.said("reasoning", text(&block["thinking"])),
            _ => transcript.said("assistant", text(&block["text"])),
        }
    }
}

fn read_results(message: &Value, transcript: &mut Transcript) -> bool {
    transcript.said("user", text(&message["content"]));
    let mut understood = true;
    for block in items(&message["content"]) {
        if block["type"] != "tool_result" {
            transcript.said("user", text(&block["text"]));
            continue;
        }
        let parts: Vec<&str> = block["content"]
            .as_str()
            .into_iter()
            .chain(items(&block["content"]).map(|part| text(&part["text"])))
            .collect();
        let status = if block["is_error"] == true { Status::Failure } else { Status::Success };
        understood &= transcript.call_ended(text(&block["tool_use_id"]), status, &parts.join("\n"));
    }
    understood
}

/// An API failure has the subtype `success` too: only `is_error` tells.
fn read_end(line: &Value, subtype: &str, transcript: &mut Transcript) {
    let keys = ["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens"];
    let by_model = [&line["model_usage_since_last_result"], &line["modelUsage"]].into_iter().find_map(Value::as_object);
    let total = by_model.and_then(|models| models.values().map(|usage| tokens(usage, keys)).reduce(Tokens::plus));
    transcript.used_in_total(total.unwrap_or(tokens(&line["usage"], API_USAGE)));
    let words = line["result"].as_str().or(line["errors"][0].as_str()).unwrap_or(subtype);
    // Only the program's own exact form counts. A model that writes about limits has not hit one.
    let resets_at = words.strip_prefix("Claude AI usage limit reached|").and_then(|seconds| seconds.parse().ok());
    let failed = line["is_error"] == true || subtype.starts_with("error") || resets_at.is_some();
    let reported = (resets_at.is_some() || line["api_error_status"] == 429).then_some(Quota { resets_at });
    transcript.quota = transcript.quota.or(reported).filter(|_| failed);
    transcript.ended(failed.then_some(words));
}

fn tokens(usage: &Value, [uncached, cache_read, cache_write, output]: [&str; 4]) -> Tokens {
    let input =
        [uncached, cache_read, cache_write].into_iter().map(|key| number(&usage[key])).fold(0, u64::saturating_add);
    Tokens { input, output: number(&usage[output]) }
}
