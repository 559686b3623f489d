"""Gemma 3: Gemma 2 with normalized queries and keys, and a second RoPE for the layers that have a window."""

from dataclasses import replace
from functools import partial

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, SLIDING, Decoder, read_decoder, read_window
from precast.compiler.frontend.checkpoint.families import gemma2
from precast.compiler.frontend.checkpoint.rope import Rope, rope_from

ARCHITECTURES = {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"}

TEXT_PART = {"language_model.": "", "model.language_model.": "model.", "lm_head.": "lm_head."}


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
    window_rope = _read_rope(SLIDING, config, decoder.head_dim, config.get("max_position_embeddings", 2048))
    return replace(
        gemma2.as_gemma(decoder, config),
        context=min(decoder.context, window_rope.context, key=lambda limits: limits.longest),
        qk_norm=True,
        window=read_window(config, lambda layer: (layer + 1) % period > 0),
        window_rope=window_rope,
    )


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
