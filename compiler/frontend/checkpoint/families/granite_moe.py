"""Granite with a mixture of experts."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import granite
from precast.compiler.frontend.checkpoint.moe import MoE, read_moe

ARCHITECTURES = {"granitemoe": "GraniteMoeForCausalLM"}


def describe(config: Config) -> Decoder:
    decoder = granite.describe(config)
    return decoder.with_moe(read_experts(config, decoder))


def read_experts(config: Config, decoder: Decoder) -> MoE:
    """Read the routed experts, which Granite 4 shares."""
    moe = read_moe(config, decoder.intermediate_size)
    return replace(moe, router="router.layer", stacked=("input_linear", "output_linear"))
