"""Mistral: Llama with a sliding window, in every layer or in those that `layer_types` lists."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder, read_window

ARCHITECTURES = {"mistral": "MistralForCausalLM", "ministral": "MinistralForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return read_decoder(config).with_window(read_window(config, lambda layer: True))
