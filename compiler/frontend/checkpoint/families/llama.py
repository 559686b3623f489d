"""Llama 2 and 3, SmolLM2, TinyLlama and others of that architecture."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, ignore_window, read_decoder
from precast.compiler.frontend.checkpoint.mlp import Mlp

ARCHITECTURES = {"llama": "LlamaForCausalLM"}


def describe(config: Config) -> Decoder:
    ignore_window(config)
    return read_decoder(config).with_attention_bias(config).with_blocks(Mlp, bias=config.get("mlp_bias", False))
