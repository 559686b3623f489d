"""The parts of a GGUF file's metadata that most architectures share, as the fields of a config.json."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, SLIDING, Decoder
from precast.compiler.frontend.gguf.tensor import GgufTensor

Fields = dict[str, Any]
Tensors = dict[str, GgufTensor]


@dataclass(frozen=True)
class Architecture:
    """`describe` gives the fields of config.json, and undoes in the tensors what only this architecture has."""

    describe: Callable[[Config, Tensors], Fields]
    modules: Mapping[str, str] = field(default_factory=dict)  # where their names differ from `MODULES`
    interleaved: bool = False  # q and k have each pair that rope turns side by side
    norm_offset: float = 0
    adapt: Callable[[Decoder, Tensors], Decoder] | None = None  # to a layout that the tensors keep


def decoder_fields(settings: Config, model_type: str, *, partial_rope: bool = False) -> Fields:
    """Return the fields that every Llama-like config has."""
    hidden_size = settings.require("embedding_length", int)
    heads = settings.require("attention.head_count", int)
    head_dim = settings.get("attention.key_length", hidden_size // heads)
    for key in ("attention.value_length", *(() if partial_rope else ("rope.dimension_count",))):
        if settings.get(key, head_dim) != head_dim:
            raise settings.unsupported(key, f"it must be the size of a head, {head_dim}")
    return {
        "model_type": model_type,
        "hidden_size": hidden_size,
        "intermediate_size": settings.require("feed_forward_length", int),
        "num_hidden_layers": settings.require("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.require("context_length", int),
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon", float),
        "rope_theta": settings.get("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(settings),
    }


def _rope_scaling(settings: Config) -> Fields | None:
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 1.0))  # the second is the old name
    if (kind := settings.get("rope.scaling.type", "linear")) not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type")
    # llama.cpp reads neither. The first may hold a config's attn_factor, which transformers ignores too.
    settings.ignore("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor")
    if kind == "none" or factor == 1:
        return None
    yarn = {
        "original_max_position_embeddings": settings.optional("rope.scaling.original_context_length", int),
        "beta_fast": settings.optional("rope.scaling.yarn_beta_fast", float),
        "beta_slow": settings.optional("rope.scaling.yarn_beta_slow", float),
    }
    return {"rope_type": kind, "factor": factor, **(yarn if kind == "yarn" else {})}


def window_fields(settings: Config) -> Fields:
    """Return the sliding window, and which layers have it if the file lists them."""
    pattern = settings.optional("attention.sliding_window_pattern", list)
    return {
        "sliding_window": settings.optional("attention.sliding_window", int),
        "layer_types": pattern and [SLIDING if slides else FULL for slides in pattern],
    }


def granite_fields(settings: Config, head_dim: int) -> Fields:
    """Return Granite's four multipliers."""
    return {
        "attention_multiplier": settings.get("attention.scale", head_dim**-0.5),
        "embedding_multiplier": settings.get("embedding_scale", 1.0),
        "residual_multiplier": settings.get("residual_scale", 1.0),
        "logits_scaling": settings.get("logit_scale", 1.0),
    }


def bias_fields(tensors: Tensors) -> Fields:
    """Return which projections have a bias, which only the tensors show."""
    return {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def expert_fields(settings: Config, tensors: Tensors) -> Fields:
    """Return the MoE's fields, and split each tensor that stacks all the experts into one for each."""
    experts = settings.require("expert_count", int)
    for name in [name for name in tensors if re.fullmatch(r"blk\.\d+\.\w+_exps\.weight", name)]:
        if tensors[name].shape[0] != experts:
            raise settings.unsupported("expert_count", f"{name} holds {tensors[name].shape[0]:,} experts")
        layer, stack, _ = name.rsplit(".", 2)
        tensors |= {f"{layer}.experts.{i}.{stack}.weight": x for i, x in enumerate(tensors.pop(name).unstack())}
    return {
        "num_local_experts": experts,
        "num_experts_per_tok": settings.require("expert_used_count", int),
    }
