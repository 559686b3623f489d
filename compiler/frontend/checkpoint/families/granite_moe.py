"""Granite with a mixture of experts."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import granite
from precast.compiler.frontend.checkpoint.mixture import read_mixture

ARCHITECTURES = {"granitemoe": "GraniteMoeForCausalLM"}


def describe(config: Config) -> Decoder:
    decoder = granite.describe(config)
    mixture = read_mixture(config, decoder.mlp_width)
    return replace(decoder, mixture=replace(mixture, router="router.layer", stacked=("input_linear", "output_linear")))
