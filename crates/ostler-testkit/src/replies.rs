//! One step, in the wire format of each model API.

use serde_json::{Value, json};

use crate::{Billed, Step};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Api {
    Messages,
    Responses,
    Chat,
    Gemini,
}

impl Api {
    pub fn at(path: &str) -> Option<Self> {
        let endings = [
            ("/messages", Self::Messages),
            ("/responses", Self::Responses),
            ("/completions", Self::Chat),
            ("enerateContent", Self::Gemini),
        ];
        endings.into_iter().find_map(|(ending, api)| path.ends_with(ending).then_some(api))
    }

    pub fn output_limit(self, request: &Value) -> Option<u64> {
        match self {
            Self::Messages => request["max_tokens"].as_u64(),
            Self::Responses => request["max_output_tokens"].as_u64(),
            Self::Chat => request["max_completion_tokens"].as_u64().or(request["max_tokens"].as_u64()),
            Self::Gemini => request["generationConfig"]["maxOutputTokens"].as_u64(),
        }
    }
}

pub(crate) fn tool_names(value: &Value) -> Vec<&str> {
    let lists = ["tools", "functionDeclarations"].into_iter().filter_map(|key| value[key].as_array()).flatten();
    let named = lists.flat_map(|tool| {
        tool["name"].as_str().or(tool["function"]["name"].as_str()).into_iter().chain(tool_names(tool))
    });
    named.chain(value["input"].as_array().into_iter().flatten().flat_map(tool_names)).collect()
}

pub(crate) struct Reply<'a> {
    pub number: usize,
    pub request: &'a Value,
    pub step: &'a Step,
    pub bill: Billed,
}

impl Reply<'_> {
    /// The tool and its arguments. Codex's newer models have only a tool that runs JavaScript.
    fn call(&self) -> Option<(&str, Value)> {
        let Step::Shell(command) = self.step else { return None };
        let offered = tool_names(self.request);
        let shells = ["Bash", "bash", "shell", "run_shell_command", "exec_command", "exec"];
        let name = shells.into_iter().find(|name| offered.contains(name)).expect("the agent offers a shell");
        Some((
            name,
            match name {
                "exec" => format!("text(await tools.exec_command({}));", json!({"cmd": command})).into(),
                "exec_command" => json!({"cmd": command}),
                _ => json!({"command": command, "description": "A scripted step"}),
            },
        ))
    }

    fn text(&self) -> &str {
        if let Step::Say(text) = self.step { text } else { "Done." }
    }

    pub fn whole(&self, api: Api) -> Value {
        let (id, model, call) = (format!("call_{}", self.number), &self.request["model"], self.call());
        let Billed { input, cached, output, reasoning } = self.bill;
        match api {
            Api::Messages => json!({
                "id": format!("msg_{}", self.number), "type": "message", "role": "assistant", "model": model,
                "stop_reason": if call.is_some() { "tool_use" } else { "end_turn" },
                "content": [call.map_or(json!({"type": "text", "text": self.text()}), |(name, input)| json!({"type": "tool_use", "id": id, "name": name, "input": input}))],
                "usage": {"input_tokens": input - cached - cached / 2, "cache_read_input_tokens": cached, "cache_creation_input_tokens": cached / 2, "output_tokens": output},
            }),
            Api::Responses => json!({
                "id": format!("resp_{}", self.number), "object": "response", "created_at": 1, "status": "completed", "model": model,
                "output": [match call {
                    Some((name, Value::String(code))) => json!({"type": "custom_tool_call", "id": id, "call_id": id, "name": name, "input": code}),
                    Some((name, arguments)) => json!({"type": "function_call", "id": id, "call_id": id, "status": "completed", "name": name, "arguments": arguments.to_string()}),
                    None => json!({"type": "message", "id": id, "role": "assistant", "content": [{"type": "output_text", "text": self.text(), "annotations": []}]}),
                }],
                "usage": {"input_tokens": input, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": output,
                          "output_tokens_details": {"reasoning_tokens": reasoning}, "total_tokens": input + output},
            }),
            Api::Chat => json!({
                "id": format!("chat_{}", self.number), "created": 1, "model": model,
                "choices": [{"index": 0, "finish_reason": if call.is_some() { "tool_calls" } else { "stop" }, "message": match call {
                    Some((name, arguments)) => json!({"role": "assistant", "tool_calls": [{"index": 0, "id": id, "type": "function", "function": {"name": name, "arguments": arguments.to_string()}}]}),
                    None => json!({"role": "assistant", "content": self.text()}),
                }}],
                "usage": {"prompt_tokens": input, "prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens": output, "total_tokens": input + output},
            }),
            Api::Gemini => json!({
                "candidates": [{"index": 0, "finishReason": "STOP", "content": {"role": "model", "parts": [
                    call.map_or(json!({"text": self.text()}), |(name, args)| json!({"functionCall": {"name": name, "args": args}})),
                ]}}],
                "usageMetadata": {"promptTokenCount": input, "cachedContentTokenCount": cached, "candidatesTokenCount": output - reasoning, "thoughtsTokenCount": reasoning},
            }),
        }
    }

    /// The first event never holds the final usage.
    pub fn events(&self, api: Api) -> Vec<Value> {
        let whole = self.whole(api);
        let with = |base: &Value, changes: Value| {
            let mut changed = base.clone();
            changed.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            changed
        };
        match api {
            Api::Messages => {
                let block = &whole["content"][0];
                let (empty, delta) = match block["text"].as_str() {
                    Some(text) => (json!({"text": ""}), json!({"type": "text_delta", "text": text})),
                    None => (
                        json!({"input": {}}),
                        json!({"type": "input_json_delta", "partial_json": block["input"].to_string()}),
                    ),
                };
                let usage = with(&whole["usage"], json!({"output_tokens": 1}));
                vec![
                    json!({"type": "message_start", "message": with(&whole, json!({"content": [], "stop_reason": null, "usage": usage}))}),
                    json!({"type": "content_block_start", "index": 0, "content_block": with(block, empty)}),
                    json!({"type": "content_block_delta", "index": 0, "delta": delta}),
                    json!({"type": "content_block_stop", "index": 0}),
                    json!({"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": {"output_tokens": self.bill.output}}),
                    json!({"type": "message_stop"}),
                ]
            }
            Api::Responses => {
                let item = &whole["output"][0];
                let text = item["content"][0]["text"].as_str().map(|text| json!({"type": "response.output_text.delta", "item_id": item["id"], "output_index": 0, "content_index": 0, "delta": text}));
                let start = [
                    json!({"type": "response.created", "response": with(&whole, json!({"status": "in_progress", "output": [], "usage": null}))}),
                    json!({"type": "response.output_item.added", "output_index": 0, "item": if text.is_some() { with(item, json!({"content": []})) } else { item.clone() }}),
                ];
                let end = [
                    json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
                    json!({"type": "response.completed", "response": whole}),
                ];
                start.into_iter().chain(text).chain(end).collect()
            }
            Api::Chat => {
                let chunk = |delta: &Value, reason: &Value| {
                    with(
                        &whole,
                        json!({"usage": null, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}),
                    )
                };
                let choice = &whole["choices"][0];
                let usage = (self.request["stream_options"]["include_usage"] == true)
                    .then(|| with(&whole, json!({"choices": []})));
                [chunk(&choice["message"], &Value::Null), chunk(&json!({}), &choice["finish_reason"])]
                    .into_iter()
                    .chain(usage)
                    .chain(["[DONE]".into()])
                    .collect()
            }
            Api::Gemini => vec![json!({"usageMetadata": {"promptTokenCount": self.bill.input}}), whole],
        }
    }
}
