"""Granite with a mixture of experts."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import granite
from precast.compiler.frontend.checkpoint.moe import read_moe

ARCHITECTURES = {"granitemoe": "GraniteMoeForCausalLM"}


def describe(config: Config) -> Decoder:
    decoder = granite.describe(config)
    moe = read_moe(config, decoder.intermediate_size)
    return decoder.with_moe(replace(moe, router="router.layer", stacked=("input_linear", "output_linear")))
