"""Small configs of the models whose kinds of cache vLLM's CPU backend cannot run."""

import json
from typing import NamedTuple


class Kind(NamedTuple):
    architecture: str
    model_type: str
    settings: dict
    managers: set[str]
    """Managers that its KV groups must have, which show that the config has the kind of cache."""
    flags: tuple[str, ...] = ()
    pages: int = 256

    def write(self, folder):
        names = {"architectures": [self.architecture], "model_type": self.model_type}
        (folder / "config.json").write_text(json.dumps(names | _COMMON | self.settings))
        return folder


_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "hidden_act": "silu",
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 4,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MLA = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_COMPRESSED = _EXPERTS | {
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 512,
    "o_lora_rank": 512,
    "o_groups": 8,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "sliding_window": 128,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_hash_layers": 0,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.0,
    "swiglu_limit": 10.0,
    "rope_theta": 10000,
    "compress_rope_theta": 40000,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 4096},
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
_FULL, _WINDOW = "FullAttentionManager", "SlidingWindowManager"
_STATE, _RING = "MambaManager", "CircularBufferManager"
_THREE_MODULES = json.dumps({"method": "mtp", "num_speculative_tokens": 3})

KINDS = {
    "llama4": Kind(
        "Llama4ForCausalLM",
        "llama4_text",
        {"num_attention_heads": 8, "num_key_value_heads": 2, "attention_chunk_size": 192}
        | {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 512},
        {_FULL, "ChunkedLocalAttentionManager"},
        ("--no-disable-hybrid-kv-cache-manager", "--block-size=64"),
    ),
    "deepseek_v4": Kind(
        "DeepseekV4ForCausalLM",
        "deepseek_v4",
        _COMPRESSED | {"compress_ratios": [0, 4, 128, 4]},
        {_FULL, _WINDOW},
        pages=1024,
    ),
    "deepseek_v41": Kind(
        "DeepseekV41ForCausalLM",
        "deepseek_v41",
        {
            "text_config": _COMMON
            | _COMPRESSED
            | {"compress_ratios": [0, 2, 2, 1]}
            | {"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3]}
        },
        {_FULL, _WINDOW, _RING},
        pages=512,
    ),
    "qwen4_exp": Kind(
        "Qwen4ExpForCausalLM",
        "qwen4_exp_text",
        {"num_experts": 8, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
        | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "silu"}
        | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25}},
        {_FULL, _STATE, _RING},
    ),
    "glm5next": Kind(
        "Glm5NextForCausalLM",
        "glm5_next_text",
        _EXPERTS
        | {"linear_num_heads": 8, "index_kpool": 4, "indexer_rope_interleave": True}
        | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
        | {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
        | {"mhc": True, "mla_use_nope": True, "num_nextn_predict_layers": 0}
        | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        {_FULL, _STATE, _RING},
    ),
    "kimi_k3": Kind(
        "KimiLinearForCausalLM",
        "kimi_linear",
        _MLA
        | {"num_experts": 8, "num_experts_per_token": 2, "num_shared_experts": 1}
        | {"mla_use_nope": True, "mla_use_output_gate": True, "attn_res_block_size": 2}
        | {
            "linear_attn_config": {
                "kda_layers": [1, 2, 3],
                "full_attn_layers": [4],
                "num_heads": 8,
                "head_dim": 128,
                "short_conv_kernel_size": 4,
                "gate_lower_bound": -5.0,
                "use_full_rank_gate": True,
            }
        },
        {_FULL, _STATE},
    ),
    "context_parallel": Kind(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        _MLA | _EXPERTS,
        {_FULL},
        ("--tensor-parallel-size=4", "--decode-context-parallel-size=2"),
    ),
    "mtp_modules": Kind(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        _MLA | _EXPERTS | {"num_nextn_predict_layers": 3},
        {_FULL},
        (f"--speculative-config={_THREE_MODULES}", "--no-async-scheduling", "--block-size=64"),
    ),
}
