"""Qwen3: Qwen2 with each query and key normalized, in place of the biases."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import qwen2

ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(head_dim=128)
    return replace(
        qwen2.describe(config), qkv_bias=False, attention_bias=config.get("attention_bias", False), qk_norm=True
    )
