"""Give an MoE the names that every GGUF file has for its tensors, in place of its family's."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.moe import MoE

ROUTER = "ffn_gate_inp"
SHARED_GATE = "ffn_gate_inp_shexp"
SELECTION_BIAS = "exp_probs_b"
EXPERT_MATRICES = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
SHARED_MATRICES = ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
SHARED_MODULE = "mlp.shared_expert"
EXPERT_MODULES = {
    **{name: f"mlp.{name}" for name in ("experts", ROUTER, SHARED_GATE, SELECTION_BIAS)},
    **{name: f"{SHARED_MODULE}.{name}" for name in SHARED_MATRICES},
}
"""Where the block's tensors are put, within a layer."""


def rename_experts(decoder: Decoder) -> Decoder:
    """Apply `with_gguf_names` to each layer's MoE."""
    layers = (
        replace(layer, feed_forward=with_gguf_names(layer.feed_forward))
        if isinstance(layer.feed_forward, MoE)
        else layer
        for layer in decoder.layers
    )
    return replace(decoder, layers=tuple(layers))


def with_gguf_names(moe: MoE) -> MoE:
    """Return the block as it reads the tensors that `EXPERT_MODULES` has placed."""
    if moe.sigmoid and moe.sigmoid.selection_bias:
        moe = replace(moe, sigmoid=replace(moe.sigmoid, selection_bias=f"{SELECTION_BIAS}.bias"))
    if moe.shared_expert:
        shared = Mlp(
            intermediate_size=moe.shared_expert.intermediate_size, module=SHARED_MODULE, matrices=SHARED_MATRICES
        )
        moe = replace(moe, shared_expert=shared, shared_gate=moe.shared_gate and SHARED_GATE)
    return replace(moe, module="mlp", router=ROUTER, matrices=EXPERT_MATRICES, stacked=None)
