"""Gemma 4 in a GGUF file, where sizes that vary are lists with an entry for each layer."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, SLIDING
from precast.compiler.frontend.gguf.fields import Architecture, Fields, Tensors, expert_fields, window_fields

MODULES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "experts": "experts",
    **{f"ffn_{part}_exps": f"{part}_proj" for part in ("gate", "up", "down")},
}
VECTORS = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
"""The tensors that are no module's `weight` in a checkpoint."""


def _describe(settings: Config, tensors: Tensors) -> Fields:
    num_layers = settings.require("block_count", int)
    window = window_fields(settings)
    if len(kinds := window["layer_types"] or []) != num_layers or kinds[-1] != FULL:
        raise settings.unsupported("attention.sliding_window_pattern", "it should list each layer, and end with false")
    kv_heads = settings.for_each_layer("attention.head_count_kv", num_layers)
    if len(set(zip(kinds, kv_heads, strict=True))) != len(set(kinds)):
        raise settings.unsupported("attention.head_count_kv", "layers of one type should have the same number")
    kv_heads_of = dict(zip(kinds, kv_heads, strict=True))
    full_sizes = {"head_dim": _head_dim(settings, ""), "num_key_value_heads": kv_heads_of[FULL]}
    mlp_sizes = settings.for_each_layer("feed_forward_length", num_layers)
    for name in list(tensors):
        *layer, vector = name.split(".", 2)
        if vector in VECTORS:
            tensors[".".join([*layer, VECTORS[vector]])] = tensors.pop(name)
    # The frequencies that a full layer does not rotate by are slowed to nothing by the file's divisors.
    if "rope_freqs.weight" not in tensors:
        raise settings.unsupported("rope.dimension_count", "the file also needs the tensor rope_freqs.weight")
    thetas = {FULL: settings.get("rope.freq_base", 1e6), SLIDING: settings.get("rope.freq_base_swa", 1e4)}
    if settings.get("rope.scaling.type", "none") != "none":
        raise settings.unsupported("rope.scaling.type")
    settings.ignore("expert_feed_forward_length")  # a file without experts may have it too
    return {
        **window,
        **(_experts(settings, tensors) if settings.optional("expert_count", int) else {}),
        "model_type": "gemma4_text",
        "hidden_size": settings.require("embedding_length", int),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "num_hidden_layers": num_layers,
        "num_attention_heads": settings.require("attention.head_count", int),
        "num_key_value_heads": kv_heads[0],
        "head_dim": _head_dim(settings, "_swa"),
        "per_layer_config": {str(layer): full_sizes for layer, kind in enumerate(kinds) if kind == FULL},
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "max_position_embeddings": settings.require("context_length", int),
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon", float),
        "final_logit_softcapping": settings.optional("final_logit_softcapping", float),
        "rope_parameters": {kind: {"rope_theta": theta} for kind, theta in thetas.items()},
    }


def _head_dim(settings: Config, suffix: str) -> int:
    head_dim = settings.require(f"attention.key_length{suffix}", int)
    for key in (f"attention.value_length{suffix}", f"rope.dimension_count{suffix}"):
        if settings.get(key, head_dim) != head_dim:
            raise settings.unsupported(key, f"it must be the size of a head, {head_dim}")
    return head_dim


def _experts(settings: Config, tensors: Tensors) -> Fields:
    """Return the MoE's fields, and cut each expert's tensor that holds both its gate and its up in two."""
    fields = expert_fields(settings, tensors)
    for name in [name for name in tensors if "ffn_gate_up_exps" in name and len(tensors[name].shape) == 2]:
        both = tensors.pop(name)
        halves = replace(both, shape=(2, both.shape[0] // 2, both.shape[1])).unstack()
        tensors |= {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
    return {
        "enable_moe_block": True,
        "num_experts": fields["num_local_experts"],
        "top_k_experts": fields["num_experts_per_tok"],
        "moe_intermediate_size": settings.require("expert_feed_forward_length", int),
    }


GEMMA4 = Architecture(_describe, MODULES)
