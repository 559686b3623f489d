"""Ministral 3: Mistral with YaRN, and queries that grow each time the sequence passes its original length."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder, read_window
from precast.compiler.frontend.checkpoint.rope import ORIGINAL, QueryScaling, Rope, rope_from, rope_settings

ARCHITECTURES = {"ministral3": "Ministral3ForCausalLM"}

BETA = "llama_4_scaling_beta"
DEFAULT_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, BETA: 0.1},
}


def describe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=8, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5)
    if not config.optional("rope_scaling", dict):
        config.assume(rope_parameters=DEFAULT_ROPE)
    decoder = read_decoder(config, _read_rope).with_window(read_window(config))
    settings = rope_settings(config)
    settings.unset_zeros(BETA)
    if beta := settings.optional(BETA, float):
        return decoder.with_attention(query_scaling=QueryScaling(beta, settings.require(ORIGINAL, int)))
    return decoder


def _read_rope(config: Config, head_dim: int, context: int) -> Rope:
    settings = rope_settings(config)
    settings.ignore(BETA, "max_position_embeddings")
    return rope_from(settings, head_dim, context)
