//! Works out each layer's kind, what it caches, and the parameters of its attention or recurrence.

use anyhow::ensure;
use serde_json::Value;

use super::families::Family;
use crate::fields::Fields;

const LAYERS_MAX: f64 = 4096.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layer {
    Full,
    Window(f64),
    Recurrent,
}

/// One attention layer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Attention {
    pub heads: f64,
    /// `None` for latent attention, whose KV is not split across ranks.
    pub kv_heads: Option<f64>,
    /// The cached values for each token and KV head.
    pub values: f64,
    /// The bytes that a sparse attention index takes for each token.
    pub index_bytes: f64,
    /// The FLOPs for each pair of a token and one that it attends to.
    pub flops: f64,
    pub parameters: f64,
}

/// One recurrent layer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Recurrence {
    pub convolved_values: f64,
    pub state_values: f64,
    pub parameters: f64,
}

pub(super) fn layers(config: &Fields, family: Family) -> anyhow::Result<Vec<Layer>> {
    let count = config.size(&["num_hidden_layers", "n_layer"])?;
    ensure!(count <= LAYERS_MAX, config.invalid("num_hidden_layers", "4096 at most"));
    let window = |name| config.size(&[name]).map(Layer::Window);
    if let Some(kinds) = config.list("layer_types")? {
        let layer = |kind: &Value| match &*kind.as_str().unwrap_or_default().to_lowercase() {
            "full_attention" | "attention" => Ok(Layer::Full),
            "sliding_attention" => window("sliding_window"),
            "chunked_attention" => window("attention_chunk_size"),
            "linear_attention" | "mamba" => Ok(Layer::Recurrent),
            _ => anyhow::bail!("layer_types has {kind}, which the planner does not understand"),
        };
        ensure!(
            kinds.len() == count as usize,
            "layer_types has {} entries for {count} layers",
            kinds.len()
        );
        return kinds.iter().map(layer).collect();
    }
    let every = |period: f64, offset: f64, other: Layer| {
        let is_full = |layer: u32| f64::from(layer) % period == offset;
        (0..count as u32).map(|layer| if is_full(layer) { Layer::Full } else { other }).collect()
    };
    let last_of = |period: f64, other| every(period, period - 1.0, other);
    let uses_window = config.boolean("use_sliding_window");
    let has_window = config.get("sliding_window").is_some() && uses_window != Some(false);
    Ok(match family {
        Family::Plain | Family::Ungated if has_window => {
            vec![window("sliding_window")?; count as usize]
        }
        Family::Qwen if has_window && uses_window.is_some() => {
            let full = config.count(&["max_window_layers"])?.unwrap_or(0.0).min(count);
            let mut layers = vec![Layer::Full; full as usize];
            layers.resize(count as usize, window("sliding_window")?);
            layers
        }
        Family::Plain | Family::Ungated | Family::Qwen | Family::Latent => {
            vec![Layer::Full; count as usize]
        }
        Family::Interleaved(period) => last_of(
            config.size_or(&["sliding_window_pattern"], period.into())?,
            window("sliding_window")?,
        ),
        Family::Chunked => last_of(
            config.size_or(&["no_rope_layer_interval"], 4.0)?,
            window("attention_chunk_size")?,
        ),
        Family::DeltaNet => last_of(config.size(&["full_attention_interval"])?, Layer::Recurrent),
        Family::Mamba | Family::Mamba2 => vec![Layer::Recurrent; count as usize],
        Family::Jamba => {
            let offset = config.count(&["attn_layer_offset"])?;
            let offset = offset.ok_or_else(|| config.missing("attn_layer_offset"))?;
            every(config.size(&["attn_layer_period"])?, offset, Layer::Recurrent)
        }
        Family::GraniteHybrid => return Err(config.missing("layer_types")),
    })
}

pub(super) fn attention(config: &Fields, family: Family, hidden: f64) -> anyhow::Result<Attention> {
    let heads = config.size(&["num_attention_heads"])?;
    if family == Family::Latent {
        return latent_attention(config, heads, hidden);
    }
    let kv_heads = config.size(&["num_key_value_heads"])?;
    let head = config.size_or(&["head_dim"], (hidden / heads).floor())?;
    ensure!(head > 0.0, config.missing("head_dim"));
    // Delta-net models gate the attention's output, with another matrix of the queries' size.
    let query_matrices = if family == Family::DeltaNet { 3.0 } else { 2.0 };
    Ok(Attention {
        heads,
        kv_heads: Some(kv_heads),
        values: 2.0 * head,
        index_bytes: 0.0,
        flops: 4.0 * heads * head,
        parameters: hidden * head * (query_matrices * heads + 2.0 * kv_heads),
    })
}

fn latent_attention(config: &Fields, heads: f64, hidden: f64) -> anyhow::Result<Attention> {
    let (latent, rope) = (config.size(&["kv_lora_rank"])?, config.size(&["qk_rope_head_dim"])?);
    let (key, value) = (config.size(&["qk_nope_head_dim"])?, config.size(&["v_head_dim"])?);
    let queries = heads * (key + rope);
    let query_parameters = match config.count(&["q_lora_rank"])? {
        Some(rank) if rank > 0.0 => rank * (hidden + queries),
        _ => hidden * queries,
    };
    // The index holds an 8-bit key, and a 4-byte scale for each 128 of its values.
    let index = config.count(&["index_head_dim"])?.unwrap_or(0.0);
    Ok(Attention {
        heads,
        kv_heads: None,
        values: latent + rope,
        index_bytes: index + (index / 128.0).floor() * 4.0,
        flops: 2.0 * (queries + heads * value),
        parameters: query_parameters
            + hidden * (latent + rope + heads * value)
            + latent * heads * (key + value),
    })
}

pub(super) fn recurrence(
    config: &Fields,
    family: Family,
    hidden: f64,
) -> anyhow::Result<Recurrence> {
    let kernel = config.size(&["conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim"])?;
    let (inner, convolved, state) = match family {
        Family::DeltaNet => {
            let key = config.size(&["linear_key_head_dim"])?;
            let inner = config.size(&["linear_num_value_heads"])?
                * config.size(&["linear_value_head_dim"])?;
            (inner, inner + 2.0 * key * config.size(&["linear_num_key_heads"])?, key)
        }
        Family::Mamba | Family::Jamba | Family::Mamba2 | Family::GraniteHybrid => {
            let state = config.size(&["state_size", "mamba_d_state"])?;
            let inner = match config.get("intermediate_size") {
                Some(_) if family == Family::Mamba => config.size(&["intermediate_size"])?,
                _ => hidden * config.size(&["expand", "mamba_expand"])?,
            };
            let grouped = matches!(family, Family::Mamba2 | Family::GraniteHybrid);
            let groups = if grouped { config.size(&["n_groups", "mamba_n_groups"])? } else { 0.0 };
            (inner, inner + 2.0 * groups * state, state)
        }
        _ => anyhow::bail!("layer_types has recurrent layers, which this architecture should not"),
    };
    Ok(Recurrence {
        convolved_values: convolved * (kernel - 1.0),
        state_values: inner * state,
        parameters: hidden * (convolved + 2.0 * inner),
    })
}
