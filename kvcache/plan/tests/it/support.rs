use std::fmt::Debug;

use kvcache_plan::{Deployment, Gpu, KvDtype, Model, ModelDtype, Workload};
use serde_json::{Value, json};

pub const GIB: f64 = (1u64 << 30) as f64;

pub fn on(tp: u32) -> Deployment {
    Deployment { tp, dtype: ModelDtype::Bits16, kv_dtype: KvDtype::Auto, weights: None }
}

pub fn gpu(name: &str) -> Gpu {
    Gpu::find(name).unwrap().unwrap()
}

/// Llama 3.1 8B.
pub fn llama_config() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "vocab_size": 128_256,
        "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14_336,
    })
}

pub fn llama() -> Model {
    Model::parse(&llama_config().to_string(), on(1)).unwrap()
}

pub fn minimax() -> Model {
    Model::parse(include_str!("../../../../docs/examples/minimax-m2.5.json"), on(2)).unwrap()
}

/// A prompt of whole blocks with these ids, and one token more.
pub fn line(seconds: f64, ids: &[u64], output_tokens: u64) -> String {
    let request = json!({
        "timestamp": seconds * 1e3, "input_length": ids.len() * 512 + 1,
        "output_length": output_tokens, "hash_ids": ids,
    });
    format!("{request}\n")
}

pub fn read_trace(content: impl AsRef<[u8]>) -> anyhow::Result<Workload> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, content)?;
    Workload::read_trace(file.path())
}

#[track_caller]
pub fn assert_near(found: f64, wanted: f64, share: f64) {
    assert!((found - wanted).abs() <= wanted * share, "{found} is not {wanted}");
}

#[track_caller]
pub fn assert_refused(result: anyhow::Result<impl Debug>, cause: &str) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(cause), "{message}");
}
