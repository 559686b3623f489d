"""Granite: Llama with four multipliers."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import llama

ARCHITECTURES = {"granite": "GraniteForCausalLM"}


def describe(config: Config) -> Decoder:
    decoder = llama.describe(config).with_attention(scale=config.get("attention_multiplier", 1.0))
    return replace(
        decoder.with_layers(residual_scale=config.get("residual_multiplier", 1.0)),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
    )
