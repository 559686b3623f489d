"""Gemma 3: Gemma 2 with normalized queries and keys, and a second RoPE for the layers that have a window."""

from dataclasses import replace
from functools import partial

from precast.compiler.frontend.checkpoint.attention import Attention
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, SLIDING, TEXT_PART, Decoder, read_decoder, read_window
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
    head_dim = decoder.blocks(Attention)[0].head_dim
    window_rope = _read_rope(SLIDING, config, head_dim, config.get("max_position_embeddings", 2048))
    decoder = gemma2.as_gemma(decoder, config).with_attention(qk_norm="each_head")
    decoder = decoder.with_window(read_window(config, lambda layer: (layer + 1) % period > 0), rope=window_rope)
    return replace(decoder, context=min(decoder.context, window_rope.context, key=lambda limits: limits.longest))


def _read_rope(kind: str, config: Config, head_dim: int, context: int) -> Rope:
    """Read the RoPE of one kind of layer. In transformers 4, `rope_scaling` is for the layers with no window."""
    by_kind = Config(config.get("rope_parameters", {}), "config.json's rope_parameters")
    by_kind.ignore(FULL, SLIDING, "rope_type", "rope_theta")  # transformers may save the last two, and reads neither
    if unread := by_kind.unread():
        raise by_kind.unsupported(unread[0], f"Gemma 3 has its settings under {FULL} and {SLIDING}")
    if kind == FULL:
        fields = {
            "rope_theta": config.get("rope_theta", 1e6),
            **by_kind.get(kind, {}),
            **config.get("rope_scaling", {}),
        }
    else:
        fields = {"rope_theta": config.get("rope_local_base_freq", 1e4), **by_kind.get(kind, {})}
    return rope_from(Config(fields, f"config.json's rope for {kind}"), head_dim, context)
