"""DeepSeek-V3 and GLM-4.7-Flash, which llama.cpp's converter both writes as `deepseek2`."""

from gguf import ExpertGatingFuncType

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.gguf.experts import SELECTION_BIAS
from precast.compiler.frontend.gguf.fields import (
    Architecture,
    Fields,
    Tensors,
    decoder_fields,
    expert_fields,
)

MODULES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    **{f"attn_{part}_b": f"self_attn.{part}_b_proj" for part in ("q", "k", "v", "kv")},
}


def _describe(settings: Config, tensors: Tensors) -> Fields:
    # An early file names no function. It is a sigmoid where the experts have a selection bias.
    has_bias = any(f".{SELECTION_BIAS}." in name for name in tensors)
    implied = ExpertGatingFuncType.SIGMOID if has_bias else ExpertGatingFuncType.SOFTMAX
    if settings.get("expert_gating_func", int(implied)) != ExpertGatingFuncType.SIGMOID:
        raise settings.unsupported("expert_gating_func", "only sigmoid routing is implemented, and so not DeepSeek-V2")
    # A file that has the keys' and the values' matrices apart gives the latent's sizes under the usual names.
    key_dim = settings.get("attention.key_length_mla", settings.require("attention.key_length", int))
    value_dim = settings.get("attention.value_length_mla", settings.require("attention.value_length", int))
    settings.alias(**{"attention.value_length": "attention.key_length"})
    rope_dim = settings.require("rope.dimension_count", int)
    fields = decoder_fields(settings, "deepseek_v3", partial_rope=True) | expert_fields(settings, tensors)
    if fields["rope_scaling"] and (tenth := settings.optional("rope.scaling.yarn_log_multiplier", float)):
        mscale = round(10 * tenth, 6)
        fields["rope_scaling"] |= {"mscale": mscale, "mscale_all_dim": mscale}  # a file has one number for both
    draft_layers = settings.get("nextn_predict_layers", 0)
    return fields | {
        "num_hidden_layers": fields["num_hidden_layers"] - draft_layers,
        "num_nextn_predict_layers": draft_layers,
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": rope_dim,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "q_lora_rank": settings.optional("attention.q_lora_rank", int),
        "kv_lora_rank": settings.require("attention.kv_lora_rank", int),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "first_k_dense_replace": settings.get("leading_dense_block_count", 0),
        "n_routed_experts": fields["num_local_experts"],
        "moe_intermediate_size": settings.require("expert_feed_forward_length", int),
        "n_shared_experts": settings.get("expert_shared_count", 0),
        "n_group": settings.get("expert_group_count", 1),
        "topk_group": settings.get("expert_group_used_count", 1),
        "routed_scaling_factor": settings.get("expert_weights_scale", 1.0),
        "norm_topk_prob": settings.get("expert_weights_norm", False),
    }


DEEPSEEK2 = Architecture(_describe, MODULES)
