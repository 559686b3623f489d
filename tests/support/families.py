"""A tiny model of each family, with its awkward options on. `tests/references/make.py` saves what they should give."""

import json
from dataclasses import dataclass

import tiny
from oracles import saved

POSITIONS = [0, *range(9, 200, 10)]  # whose logits are saved: most are past the windows and original rope lengths
SIZES = {name: value for name, value in tiny.LLAMA.items() if name not in ("model_type", "architectures", "hidden_act")}


@dataclass(frozen=True)
class Feature:
    """A field's value, and a value that must give other logits."""

    on: object
    off: object


WINDOW = Feature(24, 25)
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 4.0, 9.0]}
UNTRUNCATED_YARN = {"rope_type": "yarn", **tiny.YARN_ROPE, "truncate": False}
LATENT_YARN = {"type": "yarn", **tiny.YARN_ROPE, "mscale": 1.0, "mscale_all_dim": 0.7}
LATENT = {
    **SIZES,
    **{"num_key_value_heads": 6, "kv_lora_rank": 32, "qk_nope_head_dim": 20, "qk_rope_head_dim": 8, "v_head_dim": 32},
    **{"n_routed_experts": 12, "moe_intermediate_size": 24, "rms_norm_eps": 0.01},
    "num_experts_per_tok": Feature(3, 2),
    "routed_scaling_factor": Feature(2.0, 1.0),
}
GEMMA = {
    **SIZES,
    "head_dim": 16,
    "tie_word_embeddings": True,
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": Feature(100, 16),
    "hidden_activation": Feature("gelu_pytorch_tanh", "silu"),
}
GEMMA3 = {
    **GEMMA,
    "model_type": "gemma3_text",
    "sliding_window_pattern": Feature(2, 6),
    "rope_local_base_freq": Feature(20.0, 500.0),
    "rope_scaling": Feature({"rope_type": "linear", "factor": 8.0}, None),
}
GRANITE = {
    **SIZES,
    "embedding_multiplier": Feature(6.0, 1.0),
    "attention_multiplier": Feature(0.15, 12**-0.5),
    "residual_multiplier": Feature(0.6, 1.0),
    "logits_scaling": Feature(0.8, 1.0),
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": Feature(2, 3)}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 49}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
MINISTRAL3 = {
    **SIZES,
    "model_type": "ministral3",
    "head_dim": 16,
    "sliding_window": Feature(90, None),
    "rope_parameters": Feature(MINISTRAL_ROPE, {**MINISTRAL_ROPE, "llama_4_scaling_beta": 0}),
}
LINEAR, FULL = "linear_attention", "full_attention"
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
DELTA_NET = {
    **SIZES,
    **{"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 12, "linear_value_head_dim": 40, "rms_norm_eps": Feature(0.01, 1e-6)},
}
QWEN3_5 = {  # a recurrent layer is last
    **DELTA_NET,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "attention_bias": True,
    "rope_parameters": Feature({**MROPE, "partial_rotary_factor": 0.5}, MROPE),
}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": Feature(3, 2), "moe_intermediate_size": 40}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 44}
QWEN3_5_MOE = {name: getattr(value, "on", value) for name, value in (DELTA_NET | QWEN_EXPERTS).items()}
QWEN3_5_MOE |= {"model_type": "qwen3_5_moe_text", "layer_types": [LINEAR, FULL], "rope_parameters": MROPE}
del QWEN3_5_MOE["intermediate_size"]
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
LFM2 = {name: value for name, value in SIZES.items() if name not in ("rms_norm_eps", "tie_word_embeddings")}
LFM2 |= {"norm_eps": Feature(0.01, 1e-5), "pad_token_id": None}
GRANITE_4 = {
    **GRANITE,
    **{"model_type": "granitemoehybrid", "intermediate_size": 40, "shared_intermediate_size": 44},
    **{"mamba_n_heads": 6, "mamba_d_state": 20, "num_local_experts": 0, "num_experts_per_tok": 0},
}
SLIDING = "sliding_attention"
GEMMA4_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 20.0},
    FULL: {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.25, "factor": 2.0},
}
GEMMA4 = {
    **{name: value for name, value in SIZES.items() if name != "rope_theta"},
    "tie_word_embeddings": True,
    "head_dim": 12,
    "global_head_dim": 24,
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "final_logit_softcapping": Feature(6.0, None),
    "rope_parameters": Feature(
        GEMMA4_ROPES, {**GEMMA4_ROPES, FULL: {**GEMMA4_ROPES[FULL], "partial_rotary_factor": 0.5}}
    ),
}
GEMMA4_SHARED_KV = {
    **GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
GEMMA4_KEYS_AS_VALUES = {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {
    **GEMMA4_KEYS_AS_VALUES,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}


def turned_on(fields):
    return {name: getattr(value, "on", value) for name, value in fields.items()}


FAMILIES = {
    "mistral": {**SIZES, "sliding_window": WINDOW},
    "qwen2": {
        **SIZES,
        "use_sliding_window": Feature(True, False),
        "sliding_window": WINDOW,
        "max_window_layers": Feature(1, 0),
        "rope_scaling": Feature({"type": "yarn", **tiny.YARN_ROPE}, None),
    },
    "qwen3": {
        **SIZES,
        "head_dim": 20,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "layer_types": Feature(["sliding_attention", "full_attention"], None),
    },
    "gemma2": {**GEMMA, "attn_logit_softcapping": Feature(2.0, None), "final_logit_softcapping": Feature(6.0, None)},
    "gemma3_text": GEMMA3,
    "gemma3": {
        "text_config": turned_on(GEMMA3),
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "gemma4_text": GEMMA4_SHARED_KV,
    "gemma4": {"text_config": turned_on(GEMMA4_EXPERTS)},
    "gemma4_unified": {"text_config": turned_on(GEMMA4_KEYS_AS_VALUES) | {"attention_bias": True}},
    "smollm3": {
        **SIZES,
        "pad_token_id": None,
        "mlp_bias": True,
        "no_rope_layer_interval": Feature(2, 4),
        "use_sliding_window": Feature(True, False),
        "sliding_window": WINDOW,
    },
    "ministral3": MINISTRAL3,
    "mistral3": {
        "text_config": turned_on(MINISTRAL3),
        "vision_config": {**VISION, "model_type": "pixtral", "patch_size": 14},
        "tie_word_embeddings": False,
    },
    "olmo3": {
        **SIZES,
        "rope_theta": 500000.0,
        "attention_bias": True,
        "sliding_window": WINDOW,
        "layer_types": Feature(["sliding_attention", "full_attention"], None),
        "rope_scaling": Feature({"rope_type": "yarn", **tiny.YARN_ROPE}, None),
    },
    "phi3": {
        **SIZES,
        "pad_token_id": None,
        "sliding_window": Feature(90, None),
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": Feature(64, 8),
        "rope_scaling": Feature(LONGROPE, {**LONGROPE, "long_factor": LONGROPE["short_factor"]}),
    },
    "granite": GRANITE,
    "granitemoe": {**GRANITE, **EXPERTS, "intermediate_size": 40, "tie_word_embeddings": True},
    "mixtral": {**SIZES, **EXPERTS, "intermediate_size": 64, "sliding_window": WINDOW},
    "qwen3_moe": {
        **SIZES,
        "head_dim": 20,
        "num_experts": 5,
        "num_experts_per_tok": Feature(3, 2),
        "moe_intermediate_size": 72,
        "norm_topk_prob": Feature(False, True),
        "mlp_only_layers": [0],
    },
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe": {"text_config": QWEN3_5_MOE, "vision_config": QWEN_VISION, "tie_word_embeddings": True},
    "qwen3_next": {
        **DELTA_NET,
        **QWEN_EXPERTS,
        "layer_types": [LINEAR, FULL],
        "partial_rotary_factor": Feature(0.75, 0.25),
        "norm_topk_prob": Feature(False, True),
        "mlp_only_layers": [1],
    },
    "lfm2": {**LFM2, "full_attn_idxs": [0], "conv_bias": True, "block_ff_dim": 200, "block_multiple_of": 20},
    "lfm2_moe": {
        **LFM2,
        **{"layer_types": ["conv", FULL], "conv_L_cache": 5, "num_dense_layers": 1, "moe_intermediate_size": 40},
        "num_experts": 5,
        "num_experts_per_tok": Feature(3, 2),
        "norm_topk_prob": Feature(True, False),
        "routed_scaling_factor": Feature(1.5, 1.0),
    },
    "granitemoehybrid": {
        **GRANITE_4,
        **EXPERTS,
        **{"layer_types": ["mamba", "attention"], "mamba_n_groups": 2, "mamba_proj_bias": True},
        "position_embedding_type": Feature("nope", "rope"),
    },
    "granite_4_mamba_only": {
        **GRANITE_4,
        "attention_multiplier": 1.0,
        "num_hidden_layers": 1,
        "mamba_conv_bias": False,
        "use_cache": False,
        "mamba_d_conv": 2,
    },
    "granite_4_attention_only": {
        **GRANITE_4,
        "layer_types": ["attention", "attention"],
        "position_embedding_type": Feature("rope", "nope"),
    },
    "gpt_oss": {
        **SIZES,
        **EXPERTS,
        "head_dim": 16,
        "intermediate_size": 40,
        "sliding_window": WINDOW,
        "layer_types": Feature(["full_attention", "sliding_attention"], None),
        "swiglu_limit": Feature(1.5, 7.0),
        "rope_scaling": Feature(UNTRUNCATED_YARN, {**UNTRUNCATED_YARN, "truncate": True}),
    },
    "deepseek_v3": {
        **LATENT,
        "q_lora_rank": 40,
        "attention_bias": True,
        "first_k_dense_replace": 0,
        "n_shared_experts": 2,
        "n_group": Feature(4, 2),
        "topk_group": Feature(2, 4),
        "rope_interleave": Feature(True, False),
        "rope_scaling": Feature(LATENT_YARN, {**LATENT_YARN, "mscale_all_dim": 1.0}),
    },
    "glm4_moe_lite": {
        **LATENT,
        "q_lora_rank": None,
        "mlp_layer_types": ["sparse", "dense"],
        "norm_topk_prob": Feature(False, True),
        "rope_interleave": Feature(False, True),
    },
    "gpt2": {
        **{name: SIZES[name] for name in ("vocab_size", "bos_token_id", "eos_token_id")},
        **{"n_embd": 72, "n_inner": 172, "n_head": 6, "n_layer": 2, "n_positions": 300},
        "layer_norm_epsilon": Feature(0.02, 1e-5),
        "scale_attn_weights": Feature(True, False),
        "scale_attn_by_inverse_layer_idx": Feature(True, False),
    },
}
"""By `model_type`, unless an entry has one of its own."""


def config(family):
    return {"model_type": family} | turned_on(FAMILIES[family])


def features(family):
    """Each change that turns one of its features off."""
    return [{name: value.off} for name, value in FAMILIES[family].items() if isinstance(value, Feature)]


def with_long_factors(config):
    """A config whose longrope, if it has one, takes at every length the factors that it has for long sequences."""
    for name in ("rope_scaling", "rope_parameters"):
        if "long_factor" in (rope := config.get(name) or {}):
            config = config | {name: rope | {"short_factor": rope["long_factor"]}}
    return config


def reference(family):
    return saved(f"families/{family}")


def tensors(family, shapes=None):
    """Under the names and shapes that transformers saves."""
    shapes = shapes or json.loads(reference(family)["shapes"].item())
    return {name: tiny.random_tensor(name, shape) for name, shape in shapes.items()}


def write_checkpoint(folder, family, weights=None):
    folder = tiny.write_checkpoint(folder, weights=weights or tensors(family))
    (folder / "config.json").write_text(json.dumps(config(family)))
    return folder
