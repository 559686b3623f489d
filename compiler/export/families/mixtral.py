"""Mixtral: Mistral with a mixture of experts."""

from dataclasses import replace

from precast.compiler.export.config import Config
from precast.compiler.export.decoder import Decoder
from precast.compiler.export.families import mistral
from precast.compiler.export.mixture import read_mixture

ARCHITECTURES = {"mixtral": "MixtralForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6)
    decoder = mistral.describe(config)
    return replace(decoder, mixture=read_mixture(config, decoder.mlp_width))
