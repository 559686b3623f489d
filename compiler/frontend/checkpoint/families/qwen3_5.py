"""The text part of Qwen3.5: Qwen3-Next's mixers, with an MLP."""

from collections.abc import Callable
from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import qwen3_next

ARCHITECTURES = {"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5": "Qwen3_5ForConditionalGeneration"}

TEXT_PART = {
    "model.language_model.": "model.",
    **{prefix: prefix for prefix in ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")},
}
"""Where the decoder is kept. A checkpoint of the text part alone may have either spelling."""


def describe(config: Config) -> Decoder:
    return text_part(config, _describe_text)


def text_part(config: Config, describe_text: Callable[[Config], Decoder]) -> Decoder:
    """Describe the decoder, whether the config is the whole model's or only the text part's."""
    text = config.section("text_config") if config.optional("text_config", dict) else config
    config.ignore("vision_config")
    text.ignore("model_type", "mlp_only_layers")  # transformers does not read the second
    decoder = describe_text(text)
    tied = config.get("tie_word_embeddings", False) or decoder.tie_word_embeddings  # a head that is stored still wins
    return replace(decoder, text_part=TEXT_PART, tie_word_embeddings=tied)


def _describe_text(config: Config) -> Decoder:
    config.assume(num_key_value_heads=4, vocab_size=248320)
    return qwen3_next.read_hybrid(config)
