//! Works out the sizes of a model's weights and KV cache from its `config.json`.

mod families;
mod hub;
mod layers;
mod weights;

use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use kvcache_core::ByteSize;
use serde::Serialize;

use self::layers::Layer;
use crate::fields::Fields;

const BYTES_MAX: f64 = (1u64 << 53) as f64;

/// vLLM's `--dtype`. Its `auto` runs even a float32 checkpoint in 16 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModelDtype {
    #[default]
    Bits16,
    Float32,
}

impl FromStr for ModelDtype {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        match &*name.trim().to_lowercase() {
            "auto" | "half" | "float16" | "fp16" | "bfloat16" | "bf16" => Ok(Self::Bits16),
            "float" | "float32" | "fp32" => Ok(Self::Float32),
            _ => bail!("use auto, bfloat16, float16 or float32"),
        }
    }
}

impl ModelDtype {
    fn bytes(self) -> f64 {
        if self == Self::Float32 { 4.0 } else { 2.0 }
    }
}

/// vLLM's `--kv-cache-dtype`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvDtype {
    /// The model's dtype, unless its checkpoint asks for FP8.
    #[default]
    Auto,
    Fp8,
    Plain(ModelDtype),
}

impl FromStr for KvDtype {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        match &*name.trim().to_lowercase() {
            "auto" => Ok(Self::Auto),
            "fp8" | "fp8_e4m3" | "fp8_e5m2" => Ok(Self::Fp8),
            name => name
                .parse()
                .map(Self::Plain)
                .ok()
                .context("use auto, fp8, bfloat16, float16 or float32"),
        }
    }
}

/// The vLLM settings that affect a model's sizes.
#[derive(Clone, Copy, Debug)]
pub struct Deployment {
    pub tp: u32,
    pub dtype: ModelDtype,
    pub kv_dtype: KvDtype,
    /// The size of the weights on all GPUs together. It overrides the size computed from the
    /// config.
    pub weights: Option<ByteSize>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Model {
    pub architecture: &'static str,
    pub tp: u32,
    pub parameters: u64,
    pub weight_bytes: u64,
    /// What the daemon stores for a token, over all attention layers and ranks. Under MLA every
    /// rank has the same KV, which counts once.
    pub kv_bytes_per_token: u64,
    pub kv_bytes_per_token_per_gpu: u64,
    /// The part of `kv_bytes_per_token_per_gpu` that is needed only for the last `window_tokens`.
    pub window_bytes_per_token_per_gpu: u64,
    pub window_tokens: u64,
    /// The state of a request's recurrent layers, which does not depend on its length.
    pub state_bytes_per_gpu: u64,
    pub context_tokens_max: Option<u64>,
    /// Whether the config leaves some layers unquantised, which `weight_bytes` does not allow for.
    #[serde(skip)]
    pub weights_may_be_larger: bool,
    #[serde(skip)]
    pub(crate) work: ForwardCost,
}

/// The cost of a forward pass, on all GPUs together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForwardCost {
    pub flops_per_token: f64,
    /// For each pair of a token and one that it attends to, over all attention layers.
    pub flops_per_pair: f64,
    pub computes_in_fp8: bool,
    /// The share of the weights' bytes that belongs to experts.
    pub expert_share: f64,
    /// The share of the experts that one token uses.
    pub active_share: f64,
}

impl Model {
    /// `name` is a `config.json`, a folder that has one, or a hub id.
    pub fn find(name: &str, deployment: Deployment) -> anyhow::Result<Self> {
        Self::parse(&hub::read_config(name)?, deployment)
            .with_context(|| format!("the config of {name:?}"))
    }

    pub fn parse(json: &str, deployment: Deployment) -> anyhow::Result<Self> {
        let outer = Fields::parse(json)?;
        let nested = ["text_config", "llm_config", "language_config"]
            .iter()
            .find_map(|name| outer.object(name));
        let mut config = nested.unwrap_or_else(|| outer.clone());
        if let Some(kind) = outer.string("model_type") {
            config.set_default("model_type", kind);
        }
        let (architecture, family) = families::identify(&mut config)?;
        let layers = layers::layers(&config, family)?;
        let count =
            |test: fn(&Layer) -> bool| layers.iter().filter(|layer| test(layer)).count() as f64;
        let (full, recurrent) = (count(|l| *l == Layer::Full), count(|l| *l == Layer::Recurrent));
        let windowed = layers.len() as f64 - full - recurrent;
        let window = layers
            .iter()
            .find_map(|l| if let Layer::Window(tokens) = l { Some(*tokens) } else { None });
        let hidden = config.size(&["hidden_size"])?;
        let attention = (full + windowed > 0.0).then(|| layers::attention(&config, family, hidden));
        let attention = attention.transpose()?.unwrap_or_default();
        let recurrence = (recurrent > 0.0).then(|| layers::recurrence(&config, family, hidden));
        let recurrence = recurrence.transpose()?.unwrap_or_default();

        let (tp, plain) = (f64::from(deployment.tp), deployment.dtype.bytes());
        let quantisation =
            config.object("quantization_config").or(outer.object("quantization_config"));
        let layer_bytes =
            layer_bytes_per_gpu(&attention, tp, kv_width(deployment, quantisation.as_ref()))?;
        let kv_per_gpu = layer_bytes * (full + windowed);
        let mixers = attention.parameters * (full + windowed) + recurrence.parameters * recurrent;
        let parameters = weights::count(&outer, &config, family, layers.len() as f64, mixers)?;
        let widths = match weights::widths(quantisation.as_ref(), plain) {
            Err(_) if deployment.weights.is_some() => weights::widths(None, plain)?,
            widths => widths.context("cannot size the weights; give --weights")?,
        };
        let expert_bytes = parameters.experts * widths.experts;
        let weight_bytes =
            parameters.unquantised * plain + parameters.dense * widths.dense + expert_bytes;
        let in_float32 = config.string("mamba_ssm_dtype").is_some_and(|dtype| dtype == "float32");
        let state_bytes = recurrent
            * (recurrence.convolved_values * plain
                + recurrence.state_values * if in_float32 { 4.0 } else { plain });
        ensure!(
            weight_bytes + state_bytes + kv_per_gpu * tp < BYTES_MAX,
            "its sizes are past 8 PiB"
        );

        Ok(Self {
            architecture,
            tp: deployment.tp,
            parameters: (parameters.unquantised + parameters.dense + parameters.experts) as u64,
            weight_bytes: deployment.weights.map_or(weight_bytes as u64, |size| size.0),
            kv_bytes_per_token: (kv_per_gpu * attention.kv_heads.map_or(1.0, |_| tp)) as u64,
            kv_bytes_per_token_per_gpu: kv_per_gpu as u64,
            window_bytes_per_token_per_gpu: (layer_bytes * windowed) as u64,
            window_tokens: window.unwrap_or(0.0) as u64,
            state_bytes_per_gpu: (state_bytes / tp).ceil() as u64,
            context_tokens_max: config.size(&["max_position_embeddings"]).ok().map(|n| n as u64),
            weights_may_be_larger: deployment.weights.is_none()
                && quantisation.as_ref().is_some_and(weights::leaves_layers_unquantised),
            work: ForwardCost {
                flops_per_token: 2.0
                    * (parameters.dense + parameters.experts * parameters.active_share),
                flops_per_pair: attention.flops * (full + windowed),
                computes_in_fp8: widths.computes_in_fp8,
                expert_share: expert_bytes / weight_bytes,
                active_share: parameters.active_share,
            },
        })
    }

    pub fn is_hybrid(&self) -> bool {
        self.window_tokens > 0 || self.state_bytes_per_gpu > 0
    }

    /// The KV and state that a request of this length has on each GPU, which is also what a load
    /// copies.
    pub fn request_bytes_per_gpu(&self, tokens: u64) -> f64 {
        let unneeded = tokens.saturating_sub(self.window_tokens) as f64;
        self.kv_bytes_per_token_per_gpu as f64 * tokens as f64
            - self.window_bytes_per_token_per_gpu as f64 * unneeded
            + self.state_bytes_per_gpu as f64
    }

    /// How many earlier tokens the token at `position` attends to, averaged over the layers.
    pub(crate) fn attended(&self, position: f64) -> f64 {
        let windowed = self.window_bytes_per_token_per_gpu as f64
            / self.kv_bytes_per_token_per_gpu.max(1) as f64;
        position - windowed * (position - self.window_tokens as f64).max(0.0)
    }

    /// What a token takes in DRAM or on disk. A recurrent state is stored after each prefill step.
    pub fn stored_bytes_per_token(&self, step_tokens: u64) -> f64 {
        let state = self.state_bytes_per_gpu as f64 * f64::from(self.tp);
        self.kv_bytes_per_token as f64 + state / step_tokens as f64
    }
}

/// The bytes of one value in the KV cache.
fn kv_width(deployment: Deployment, quantisation: Option<&Fields>) -> f64 {
    let asks_for_fp8 = |config: &Fields| {
        config.get("kv_cache_scheme").is_some()
            || config.string("kv_cache_quant_algo").is_some_and(|kind| kind == "fp8")
    };
    match deployment.kv_dtype {
        KvDtype::Fp8 => 1.0,
        KvDtype::Auto if quantisation.is_some_and(asks_for_fp8) => 1.0,
        KvDtype::Auto => deployment.dtype.bytes(),
        KvDtype::Plain(dtype) => dtype.bytes(),
    }
}

/// The KV bytes of one token in one layer. With more GPUs than KV heads, the heads are replicated.
fn layer_bytes_per_gpu(attention: &layers::Attention, tp: f64, width: f64) -> anyhow::Result<f64> {
    let (heads, kv_heads) = (attention.heads, attention.kv_heads.unwrap_or(1.0));
    ensure!(heads % tp == 0.0, "--tp {tp} does not divide its {heads} attention heads");
    ensure!(
        kv_heads % tp == 0.0 || tp % kv_heads == 0.0,
        "--tp {tp} does not suit its {kv_heads} KV heads"
    );
    // Sparse MLA in FP8 keeps its 64 rotary values in 16 bits, and four scales.
    let beside_fp8 = if width == 1.0 && attention.index_bytes > 0.0 { 64.0 + 16.0 } else { 0.0 };
    Ok((kv_heads / tp).max(1.0) * attention.values * width + attention.index_bytes + beside_fp8)
}
