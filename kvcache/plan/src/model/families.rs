//! The architectures that the planner understands. Any other is refused, because a config's fields
//! alone do not say what a model keeps in its cache.

use anyhow::bail;

use crate::fields::Fields;

/// Says which kinds of layers a model has, for configs that do not list `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    /// Either all layers have full attention, or all have a `sliding_window`.
    Plain,
    /// Like `Plain`, with two matrices in the feed-forward block instead of three.
    Ungated,
    /// With `use_sliding_window`, the layers from `max_window_layers` on have a sliding window.
    Qwen,
    /// Every nth layer has full attention, and the others have a sliding window.
    Interleaved(u32),
    /// Llama 4: like `Interleaved`, but the other layers attend within a fixed chunk.
    Chunked,
    /// Multi-head latent attention (MLA).
    Latent,
    /// Every nth layer has full attention, and the others are gated delta nets.
    DeltaNet,
    Mamba,
    Mamba2,
    Jamba,
    /// Mamba 2, with `layer_types`.
    GraniteHybrid,
}

use Family::*;

const FAMILIES: [(Family, &str); 13] = [
    (
        Plain,
        "llama mistral ministral ministral3 mixtral gemma phi3 phimoe olmo olmo2 olmo3 olmoe \
         granite granitemoe glm glm4 glm4_moe minimax_m2 cohere smollm3 internlm2 internlm3 \
         stablelm seed_oss",
    ),
    (Ungated, "gpt_neox starcoder2 phi"),
    (Qwen, "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe"),
    (Interleaved(2), "gemma2 gpt_oss"),
    (Interleaved(4), "cohere2"),
    (Interleaved(6), "gemma3"),
    (Chunked, "llama4"),
    (Latent, "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm4_moe_lite glm_moe_dsa"),
    (DeltaNet, "qwen3_next qwen3_5 qwen3_5_moe"),
    (Mamba, "mamba falcon_mamba"),
    (Mamba2, "mamba2"),
    (Jamba, "jamba"),
    (GraniteHybrid, "granitemoehybrid"),
];

/// If a config of these types lacks `num_key_value_heads`, it has one for each attention head.
const DERIVES_KV_HEADS: &str = "llama phi phi3 gpt_neox olmo olmo2 olmo3 olmoe granite granitemoe \
    granitemoehybrid cohere cohere2 internlm2";
/// These types must state `head_dim`: it is not the hidden size over the number of heads.
const REQUIRES_HEAD_DIM: &str = "gemma gemma2 qwen3 qwen3_moe qwen3_vl qwen3_vl_moe qwen3_next \
    qwen3_5 qwen3_5_moe gpt_oss minimax_m2 llama4 seed_oss ministral3 glm glm4 glm4_moe";

/// Returns the model type and its family. It also fills in the fields that such configs leave to
/// the defaults in transformers.
pub(super) fn identify(config: &mut Fields) -> anyhow::Result<(&'static str, Family)> {
    let first_class = || Some(config.get("architectures")?.get(0)?.as_str()?.to_lowercase());
    let Some(given) = config.string("model_type").or_else(first_class) else {
        return Err(config.missing("model_type"));
    };
    let plain = |name: &str| {
        name.trim_end_matches("forcausallm").trim_end_matches("_text").replace('_', "")
    };
    let known = || {
        FAMILIES
            .iter()
            .flat_map(|&(family, names)| names.split(' ').map(move |name| (name, family)))
    };
    let Some((name, family)) = known().find(|(name, _)| plain(name) == plain(&given)) else {
        let names: Vec<_> = known().map(|(name, _)| name).collect();
        bail!(
            "the architecture {given:?} is not one that the planner understands: {}",
            names.join(", ")
        );
    };
    if name.starts_with("gemma") || name.starts_with("cohere") || matches!(family, Mamba) {
        config.set_default("tie_word_embeddings", true);
    }
    if DERIVES_KV_HEADS.split(' ').any(|own| own == name)
        && let Some(heads) = config.get("num_attention_heads")
    {
        config.set_default("num_key_value_heads", heads.clone());
    }
    if name == "gemma3" {
        let defaults = [
            ("vocab_size", 262_208),
            ("num_attention_heads", 8),
            ("num_key_value_heads", 4),
            ("head_dim", 256),
            ("sliding_window", 4096),
        ];
        defaults.into_iter().for_each(|(field, value)| config.set_default(field, value));
    }
    if REQUIRES_HEAD_DIM.split(' ').any(|own| own == name) {
        config.size(&["head_dim"])?;
    }
    Ok((name, family))
}
