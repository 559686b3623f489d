"""The GGUF architectures that have recurrent layers: Qwen3.5, Qwen3-Next, LFM2 and Granite 4."""

import math
import re
from dataclasses import replace
from functools import partial

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, Decoder
from precast.compiler.frontend.checkpoint.families.lfm2 import CONV
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.recurrent import LINEAR, GatedDeltaNet, Mamba2
from precast.compiler.frontend.gguf.experts import SELECTION_BIAS, SHARED_GATE
from precast.compiler.frontend.gguf.fields import (
    Architecture,
    Fields,
    Tensors,
    decoder_fields,
    expert_fields,
    granite_fields,
)

SIGMOID_GATING = 2  # in llama.cpp's `expert_gating_func`


def _qwen(settings: Config, tensors: Tensors, model_type: str) -> Fields:
    """Return the fields of the mixers, and drop the last blocks, which predict further tokens."""
    fields = decoder_fields(settings, model_type, partial_rope=True)
    count = fields["num_hidden_layers"] - settings.get("nextn_predict_layers", 0)
    if count < 1:
        raise settings.unsupported("nextn_predict_layers", "that leaves no layers")
    for name in [name for name in tensors if (found := re.match(r"blk\.(\d+)\.", name)) and int(found[1]) >= count]:
        del tensors[name]
    _restore_shapes(tensors)
    settings.ignore("rope.dimension_sections")
    recurrent = settings.optional("attention.recurrent_layers", list)
    heads = settings.require("ssm.time_step_rank", int)
    return fields | {
        "num_hidden_layers": count,
        "attention_bias": _has(tensors, "attn_q.bias"),
        # Half a feature more keeps the product with head_dim from rounding down.
        "partial_rotary_factor": (settings.get("rope.dimension_count", fields["head_dim"]) + 0.5) / fields["head_dim"],
        "layer_types": recurrent and [LINEAR if flag else FULL for flag in recurrent[:count]],
        "full_attention_interval": settings.get("full_attention_interval", 4),
        "linear_conv_kernel_dim": settings.require("ssm.conv_kernel", int),
        "linear_key_head_dim": settings.require("ssm.state_size", int),
        "linear_value_head_dim": _inner_size_over(settings, heads),
        "linear_num_key_heads": settings.require("ssm.group_count", int),
        "linear_num_value_heads": heads,
    }


def _qwen_with_experts(settings: Config, tensors: Tensors, model_type: str) -> Fields:
    size = settings.require("expert_feed_forward_length", int)
    settings.assume(feed_forward_length=size)
    shared_size = settings.require("expert_shared_feed_forward_length", int)
    sizes = {"moe_intermediate_size": size, "shared_expert_intermediate_size": shared_size}
    return _qwen(settings, tensors, model_type) | expert_fields(settings, tensors) | sizes


def _adapt_qwen3_5(decoder: Decoder, tensors: Tensors) -> Decoder:
    """Follow the converter, which adds the norms' offset and reorders the heads so that they take the keys in turn."""
    decoder = replace(decoder, norm_offset=0.0, text_part=None)
    return decoder.with_blocks(GatedDeltaNet, stores_log_rate=False, tiled_heads=True)


def _adapt_qwen3_next(decoder: Decoder, tensors: Tensors) -> Decoder:
    """Follow the converter, which adds the norms' offset, and splits `in_proj_qkvz` in all but its first files."""
    fused = _has(tensors, "in_proj_qkvz.weight")
    return replace(decoder, norm_offset=0.0).with_blocks(GatedDeltaNet, stores_log_rate=False, fused_qkvz=fused)


def _lfm2(settings: Config, tensors: Tensors, model_type: str) -> Fields:
    fields = _fields_by_layer(settings, model_type, CONV)
    _restore_shapes(tensors)
    return fields | {
        "norm_eps": fields["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": settings.require("shortconv.l_cache", int),
        "conv_bias": _has(tensors, "shortconv.conv.bias"),
    }


def _lfm2_moe(settings: Config, tensors: Tensors) -> Fields:
    if settings.get("expert_gating_func", SIGMOID_GATING) != SIGMOID_GATING:
        raise settings.unsupported("expert_gating_func", "LFM2 scores its experts with a sigmoid")
    own = {
        "moe_intermediate_size": settings.require("expert_feed_forward_length", int),
        "num_dense_layers": settings.get("leading_dense_block_count", 0),
        "use_expert_bias": _has(tensors, f"{SELECTION_BIAS}.bias"),
    }
    return _lfm2(settings, tensors, "lfm2_moe") | expert_fields(settings, tensors) | own


def granite_4(settings: Config, tensors: Tensors) -> Fields:
    """Return Granite 4's fields. The converter calls one with no Mamba layer `granite` or `granitemoe`."""
    fields = _fields_by_layer(settings, "granitemoehybrid", LINEAR)
    _restore_shapes(tensors)
    has_experts = settings.optional("expert_count", int)
    experts = expert_fields(settings, tensors) if has_experts else {"num_local_experts": 0}
    settings.ignore("expert_used_count")
    own = {
        "position_embedding_type": "rope" if settings.get("rope.scaling.finetuned", True) else "nope",
        "attention_bias": _has(tensors, "attn_q.bias"),
        "shared_intermediate_size": settings.get("expert_shared_feed_forward_length", fields["intermediate_size"]),
        "mamba_expand": _inner_size_over(settings, fields["hidden_size"]),
        "mamba_n_heads": settings.require("ssm.time_step_rank", int),
        "mamba_n_groups": settings.require("ssm.group_count", int),
        "mamba_d_state": settings.require("ssm.state_size", int),
        "mamba_d_conv": settings.require("ssm.conv_kernel", int),
        "mamba_conv_bias": _has(tensors, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has(tensors, "ssm_in.bias"),
    }
    return fields | granite_fields(settings, fields["head_dim"]) | experts | own


def adapt_granite(decoder: Decoder, tensors: Tensors) -> Decoder:
    """Follow the converter, which splits Granite 4's shared MLP and gives it Llama's names."""
    decoder = decoder.with_blocks(Mlp, module=Mlp.module, matrices=Mlp.matrices, fused=None)
    return decoder.with_blocks(Mamba2, stores_log_rate=False)


def _fields_by_layer(settings: Config, model_type: str, recurrent: str) -> Fields:
    """Return the shared fields of a file that lists each layer's KV heads, with 0 for a recurrent layer."""
    key = "attention.head_count_kv"
    by_layer = settings.require(key, list)
    counts = set(by_layer) - {0}
    if len(counts) > 1:
        raise settings.unsupported(key, "the layers that attend should all have the same number")
    settings.assume(attending_kv_heads=counts.pop() if counts else 1)
    settings.alias(**{key: "attending_kv_heads"})
    return decoder_fields(settings, model_type) | {"layer_types": [FULL if count else recurrent for count in by_layer]}


def _inner_size_over(settings: Config, divisor: int) -> int:
    quotient, left_over = divmod(settings.require("ssm.inner_size", int), divisor)
    if left_over:
        raise settings.unsupported("ssm.inner_size", f"it should be a multiple of {divisor}")
    return quotient


def _restore_shapes(tensors: Tensors) -> None:
    """Give the small tensors back the shapes that they have in a checkpoint, and `dt_bias` its one-part name."""
    for name, tensor in list(tensors.items()):
        size = math.prod(tensor.shape)
        if name.endswith((".ssm_conv1d.weight", ".shortconv.conv.weight")):
            tensors[name] = replace(tensor, shape=(tensor.shape[0], 1, size // tensor.shape[0]))
        elif name.endswith((".ssm_a", ".ssm_d", ".ssm_norm.weight")):
            tensors[name] = replace(tensor, shape=(size,))
        elif name.endswith(f".{SHARED_GATE}.weight"):
            tensors[name] = replace(tensor, shape=(1, size))
        elif name.endswith(".ssm_dt.bias"):
            tensors[name.removesuffix(".bias")] = tensors.pop(name)


def _has(tensors: Tensors, ending: str) -> bool:
    return any(name.endswith(f".{ending}") for name in tensors)


def _within(module: str, **names: str) -> dict[str, str]:
    return {theirs: f"{module}.{ours}" for theirs, ours in names.items()}


_SCAN = {"ssm_conv1d": "conv1d", "ssm_dt": "dt_bias", "ssm_a": "A", "ssm_norm": "norm", "ssm_out": "out_proj"}
_QWEN_MODULES = {
    "post_attention_norm": "post_attention_layernorm",
    **_within("linear_attn", **_SCAN, attn_qkv="in_proj_qkv", attn_gate="in_proj_z", ssm_in="in_proj_qkvz"),
    **_within("linear_attn", ssm_alpha="in_proj_a", ssm_beta="in_proj_b", ssm_ba="in_proj_ba"),
}
_LFM2_MODULES = {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "shortconv": "conv",
    **_within("self_attn", attn_output="out_proj", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm"),
    **_within("feed_forward", ffn_gate="w1", ffn_up="w3", ffn_down="w2"),
}
_GRANITE_MODULES = _within("mamba", **_SCAN, ssm_in="in_proj", ssm_d="D")

HYBRIDS = {
    "qwen35": Architecture(partial(_qwen, model_type="qwen3_5_text"), _QWEN_MODULES, adapt=_adapt_qwen3_5),
    "qwen35moe": Architecture(
        partial(_qwen_with_experts, model_type="qwen3_5_moe_text"), _QWEN_MODULES, adapt=_adapt_qwen3_5
    ),
    "qwen3next": Architecture(
        partial(_qwen_with_experts, model_type="qwen3_next"), _QWEN_MODULES, adapt=_adapt_qwen3_next
    ),
    "lfm2": Architecture(partial(_lfm2, model_type="lfm2"), _LFM2_MODULES),
    "lfm2moe": Architecture(_lfm2_moe, _LFM2_MODULES),
    "granitehybrid": Architecture(granite_4, _GRANITE_MODULES, interleaved=True, adapt=adapt_granite),
}
