"""Gemma 3: Gemma 2 with normalized queries and keys, and a second RoPE for the layers that have a window."""

from dataclasses import replace
from functools import partial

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
from precast.compiler.frontend.checkpoint.rope import Rope, rope_from

ARCHITECTURES = {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"}


def describe(config: Config) -> Decoder:
    if config.optional("text_config", dict):
        config.ignore("vision_config", "mm_tokens_per_image", "tie_word_embeddings")
        # transformers' class for these does not cap the logits, whatever the text config says.
        return replace(describe(config.section("text_config")), text_part=TEXT_PART, logit_softcap=None)
    config.assume(vocab_size=262208, max_position_embeddings=131072)
    config.ignore("model_type", "_sliding_window_pattern")
    gemma2.assume_sizes(config)
    decoder = read_decoder(config, partial(_read_rope, FULL))
    period = config.get("sliding_window_pattern", 6)
    decoder = gemma2.as_gemma(decoder, config).with_attention(qk_norm="each_head")
    window = read_window(config, lambda layer: (layer + 1) % period > 0)
    return decoder.with_window_rope(window, config, partial(_read_rope, SLIDING))


def _read_rope(kind: str, config: Config, head_dim: int, context: int) -> Rope:
    theta = config.get("rope_theta", 1e6) if kind == FULL else config.get("rope_local_base_freq", 1e4)
    return rope_from(rope_settings_of(kind, config, theta), head_dim, context)
