//! What agents' hooks say, as signals, and what to say back.

use ostler_core::attention::{Level, Signal};
use serde_json::{Value, json};

use crate::{items, text};

/// Ostler's own event, which proves that a hook reaches the daemon.
pub const TEST_EVENT: &str = "OstlerTest";

/// Hook events of Claude Code, Codex and Gemini, which share a form and do not clash.
pub fn events_of(agent: &str) -> &'static [&'static str] {
    match agent {
        "claude" => &[
            "SessionStart",
            "UserPromptSubmit",
            "PreToolUse",
            "PermissionRequest",
            "PostToolUse",
            "PostToolUseFailure",
            "Notification",
            "Stop",
            "StopFailure",
            "SessionEnd",
        ],
        "codex" => &[
            "SessionStart",
            "UserPromptSubmit",
            "PreToolUse",
            "PermissionRequest",
            "PostToolUse",
            "PostModelRequest",
            "Stop",
            "SessionEnd",
        ],
        "gemini" => {
            &["SessionStart", "BeforeAgent", "BeforeTool", "AfterTool", "Notification", "AfterAgent", "SessionEnd"]
        }
        _ => &[],
    }
}

pub struct Report<'a> {
    pub session: &'a str,
    pub transcript: Option<&'a str>,
    /// A request has no id yet.
    pub signal: Signal,
}

/// `None` for a payload that names no session.
pub fn read(payload: &Value) -> Option<Report<'_>> {
    let body = [&payload["properties"], &payload["data"]].into_iter().find(|body| body.is_object());
    let (session, signal) = match body {
        Some(body) => {
            (body["sessionID"].as_str().or(body["info"]["id"].as_str()), of_opencode(text(&payload["type"]), body))
        }
        None => (payload["session_id"].as_str(), of_hook(payload)),
    };
    Some(Report {
        session: session.filter(|id| (1..200).contains(&id.len()))?,
        transcript: payload["transcript_path"].as_str(),
        signal,
    })
}

fn of_hook(payload: &Value) -> Signal {
    let (tool, input) = (text(&payload["tool_name"]), &payload["tool_input"]);
    let step = || described(tool, input);
    let words = |keys: &[&str], otherwise: &str| {
        keys.iter()
            .find_map(|key| payload[key].as_str())
            .filter(|words| !words.is_empty())
            .unwrap_or(otherwise)
            .to_owned()
    };
    match text(&payload["hook_event_name"]) {
        "UserPromptSubmit" | "BeforeAgent" => Signal::Prompted(words(&["prompt"], "")),
        "PreToolUse" | "PermissionRequest" if ["AskUserQuestion", "request_user_input"].contains(&tool) => {
            Signal::Waiting(Level::Input, text(&input["questions"][0]["question"]).into())
        }
        "PreToolUse" | "BeforeTool" => Signal::Active { step: step(), settles: None },
        "PostToolUse" | "PostToolUseFailure" | "AfterTool" => Signal::Active { step: step(), settles: Some(step()) },
        "PermissionRequest" => {
            Signal::Asked { id: String::new(), key: step(), level: Level::Permission, prompt: step() }
        }
        "Notification" => match text(&payload["notification_type"]) {
            "permission_prompt" | "ToolPermission" => {
                Signal::Waiting(Level::Permission, words(&["message"], "It asks for a permission"))
            }
            "elicitation_dialog" => Signal::Waiting(Level::Input, words(&["message"], "It has a question")),
            // All that follows an interrupt.
            "idle_prompt" => Signal::Interrupted,
            _ => Signal::Present,
        },
        "PostModelRequest" if payload["status"] == "failed" => {
            let error: Value = serde_json::from_str(text(&payload["error"])).unwrap_or_default();
            Signal::Warned(words_in(&error).map_or_else(|| words(&["error"], "A model request failed"), Into::into))
        }
        "Stop" | "AfterAgent" => {
            Signal::Finished(words(&["last_assistant_message", "prompt_response"], "It has finished"))
        }
        "StopFailure" => Signal::Failed(words(&["last_assistant_message", "error"], "It failed")),
        "SessionEnd" => {
            Signal::Ended(["other", "exit"].contains(&text(&payload["reason"])).then(|| "It ended in mid-turn".into()))
        }
        _ => Signal::Present,
    }
}

/// A tool call's subject, and then every other field that bears on what it does.
fn described(tool: &str, input: &Value) -> String {
    let subject = ["command", "file_path", "url"].into_iter().find(|name| input[name].is_string()).unwrap_or_default();
    let is_aside = |name: &str| name == subject || subject == "command" && ["description", "timeout"].contains(&name);
    let mut fields: Vec<_> = input.as_object().into_iter().flatten().filter(|(name, _)| !is_aside(name)).collect();
    fields.sort_by_key(|(name, _)| *name);
    let shown = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let first = format!("{tool}: {}", if input.is_object() { text(&input[subject]).into() } else { shown(input) });
    fields.into_iter().fold(first, |all, (name, value)| format!("{all}\n{name}: {}", shown(value)))
}

fn words_in(error: &Value) -> Option<&str> {
    let places = ["/error/data/message", "/error/message", "/message", "/error", "/error/name"];
    places.iter().find_map(|place| error.pointer(place)?.as_str())
}

fn of_opencode(kind: &str, body: &Value) -> Signal {
    let working = |settles| Signal::Active { step: String::new(), settles };
    match (kind, text(&body["status"]["type"])) {
        ("session.status", "busy") | ("session.execution.started", _) => working(None),
        ("session.inbox.enqueued", _) if body["item"]["type"] == "user" => {
            Signal::Prompted(text(&body["item"]["payload"]["text"]).into())
        }
        // Only the model's own text has a time.
        ("message.part.updated", _) if body["part"]["type"] == "text" && body["part"]["time"].is_null() => {
            Signal::Prompted(text(&body["part"]["text"]).into())
        }
        ("session.status", "retry") => Signal::Warned(text(&body["status"]["message"]).into()),
        ("session.status", "idle") | ("session.idle" | "session.execution.succeeded", _) => Signal::Idle,
        ("session.execution.interrupted", _) => Signal::Interrupted,
        ("session.error", _) if body["error"]["name"] == "MessageAbortedError" => Signal::Interrupted,
        ("session.error" | "session.execution.failed", _) => {
            Signal::Failed(words_in(body).unwrap_or("It failed").into())
        }
        ("permission.asked", _) => {
            let subjects: Vec<&str> = items(&body["patterns"]).chain(items(&body["resources"])).map(text).collect();
            let subject = body["metadata"]["command"].as_str().map_or_else(|| subjects.join(", "), Into::into);
            let prompt = format!("{}: {subject}", body["permission"].as_str().unwrap_or(text(&body["action"])));
            Signal::Asked { id: String::new(), key: text(&body["id"]).into(), level: Level::Permission, prompt }
        }
        ("permission.replied", _) => working(Some(text(&body["requestID"]).into())),
        ("question.asked", _) => Signal::Waiting(Level::Input, text(&body["questions"][0]["question"]).into()),
        ("question.replied" | "question.rejected", _) => working(None),
        ("session.deleted", _) => Signal::Ended(None),
        _ => Signal::Present,
    }
}

/// What a permission hook prints. OpenCode's plug-in reads the same.
pub fn reply(allows: bool) -> Value {
    let decision = if allows {
        json!({"behavior": "allow"})
    } else {
        json!({"behavior": "deny", "message": "A person denied this."})
    };
    json!({"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}})
}
