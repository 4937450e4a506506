//! Anthropic's Messages API.

use serde_json::Value;

use super::{Api, Body, Shape, Tally, count_in, keep_tools, number, refuse_fields, remove_fields};

pub(super) struct Messages;

impl Api for Messages {
    fn vet(&self, body: &mut Body, provider_tools: bool) -> Result<Shape, String> {
        refuse_fields(body, &["thread", "resumption"])?;
        remove_fields(body, &["speed", "inference_geo", "fallbacks"]);
        if !provider_tools {
            remove_fields(body, &["mcp_servers", "container"]);
            keep_tools(body, |tool| {
                let local = ["custom", "bash_", "text_editor_", "memory_", "computer_2"];
                tool["type"].as_str().is_none_or(|kind| local.iter().any(|prefix| kind.starts_with(prefix)))
            });
        }
        let edits = body.get("context_management").map(Value::to_string).unwrap_or_default();
        Ok(Shape {
            limit: count_in(body.get("max_tokens"))?,
            thinking_budget: body.get("thinking").map_or(0, |thinking| number(&thinking["budget_tokens"])),
            passes: if body.contains_key("compaction") || edits.contains("\"compact") { 2 } else { 1 },
        })
    }

    fn set_limit(&self, body: &mut Body, limit: u64) {
        body.insert("max_tokens".into(), limit.into());
    }

    /// Counts in `message_delta` are cumulative, and replace those of `message_start` where they are present.
    fn read(&self, reply: &Value, tally: &mut Tally) {
        let starting = reply["type"] == "message_start";
        let stated = if starting { &reply["message"]["usage"] } else { &reply["usage"] };
        let usage = &mut tally.usage;
        let mut written = usage.cache_write + usage.cache_write_long;
        let fields = [
            (&mut usage.uncached, &stated["input_tokens"]),
            (&mut usage.cache_read, &stated["cache_read_input_tokens"]),
            (&mut written, &stated["cache_creation_input_tokens"]),
            (&mut usage.cache_write_long, &stated["cache_creation"]["ephemeral_1h_input_tokens"]),
            (&mut usage.output, &stated["output_tokens"]),
        ];
        fields.into_iter().for_each(|(total, stated)| *total = number(stated).max(*total));
        usage.cache_write = written.saturating_sub(usage.cache_write_long);
        if starting || !stated["output_tokens"].is_u64() {
            return;
        }
        tally.complete = true;
        // A compaction is billed, and left out of the totals.
        for pass in stated["iterations"].as_array().into_iter().flatten().filter(|pass| pass["type"] == "compaction") {
            usage.uncached += number(&pass["input_tokens"]);
            usage.cache_read += number(&pass["cache_read_input_tokens"]);
            usage.cache_write += number(&pass["cache_creation_input_tokens"]);
            usage.output += number(&pass["output_tokens"]);
        }
    }
}
