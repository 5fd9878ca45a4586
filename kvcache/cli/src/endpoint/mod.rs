//! A client of an OpenAI-compatible server, for `kvcache warm` and `kvcache bench serve`.

mod chat;
mod http;
mod metrics;
mod models;

use std::time::Duration;

use anyhow::Context;
use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::chat::{Answer, Message};
use self::http::Http;
pub use self::models::Model;

pub const KEY_NOTE: &str = "If the server needs an API key, set OPENAI_API_KEY.";
const TIMEOUT_MAX: Duration = Duration::from_secs(24 * 3600);

// The flags that say how to call a server, apart from its URL.
#[derive(Debug, Args)]
pub struct Flags {
    /// The model to ask [default: the one that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// How long one request may take
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_timeout)]
    timeout: Duration,
}

pub struct Endpoint {
    http: Http,
    pub model: Model,
}

impl Endpoint {
    pub fn connect(url: &str, flags: &Flags) -> anyhow::Result<Self> {
        let http = Http::new(url, flags.timeout)?;
        let model = models::choose(&http, flags.model.as_deref())?;
        Ok(Self { http, model })
    }

    pub fn url(&self) -> &str {
        &self.http.base
    }

    /// The tokens that the server's chat template makes of `messages`. It is not in OpenAI's API.
    pub fn tokenize(&self, messages: &[Message]) -> anyhow::Result<Vec<u32>> {
        #[derive(Deserialize)]
        struct Reply {
            tokens: Vec<u32>,
        }
        let request = json!({ "model": self.model.name, "messages": messages });
        Ok(self.http.post("/tokenize", &request)?.json::<Reply>()?.tokens)
    }

    /// Has the server compute `tokens`. `fields` are further fields of the request.
    pub fn prefill(&self, tokens: &[u32], mut fields: Value) -> anyhow::Result<()> {
        fields["model"] = json!(self.model.name);
        fields["prompt"] = json!(tokens);
        fields["max_tokens"] = json!(1);
        self.http.post("/v1/completions", &fields)?.json::<Value>().map(drop)
    }

    pub fn chat(&self, messages: &[Message]) -> anyhow::Result<Answer> {
        chat::stream(&self.http, &self.model.name, messages)
    }

    /// The tokens that the engine's own cache holds, over all of its data-parallel replicas, and
    /// the route that said so.
    pub fn cache_tokens(&self) -> anyhow::Result<(u64, &'static str)> {
        let of_vllm = || {
            metrics::cache_tokens(&self.http.get("/metrics")?.text()?)
                .context("its /metrics has no vllm:cache_config_info with a size")
        };
        let of_sglang = || {
            let info: Value = self.http.get("/server_info").ok()?.json().ok()?;
            let replicas = info["internal_states"].as_array()?.len() as u64;
            info["max_total_num_tokens"].as_u64()?.checked_mul(replicas).filter(|&all| all > 0)
        };
        match of_vllm() {
            Ok(tokens) => Ok((tokens, "/metrics")),
            Err(error) => of_sglang().map(|tokens| (tokens, "/server_info")).ok_or(error),
        }
    }
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let time = crate::parse_duration(text).ok();
    time.filter(|time| !time.is_zero() && *time <= TIMEOUT_MAX)
        .ok_or("give a time of up to 24h with its unit, such as 30s or 5m")
}
