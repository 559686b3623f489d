"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a window that is usually switched off."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, ignore_window, read_decoder, read_window

ARCHITECTURES = {"qwen2": "Qwen2ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    decoder = read_decoder(config).with_attention(qkv_bias=True)
    if not config.get("use_sliding_window", False):
        ignore_window(config)
        return decoder
    first = config.count("max_window_layers", 28)
    return decoder.with_window(read_window(config, lambda layer: layer >= first))
