"""Llama 2 and 3, SmolLM2, TinyLlama and others of that architecture."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, ignore_window, read_decoder

ARCHITECTURES = {"llama": "LlamaForCausalLM"}


def describe(config: Config) -> Decoder:
    ignore_window(config)
    return replace(
        read_decoder(config),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )
