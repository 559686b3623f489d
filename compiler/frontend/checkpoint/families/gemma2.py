"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder, read_window
from precast.compiler.frontend.checkpoint.description import read_activation
from precast.compiler.frontend.checkpoint.layer import Norms

ARCHITECTURES = {"gemma2": "Gemma2ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(attn_logit_softcapping=50.0, final_logit_softcapping=30.0, max_position_embeddings=8192)
    assume_sizes(config)
    decoder = as_gemma(read_decoder(config), config).with_window(read_window(config, lambda layer: layer % 2 == 0))
    return decoder.with_attention(softcap=config.optional("attn_logit_softcapping", float))


def assume_sizes(config: Config) -> None:
    """Set the defaults that Gemma 2 and 3 share."""
    config.assume(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    config.assume(sliding_window=4096, tie_word_embeddings=True)
    config.ignore("cache_implementation", "sliding_window_size")


def as_gemma(decoder: Decoder, config: Config) -> Decoder:
    """Return the decoder with the arithmetic that Gemma 2 and 3 share."""
    decoder = decoder.with_attention(scale=config.get("query_pre_attn_scalar", 256.0) ** -0.5)
    return replace(with_gemma_blocks(decoder, config), norm_offset=1.0)


def with_gemma_blocks(decoder: Decoder, config: Config) -> Decoder:
    """Return the decoder with the norms, activation, embedding scale and logit cap of every Gemma since the second."""
    decoder = decoder.with_attention_bias(config).with_layers(
        mixer_norms=Norms("input_layernorm", "post_attention_layernorm"),
        feed_forward_norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
    return replace(
        decoder,
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        logit_softcap=config.optional("final_logit_softcapping", float),
        embedding_scale=decoder.hidden_size**0.5,
    )
