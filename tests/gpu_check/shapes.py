"""The models whose shapes the check uses, as their config.json gives them, with fewer layers and tokens."""

CUT_DOWN = {"vocab_size": 8192, "max_position_embeddings": 16384, "tie_word_embeddings": False, "rms_norm_eps": 1e-5}


def sizes(hidden, intermediate, heads, kv_heads, head_dim, layers=2):
    return {
        **CUT_DOWN,
        **{"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim},
    }


LLAMA_8B_CUT = {"model_type": "llama", **sizes(4096, 14336, 32, 8, 128)}
LLAMA_8B = {**LLAMA_8B_CUT, "vocab_size": 128256, "num_hidden_layers": 32}
LLAMA_1B = {"model_type": "llama", **sizes(2048, 8192, 32, 8, 64)}
GEMMA3_4B = {
    **sizes(2560, 10240, 8, 4, 256),
    **{"model_type": "gemma3_text", "tie_word_embeddings": True, "query_pre_attn_scalar": 256},
    **{"sliding_window": 1024, "sliding_window_pattern": 2},
}
QWEN3_30B_A3B = {
    **sizes(2048, 6144, 32, 4, 128),
    **{"model_type": "qwen3_moe", "norm_topk_prob": True},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
QWEN3_5_4B = {
    **sizes(2560, 9216, 16, 4, 256),
    **{"model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_conv_kernel_dim": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
GRANITE_4_H_MICRO = {
    **{name: value for name, value in sizes(2048, 8192, 32, 8, 64).items() if name != "head_dim"},
    **{"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    **{"shared_intermediate_size": 8192, "num_local_experts": 0, "num_experts_per_tok": 0},
    **{"mamba_n_heads": 64, "mamba_d_head": 64, "mamba_d_state": 128, "attention_multiplier": 0.125},
}

# Each is (config, --quant, --kv-dtype). Only float weights allow a tight comparison, so each token mixer has those.
VERIFIED = {
    "llama-8b-int4": (LLAMA_8B_CUT, "int4", "fp16"),
    "llama-8b-float": (LLAMA_8B_CUT, "none", "fp16"),
    "llama-1b-int8": (LLAMA_1B, "int8", "int8"),
    "llama-1b-fp8": (LLAMA_1B, "fp8", "fp16"),
    "gemma3-4b-windows": (GEMMA3_4B, "none", "fp16"),
    "qwen3-30b-experts": (QWEN3_30B_A3B, "int4", "fp16"),
    "qwen3.5-4b-delta-net": (QWEN3_5_4B, "none", "fp16"),
    "granite-4-mamba": (GRANITE_4_H_MICRO, "none", "fp16"),
}
TIMED = {quant: (LLAMA_8B, quant, "fp16") for quant in ("int4", "int8", "fp8")}
SWEPT = VERIFIED["llama-8b-int4"]
