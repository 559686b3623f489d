"""Qwen3: Qwen2 with each query and key normalized, in place of the biases."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import qwen2

ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(head_dim=128)
    return qwen2.describe(config).with_attention_bias(config).with_attention(qk_norm="each_head")
