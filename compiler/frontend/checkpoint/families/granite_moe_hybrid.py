"""Granite 4: Mamba-2 or attention in each layer, and a shared MLP with or without experts beside it."""

import math
from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, Decoder
from precast.compiler.frontend.checkpoint.families import granite, granite_moe
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.recurrent import LINEAR, Mamba2, read_recurrent_layers, read_taps

ARCHITECTURES = {"granitemoehybrid": "GraniteMoeHybridForCausalLM"}

NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers 4 and 5 write it


def describe(config: Config) -> Decoder:
    config.alias(layer_types="layers_block_type")
    config.ignore("init_method", "num_experts_per_tok", "time_step_min", "time_step_max")
    if config.get("normalization_function", "rmsnorm") != "rmsnorm":
        raise config.unsupported("normalization_function", "only rmsnorm is implemented")
    if (positions := config.get("position_embedding_type", "nope")) not in ("nope", "rope"):
        raise config.unsupported("position_embedding_type", "it should be nope or rope")
    decoder = granite.describe(config)
    if positions == "nope":
        decoder = decoder.with_attention(rope=None)
    recurrent = read_recurrent_layers(config, ("mamba", LINEAR), ("attention", FULL))
    decoder = decoder.with_layers(recurrent, mixer=_read_mamba(config, decoder.hidden_size))
    shared = Mlp(
        intermediate_size=config.get("shared_intermediate_size", 1024),
        module="shared_mlp",
        matrices=("gate_proj", "up_proj", "output_linear"),
        fused="input_linear",
    )
    config.assume(num_local_experts=8)
    if config.count("num_local_experts", 8) == 0:
        return decoder.with_layers(feed_forward=shared)
    return decoder.with_moe(replace(granite_moe.read_experts(config, decoder), shared_expert=shared))


def _read_mamba(config: Config, hidden_size: int) -> Mamba2:
    config.ignore("mamba_chunk_size", "mamba_d_head")  # the size of a head follows from the other fields
    if config.get("time_step_limit", NO_LIMIT[0]) not in NO_LIMIT:
        raise config.unsupported("time_step_limit", "only the default, from 0 to infinity, is implemented")
    size = config.get("mamba_expand", 2) * hidden_size
    heads = config.get("mamba_n_heads", 128)
    groups = config.get("mamba_n_groups", 1)
    if size % heads:
        raise config.unsupported("mamba_n_heads", f"it must divide the mixer's {size} features")
    if heads % groups:
        raise config.unsupported("mamba_n_groups", f"it must divide the {heads} heads")
    return Mamba2(
        num_heads=heads,
        num_key_heads=groups,
        key_dim=config.get("mamba_d_state", 256),
        value_dim=size // heads,
        taps=read_taps(config, "mamba_d_conv", 4),
        conv_bias=config.get("mamba_conv_bias", True),
        projection_bias=config.get("mamba_proj_bias", False),
    )
