"""Qwen3 with a mixture of experts, in some layers or in all."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, ignore_window, read_decoder, read_window
from precast.compiler.frontend.checkpoint.moe import read_moe

ARCHITECTURES = {"qwen3_moe": "Qwen3MoeForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=4, max_position_embeddings=32768, sliding_window=4096, num_experts_per_tok=8)
    ignore_window(config)
    decoder = read_decoder(config)
    step = config.get("decoder_sparse_step", 1)
    listed = config.optional("mlp_only_layers", list) or []
    moe = replace(
        read_moe(config, config.get("moe_intermediate_size", 768)),
        norm_topk_prob=config.get("norm_topk_prob", False),
        dense_layers=frozenset(layer for layer in range(decoder.num_layers) if layer in listed or (layer + 1) % step),
        module="mlp",
        matrices=("gate_proj", "up_proj", "down_proj"),
    )
    window = read_window(config) if config.get("use_sliding_window", False) else None
    return decoder.with_attention_bias(config).with_attention(qk_norm="each_head").with_window(window).with_moe(moe)
