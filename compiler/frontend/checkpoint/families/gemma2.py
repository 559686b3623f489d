"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder, read_window
from precast.compiler.frontend.checkpoint.description import read_activation

ARCHITECTURES = {"gemma2": "Gemma2ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(attn_logit_softcapping=50.0, final_logit_softcapping=30.0, max_position_embeddings=8192)
    assume_sizes(config)
    return replace(
        as_gemma(read_decoder(config), config),
        window=read_window(config, lambda layer: layer % 2 == 0),
        attention_softcap=config.optional("attn_logit_softcapping", float),
    )


def assume_sizes(config: Config) -> None:
    """Set the defaults that Gemma 2 and 3 share."""
    config.assume(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    config.assume(sliding_window=4096, tie_word_embeddings=True)
    config.ignore("cache_implementation", "sliding_window_size")


def as_gemma(decoder: Decoder, config: Config) -> Decoder:
    """Return the decoder with the arithmetic that Gemma 2 and 3 share."""
    return replace(
        decoder,
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        attention_bias=config.get("attention_bias", False),
        post_norms=True,
        norm_offset=1.0,
        attention_scale=config.get("query_pre_attn_scalar", 256.0) ** -0.5,
        logit_softcap=config.optional("final_logit_softcapping", float),
        embedding_scale=decoder.hidden_size**0.5,
    )
