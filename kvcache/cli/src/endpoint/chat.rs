//! Sends a chat request, and times the first token of its streamed reply.

use std::io::BufRead;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::http::Http;

/// A reply of one token would also time what an engine does when a request ends.
const REPLY_TOKENS: u64 = 8;

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    pub fn system(content: String) -> Self {
        Self { role: "system", content }
    }

    pub fn user(content: String) -> Self {
        Self { role: "user", content }
    }

    pub fn assistant(content: String) -> Self {
        Self { role: "assistant", content }
    }
}

/// A count is `None` if the server did not give it.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub first_token: Duration,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
}

pub fn stream(http: &Http, model: &str, messages: &[Message]) -> anyhow::Result<Answer> {
    let request = json!({
        "model": model,
        "messages": messages,
        "max_tokens": REPLY_TOKENS,
        "stream": true,
        "stream_options": { "include_usage": true },
    });
    let (request, started) = (request.to_string(), Instant::now());
    let (mut first_token, mut usage, mut is_finished) = (None, Value::Null, false);
    for line in http.post_text("/v1/chat/completions", &request)?.reader().lines() {
        let (line, arrived) = (line.context("the reply broke off")?, started.elapsed());
        let Some(data) = line.strip_prefix("data:").map(str::trim) else { continue };
        if data == "[DONE]" {
            is_finished = true;
            continue;
        }
        let mut event: Value = serde_json::from_str(data).ok().context("the reply is not JSON")?;
        if !event["error"].is_null() || event["object"] == "error" {
            bail!("the reply ended with an error: {}", http.quote_error(data));
        }
        let (delta, end) = (&event["choices"][0]["delta"], &event["choices"][0]["finish_reason"]);
        ensure!(*end != "error" && *end != "abort", "the server gave the request up");
        is_finished |= end.is_string();
        if has_text(delta) || end.is_string() {
            first_token.get_or_insert(arrived);
        }
        if let Some(counts) = event.get_mut("usage").filter(|counts| counts.is_object()) {
            usage = counts.take();
        }
    }
    let first_token = first_token.context("the reply streamed no token")?;
    ensure!(is_finished, "the reply broke off");
    let cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
    Ok(Answer { first_token, prompt_tokens: usage["prompt_tokens"].as_u64(), cached_tokens })
}

/// Some servers send the reply's role before they have computed the prompt, which is no token.
fn has_text(delta: &Value) -> bool {
    let fields = ["content", "reasoning", "reasoning_content"];
    fields.iter().any(|field| delta[field].as_str().is_some_and(|text| !text.is_empty()))
}
