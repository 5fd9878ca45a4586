//! Counts a model's parameters, and the bytes that they take.

use anyhow::{Context, bail, ensure};

use super::families::Family;
use crate::fields::Fields;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Parameters {
    /// Embeddings and any vision tower, which quantisation leaves alone.
    pub unquantised: f64,
    /// The other matrices that every token passes through.
    pub dense: f64,
    pub experts: f64,
    /// The share of the experts that one token uses.
    pub active_share: f64,
}

/// Bytes for each parameter, scales included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Widths {
    pub dense: f64,
    pub experts: f64,
    pub computes_in_fp8: bool,
}

/// `mixers` is the number of parameters in all attention and recurrent layers.
pub(super) fn count(
    outer: &Fields,
    config: &Fields,
    family: Family,
    layers: f64,
    mixers: f64,
) -> anyhow::Result<Parameters> {
    let hidden = config.size(&["hidden_size"])?;
    let tied = config.boolean("tie_word_embeddings").or(outer.boolean("tie_word_embeddings"));
    let tables = if tied == Some(true) { 1.0 } else { 2.0 };
    let unquantised = tables * hidden * config.size(&["vocab_size"])? + vision_tower(outer)?;
    let mut total = Parameters { unquantised, dense: mixers, ..Parameters::default() };
    if matches!(family, Family::Mamba | Family::Mamba2) {
        return Ok(total);
    }

    let per_width = hidden * if family == Family::Ungated { 2.0 } else { 3.0 };
    let experts = config.count(&["num_local_experts", "num_experts", "n_routed_experts"])?;
    let mut routed_layers = 0.0;
    if let Some(experts) = experts.filter(|&experts| experts > 1.0) {
        let first_dense = config.count(&["first_k_dense_replace"])?.unwrap_or(0.0).min(layers);
        let periods = ["decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period"];
        routed_layers = ((layers - first_dense) / config.size_or(&periods, 1.0)?).floor();
        let width = config.size(&["intermediate_size"]);
        let width = config.count(&["moe_intermediate_size"])?.map_or(width, Ok)?;
        let shared_experts = config.count(&["n_shared_experts"])?;
        let shared =
            config.count(&["shared_expert_intermediate_size", "shared_intermediate_size"])?;
        let shared = shared
            .unwrap_or(width * shared_experts.unwrap_or(f64::from(family == Family::Chunked)));
        total.dense += routed_layers * (per_width * shared + hidden * experts);
        total.experts = routed_layers * per_width * width * experts;
        total.active_share = config.size(&["num_experts_per_tok", "experts_per_token"])? / experts;
        ensure!(total.active_share <= 1.0, "num_experts_per_tok is over the {experts} experts");
    }
    if routed_layers < layers {
        let width = config.size(&["intermediate_size"])?;
        total.dense += (layers - routed_layers)
            * per_width
            * config.size_or(&["intermediate_size_mlp"], width)?;
    }
    Ok(total)
}

/// Estimates the vision tower as a plain transformer. That is rough, but the tower is a small part
/// of the model.
fn vision_tower(outer: &Fields) -> anyhow::Result<f64> {
    let Some(vision) = outer.object("vision_config") else { return Ok(0.0) };
    let width = vision.count(&["embed_dim", "hidden_size"])?.unwrap_or(0.0);
    Ok(12.0 * width * width * vision.count(&["num_hidden_layers", "depth"])?.unwrap_or(0.0))
}

pub(super) fn leaves_layers_unquantised(quantisation: &Fields) -> bool {
    let lists = ["ignore", "ignored_layers", "modules_to_not_convert"];
    let mut names = lists.iter().filter_map(|name| quantisation.get(name)?.as_array()).flatten();
    names.any(|name| name != "lm_head")
}

pub(super) fn widths(quantisation: Option<&Fields>, plain: f64) -> anyhow::Result<Widths> {
    let uniform = |bytes, computes_in_fp8| Widths { dense: bytes, experts: bytes, computes_in_fp8 };
    let Some(config) = quantisation else { return Ok(uniform(plain, false)) };
    // Each group of weights also has a 16-bit scale.
    let grouped = |bits: f64, config: &Fields| {
        let group = config.size(&["group_size"]).unwrap_or(f64::INFINITY);
        bits / 8.0 + 2.0 / group
    };
    let method = config.string("quant_method").ok_or_else(|| config.missing("quant_method"))?;
    let algorithm = config.string("quant_algo").unwrap_or_default();
    Ok(match (&*method, &*algorithm) {
        ("fp8" | "fbgemm_fp8", _) | ("modelopt", "fp8") => uniform(1.0, true),
        ("modelopt", "nvfp4") => uniform(4.5 / 8.0, true),
        ("mxfp4", _) => Widths { experts: 4.25 / 8.0, ..uniform(plain, false) },
        ("awq" | "gptq" | "auto-round", _) => {
            uniform(grouped(config.size(&["bits", "w_bit"])?, config), false)
        }
        ("bitsandbytes", _) if config.boolean("load_in_4bit") == Some(true) => {
            uniform(4.5 / 8.0, false)
        }
        ("bitsandbytes", _) => uniform(1.0, false),
        ("compressed-tensors", _) => {
            let groups =
                config.object("config_groups").ok_or_else(|| config.missing("config_groups"))?;
            let names: Vec<_> = groups.names().collect();
            ensure!(names.len() == 1, "the weights are quantised in {} ways", names.len());
            let group = groups.object(names[0]).context("its quantisation is not described")?;
            let weights = group.object("weights").ok_or_else(|| group.missing("weights"))?;
            let bytes = grouped(weights.size(&["num_bits"])?, &weights);
            uniform(bytes, group.get("input_activations").is_some())
        }
        _ => bail!("the planner does not understand the quantisation {method:?}"),
    })
}
