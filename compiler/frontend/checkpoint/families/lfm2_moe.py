"""LFM2 with a mixture of experts in all but its first layers."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import lfm2
from precast.compiler.frontend.checkpoint.moe import read_moe
from precast.compiler.frontend.checkpoint.router import SigmoidScores

ARCHITECTURES = {"lfm2_moe": "Lfm2MoeForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(num_experts_per_tok=4)
    config.require("layer_types", list)
    decoder = lfm2.read_hybrid(config)
    bias = "expert_bias" if config.get("use_expert_bias", True) else None
    moe = replace(
        read_moe(config, config.get("moe_intermediate_size", 1792)),
        sigmoid=SigmoidScores(selection_bias=bias, epsilon=1e-6),
        norm_topk_prob=config.get("norm_topk_prob", True),
        routed_scale=config.get("routed_scaling_factor", 1.0),
        dense_layers=frozenset(range(min(config.count("num_dense_layers", 2), decoder.num_layers))),
        module="feed_forward",
    )
    return decoder.with_moe(moe)
