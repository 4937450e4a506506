//! Google's Gemini API.

use serde_json::{Value, json};

use super::{Api, Body, Shape, Tally, Usage, count_in, keep_tools, number, refuse_fields, remove_fields};

pub(super) struct GenerateContent;

const CONFIG: &str = "generationConfig";

impl Api for GenerateContent {
    fn vet(&self, body: &mut Body, provider_tools: bool) -> Result<Shape, String> {
        refuse_fields(body, &["cachedContent", "cached_content"])?;
        remove_fields(body, &["serviceTier", "service_tier"]);
        if !provider_tools {
            if let Some(tools) = body.get_mut("tools").filter(|tools| tools.is_object()) {
                *tools = json!([tools.take()]);
            }
            keep_tools(body, |tool| {
                let Some(kinds) = tool.as_object_mut() else { return false };
                kinds.retain(|kind, _| kind == "functionDeclarations" || kind == "function_declarations");
                !kinds.is_empty()
            });
        }
        rename(body, "generation_config", CONFIG);
        let config =
            body.entry(CONFIG).or_insert(json!({})).as_object_mut().ok_or("generationConfig is not an object")?;
        rename(config, "max_output_tokens", "maxOutputTokens");
        rename(config, "candidate_count", "candidateCount");
        Ok(Shape {
            limit: count_in(config.get("maxOutputTokens"))?,
            thinking_budget: config.get("thinkingConfig").map_or(0, |thinking| number(&thinking["thinkingBudget"])),
            passes: count_in(config.get("candidateCount"))?.unwrap_or(1),
        })
    }

    fn set_limit(&self, body: &mut Body, limit: u64) {
        body[CONFIG]["maxOutputTokens"] = limit.into();
    }

    /// Each chunk holds the totals so far. The prompt count includes cached tokens; thoughts are counted apart.
    fn read(&self, reply: &Value, tally: &mut Tally) {
        if let Some(chunks) = reply.as_array() {
            return chunks.iter().for_each(|chunk| self.read(chunk, tally));
        }
        let stated = &reply["usageMetadata"];
        if let Some(prompt) = stated["promptTokenCount"].as_u64() {
            let cache_read = number(&stated["cachedContentTokenCount"]);
            let uncached = prompt.saturating_sub(cache_read) + number(&stated["toolUsePromptTokenCount"]);
            let output = number(&stated["candidatesTokenCount"]) + number(&stated["thoughtsTokenCount"]);
            tally.usage = Usage { uncached, cache_read, output, ..Usage::default() };
        }
        let ended =
            reply["candidates"][0]["finishReason"].is_string() || reply["promptFeedback"]["blockReason"].is_string();
        tally.complete |= ended && tally.usage.input() > 0;
    }
}

/// The API takes both spellings of every field.
fn rename(fields: &mut Body, snake_case: &str, camel_case: &str) {
    if let Some(value) = fields.shift_remove(snake_case) {
        fields.insert(camel_case.into(), value);
    }
}
