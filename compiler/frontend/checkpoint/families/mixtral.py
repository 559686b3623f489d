"""Mixtral: Mistral with a mixture of experts."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder, read_window
from precast.compiler.frontend.checkpoint.moe import read_moe

ARCHITECTURES = {"mixtral": "MixtralForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6)
    decoder = read_decoder(config)
    return decoder.with_window(read_window(config)).with_moe(read_moe(config, decoder.intermediate_size))
