"""Gemma 4: head sizes by layer, layers that read an earlier one's KV cache, per-layer embeddings, and experts."""

from dataclasses import replace
from typing import Any

from precast.compiler.frontend.checkpoint.attention import Attention
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import (
    FULL,
    SLIDING,
    TEXT_PART,
    Decoder,
    read_decoder,
    read_window,
    rope_settings_of,
)
from precast.compiler.frontend.checkpoint.families import gemma2
from precast.compiler.frontend.checkpoint.gemma4_blocks import Gemma4Decoder, MlpBesideExperts
from precast.compiler.frontend.checkpoint.layer import Norms
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.moe import MoE
from precast.compiler.frontend.checkpoint.rope import Rope, rope_from

ARCHITECTURES = {
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
}

DEFAULT_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
EXPERT_FIELDS = ("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")


def describe(config: Config) -> Decoder:
    unified = config.require("model_type", str).startswith("gemma4_unified")
    if not config.optional("text_config", dict):
        return _describe_text(config, unified=unified)
    config.ignore("vision_config", "audio_config", "vision_soft_tokens_per_image")
    decoder = _describe_text(config.section("text_config"), unified=unified)
    tied = config.get("tie_word_embeddings", True) or decoder.tie_word_embeddings  # a head that is stored still wins
    return replace(decoder, text_part=TEXT_PART, tie_word_embeddings=tied)


def _describe_text(config: Config, *, unified: bool) -> Decoder:
    config.assume(sliding_window=1024 if unified else 512, max_position_embeddings=262144 if unified else 131072)
    config.assume(vocab_size=262144, rope_parameters=DEFAULT_ROPES)
    gemma2.assume_sizes(config)
    config.ignore("model_type")
    if config.get("use_bidirectional_attention", "vision") != "vision":
        raise config.unsupported("use_bidirectional_attention", "only a causal model generates text")
    decoder = gemma2.with_gemma_blocks(read_decoder(config, _read_sliding_rope), config)
    decoder = decoder.with_attention(qk_norm="each_head", value_norm=True, scale=1.0)
    decoder = _with_shared_kv(_with_layer_types(decoder, config), config)
    per_layer_size = config.count("hidden_size_per_layer_input", 0 if unified else 256)
    if config.get("vocab_size_per_layer_input", decoder.vocab_size) != decoder.vocab_size and per_layer_size:
        raise config.unsupported("vocab_size_per_layer_input", f"it must be the vocab_size, {decoder.vocab_size}")
    config.ignore(*EXPERT_FIELDS)
    if config.get("enable_moe_block", False):
        decoder = _with_experts(decoder, config)
    return Gemma4Decoder(**vars(decoder), per_layer_size=per_layer_size)


def _read_sliding_rope(config: Config, head_dim: int, context: int) -> Rope:
    return _read_rope(SLIDING, config, head_dim, context)


def _read_rope(kind: str, config: Config, head_dim: int, context: int) -> Rope:
    """Read one kind of layer's RoPE. A `proportional` one has a whole head's frequencies, with the slowest zeroed."""
    settings = rope_settings_of(kind, config, None)
    if settings.optional("rope_type", str) != "proportional":
        return rope_from(settings, head_dim, context)
    settings.assume(factor=1.0)
    if (share := settings.get("partial_rotary_factor", 1.0)) > 1:
        raise settings.unsupported("partial_rotary_factor", "it should be at most 1")
    rope = rope_from(settings, head_dim, context, {"proportional": "linear"})
    pairs = int(share * head_dim // 2)
    return replace(rope, frequencies=rope.frequencies[:pairs] + (0.0,) * (head_dim // 2 - pairs))


def _with_layer_types(decoder: Decoder, config: Config) -> Decoder:
    """Give the sliding layers their window, and the others their own heads and RoPE. The last never slides."""
    window = read_window(config, lambda layer: (layer + 1) % 6 > 0)
    sliding = window.layers - {decoder.num_layers - 1} if window else frozenset()
    full = [layer for layer in range(decoder.num_layers) if layer not in sliding]
    keys_as_values = config.get("attention_k_eq_v", False)
    usual = decoder.blocks(Attention)[0]
    sizes = _read_full_sizes(config, full, keys_as_values=keys_as_values)
    head_dim = sizes.get("head_dim", usual.head_dim)
    num_kv_heads = sizes.get("num_key_value_heads", usual.num_kv_heads)
    if head_dim % 2:
        raise sizes.unsupported("head_dim", "a head needs an even number of features")
    if usual.num_heads % num_kv_heads:
        raise sizes.unsupported("num_key_value_heads", f"it must divide the {usual.num_heads} attention heads")
    if unread := sizes.unread():
        raise sizes.unsupported(unread[0])
    rope = _read_rope(FULL, config, head_dim, config.require("max_position_embeddings", int))
    decoder = decoder.with_attention(sliding, window=window and window.size).with_attention(
        full, head_dim=head_dim, num_kv_heads=num_kv_heads, rope=rope, keys_as_values=keys_as_values
    )
    return replace(decoder, context=min(decoder.context, rope.context, key=lambda limits: limits.longest))


def _read_full_sizes(config: Config, full: list[int], *, keys_as_values: bool) -> Config:
    """Return the fields that differ in the layers with no window, from either of the spellings that configs have."""
    sizes: dict[str, Any] = {"head_dim": config.get("global_head_dim", 512)}
    if (num_kv_heads := config.optional("num_global_key_value_heads", int)) and keys_as_values:
        sizes["num_key_value_heads"] = num_kv_heads
    if (by_layer := config.optional("per_layer_config", dict)) is not None:
        listed = {int(key) if str(key).isdecimal() else -1: fields for key, fields in by_layer.items() if fields}
        sizes = listed.get(full[0], {})
        if not isinstance(sizes, dict) or listed != (dict.fromkeys(full, sizes) if sizes else {}):
            raise config.unsupported("per_layer_config", f"it may only change all the {FULL} layers alike")
    return Config(sizes, f"config.json's {FULL} layers")


def _with_shared_kv(decoder: Decoder, config: Config) -> Decoder:
    """Have each of the last layers read the cache of the last layer of its type that has one."""
    first = decoder.num_layers - config.count("num_kv_shared_layers", 0)
    attentions = decoder.blocks(Attention)
    owners = {attention.window: layer for layer, attention in enumerate(attentions[: max(first, 0)])}
    if any(attention.window not in owners for attention in attentions):
        raise config.unsupported("num_kv_shared_layers", "the layers before those must include one of each type")
    shared = range(first, decoder.num_layers)
    for window, owner in owners.items():
        decoder = decoder.with_attention([i for i in shared if attentions[i].window == window], kv_from=owner)
    if config.get("use_double_wide_mlp", False):
        return decoder.with_blocks(Mlp, shared, intermediate_size=2 * decoder.intermediate_size)
    return decoder


def _with_experts(decoder: Decoder, config: Config) -> Decoder:
    num_experts = config.require("num_experts", int)
    if (top_k := config.require("top_k_experts", int)) > num_experts:
        raise config.unsupported("top_k_experts", f"there are only {num_experts} experts")
    size = config.optional("expert_intermediate_size", int) or config.require("moe_intermediate_size", int)
    moe = MoE(
        num_experts=num_experts,
        top_k=top_k,
        intermediate_size=size,
        expert_scales="router.per_expert_scale",
        module="",
        router="router.proj",
        matrices=("gate_proj", "up_proj", "down_proj"),
    )
    for layer, mlp in enumerate(decoder.blocks(Mlp)):
        decoder = decoder.with_layers([layer], feed_forward=MlpBesideExperts(mlp=mlp, moe=moe))
    return decoder.with_layers(feed_forward_norms=Norms(None, "post_feedforward_layernorm"))
