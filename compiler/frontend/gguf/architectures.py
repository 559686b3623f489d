"""Undo what llama.cpp's converter did to each architecture: its config, its tensors' names and their order."""

import re
from dataclasses import replace

from gguf import GGMLQuantizationType

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import SLIDING
from precast.compiler.frontend.gguf.deepseek import DEEPSEEK2
from precast.compiler.frontend.gguf.experts import EXPERT_MODULES
from precast.compiler.frontend.gguf.fields import (
    Architecture,
    Fields,
    Tensors,
    bias_fields,
    decoder_fields,
    expert_fields,
    granite_fields,
    window_fields,
)
from precast.compiler.frontend.gguf.gemma4 import GEMMA4
from precast.compiler.frontend.gguf.gpt_oss import GPT_OSS
from precast.compiler.frontend.gguf.header import Header
from precast.compiler.frontend.gguf.hybrids import HYBRIDS, adapt_granite, granite_4
from precast.compiler.frontend.gguf.tensor import GgufTensor
from precast.runtime.errors import ModelError

EMBEDDING = "token_embd.weight"
ROPE_DIVISORS = "rope_freqs.weight"  # one for each frequency, which is how Llama 3's scaling is kept
HARMLESS = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length")
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **EXPERT_MODULES,
}


def as_checkpoint(header: Header) -> tuple[Fields, Tensors]:
    """Return the config and the tensors that transformers would have."""
    name = header.metadata.get("general.architecture")
    tensors = dict(header.tensors)
    if (kind := header.metadata.get("general.type", "model")) != "model" or not tensors:
        what = f"a GGUF file of the type '{kind}'" if tensors else "a GGUF file with no weights"
        raise ModelError(f"{header.path} is {what}. Name the file that holds the whole language model.")
    if (architecture := ARCHITECTURES.get(str(name))) is None:
        raise ModelError(
            f"{header.path} has the architecture '{name}'. Those read from GGUF are {', '.join(ARCHITECTURES)}."
        )
    if EMBEDDING not in tensors:
        raise ModelError(f"{header.path} has no tensor {EMBEDDING}. Download it again.")
    own = {key.removeprefix(f"{name}."): x for key, x in header.metadata.items() if key.startswith(f"{name}.")}
    settings = Config({key: x for key, x in own.items() if x is False or x != 0}, str(header.path))  # 0 is "none"
    config = {"vocab_size": tensors[EMBEDDING].shape[0], "tie_word_embeddings": "output.weight" not in tensors}
    config |= architecture.describe(settings, tensors)
    _take_tensor_scales(tensors)
    if not settings.get("attention.causal", True):
        raise settings.unsupported("attention.causal", "only a causal model generates text")
    if unread := [key for key in settings.unread() if key not in HARMLESS]:
        raise settings.unsupported(unread[0])
    return config, {_rename(key, architecture): _restore(key, x, architecture, config) for key, x in tensors.items()}


def _take_tensor_scales(tensors: Tensors) -> None:
    """Move each NVFP4 matrix's scale into it, and drop its scale for activations. Experts share one such tensor."""
    taken = set()
    for name, tensor in tensors.items():
        if tensor.type != GGMLQuantizationType.NVFP4:
            continue
        layer, expert, rest = (*re.split(r"\.experts\.(\d+)", name.removesuffix(".weight")), "", "")[:3]
        scale = f"{layer}{rest}.scale"
        taken |= {scale, f"{layer}{rest}.input_scale"}
        if scale in tensors:
            values = tensors[scale].read().ravel()
            if len(values) <= int(expert) if expert else len(values) != 1:
                raise ModelError(f"{scale} in {tensor.path} has {len(values)} numbers. Download it again.")
            tensors[name] = replace(tensor, tensor_scale=float(values[int(expert or 0)]))
    for name in taken.intersection(tensors):
        del tensors[name]


def _rename(name: str, architecture: Architecture) -> str:
    modules = {**MODULES, **architecture.modules}
    return ".".join(modules.get(part, part) for part in name.split("."))


def _restore(name: str, tensor: GgufTensor, architecture: Architecture, config: Fields) -> GgufTensor:
    if architecture.interleaved and re.search(r"\.attn_[qk]\.", name):
        return replace(tensor, interleaved_head=config["head_dim"])
    return replace(tensor, added=architecture.norm_offset) if name.endswith("norm.weight") else tensor


def _llama(settings: Config, tensors: Tensors) -> Fields:
    if settings.optional("expert_count", int):
        return decoder_fields(settings, "mixtral") | expert_fields(settings, tensors)
    return decoder_fields(settings, "llama") | bias_fields(tensors)


def _granite(settings: Config, tensors: Tensors) -> Fields:
    if settings.optional("ssm.inner_size", int):
        return granite_4(settings, tensors)
    if not settings.get("rope.scaling.finetuned", True):
        raise settings.unsupported("rope.scaling.finetuned", "a Granite without rope is not implemented")
    fields = decoder_fields(settings, "granite") | bias_fields(tensors)
    return fields | granite_fields(settings, fields["head_dim"])


def _granite_moe(settings: Config, tensors: Tensors) -> Fields:
    if settings.optional("ssm.inner_size", int):
        return granite_4(settings, tensors)
    return _granite(settings, tensors) | expert_fields(settings, tensors) | {"model_type": "granitemoe"}


def _qwen2(settings: Config, tensors: Tensors) -> Fields:
    return decoder_fields(settings, "qwen2")


def _qwen3(settings: Config, tensors: Tensors) -> Fields:
    return decoder_fields(settings, "qwen3") | bias_fields(tensors)


def _qwen3_moe(settings: Config, tensors: Tensors) -> Fields:
    own = {"moe_intermediate_size": settings.require("expert_feed_forward_length", int), "norm_topk_prob": True}
    return decoder_fields(settings, "qwen3_moe") | bias_fields(tensors) | expert_fields(settings, tensors) | own


def _smollm3(settings: Config, tensors: Tensors) -> Fields:
    """Return SmolLM3's fields. A file does not list the layers that have no RoPE, so they are every fourth."""
    return decoder_fields(settings, "smollm3") | bias_fields(tensors)


def _mistral3(settings: Config, tensors: Tensors) -> Fields:
    fields = decoder_fields(settings, "ministral3")
    rope = (fields.pop("rope_scaling") or {}) | {"rope_theta": fields["rope_theta"]}
    if mscale_all_dim := settings.optional("rope.scaling.yarn_log_multiplier", float):
        rope |= {"mscale": 1.0, "mscale_all_dim": mscale_all_dim}
    if beta := settings.optional("attention.temperature_scale", float):
        original = settings.require("rope.scaling.original_context_length", int)
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return fields | {"rope_parameters": rope}


def _olmo(settings: Config, tensors: Tensors) -> Fields:
    """Return Olmo 3's fields. OLMo 2 has the same arithmetic, with no window."""
    fields = decoder_fields(settings, "olmo3") | window_fields(settings)
    theta = settings.get("rope.freq_base_swa", fields["rope_theta"])
    return fields | {"rope_parameters": {SLIDING: {"rope_theta": theta}}}


def _gemma(settings: Config, model_type: str, layers_of_27b: int) -> Fields:
    """Return Gemma's fields. A file omits the 27B models' scale of attention, so they are known by their depth."""
    fields = decoder_fields(settings, model_type)
    is_27b = fields["num_hidden_layers"] == layers_of_27b
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
    cap = settings.optional("final_logit_softcapping", float)
    return fields | {"query_pre_attn_scalar": scalar, "final_logit_softcapping": cap}


def _gemma2(settings: Config, tensors: Tensors) -> Fields:
    return _gemma(settings, "gemma2", layers_of_27b=46) | {
        "sliding_window": settings.get("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", 50.0),
    }


def _gemma3(settings: Config, tensors: Tensors) -> Fields:
    return _gemma(settings, "gemma3_text", layers_of_27b=62) | {
        "sliding_window": settings.optional("attention.sliding_window", int),
        "rope_local_base_freq": settings.get("rope.freq_base_swa", 10000.0),
    }


def _phi3(settings: Config, tensors: Tensors) -> Fields:
    fields = decoder_fields(settings, "phi3", partial_rope=True)
    factors: dict[str, list[float]] = {
        f"{length}_factor": tensor.read().tolist() if tensor.nbytes <= 4 * fields["head_dim"] else []
        for length in ("long", "short")
        if (tensor := tensors.pop(f"rope_factors_{length}.weight", None))
    }
    if factors:
        attention_factor = settings.get("rope.scaling.attn_factor", 1.0)
        fields["rope_scaling"] = {"rope_type": "longrope", "attention_factor": attention_factor, **factors}
    return fields | {
        "partial_rotary_factor": settings.get("rope.dimension_count", fields["head_dim"]) / fields["head_dim"],
        "original_max_position_embeddings": settings.optional("rope.scaling.original_context_length", int),
        "sliding_window": settings.optional("attention.sliding_window", int),
    }


def _gpt2(settings: Config, tensors: Tensors) -> Fields:
    for name, tensor in tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            tensors[name] = tensor.by_input()
    return {
        "model_type": "gpt2",
        "n_embd": settings.require("embedding_length", int),
        "n_inner": settings.require("feed_forward_length", int),
        "n_layer": settings.require("block_count", int),
        "n_head": settings.require("attention.head_count", int),
        "n_positions": settings.require("context_length", int),
        "layer_norm_epsilon": settings.require("attention.layer_norm_epsilon", float),
    }


_GEMMA_MODULES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT2_MODULES = {
    **{"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "blk": "h"},
    **{"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"},
    **{"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
}
ARCHITECTURES = {
    "llama": Architecture(_llama, interleaved=True),
    "granite": Architecture(_granite, interleaved=True, adapt=adapt_granite),
    "deepseek2": DEEPSEEK2,
    "gpt-oss": GPT_OSS,
    "granitemoe": Architecture(_granite_moe, interleaved=True),
    "qwen2": Architecture(_qwen2),
    "qwen3": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3_moe),
    "gemma2": Architecture(_gemma2, _GEMMA_MODULES, norm_offset=1),
    "gemma3": Architecture(_gemma3, _GEMMA_MODULES, norm_offset=1),
    "smollm3": Architecture(_smollm3, interleaved=True),
    "mistral3": Architecture(_mistral3, interleaved=True),
    "olmo2": Architecture(_olmo, _GEMMA_MODULES),
    "gemma4": GEMMA4,
    "phi3": Architecture(_phi3, {"ffn_up": "mlp.gate_up_proj"}),
    "gpt2": Architecture(_gpt2, _GPT2_MODULES),
    **HYBRIDS,
}
