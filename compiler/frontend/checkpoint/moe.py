"""A mixture of experts (MoE), written as one wide gated MLP in which the router weights each expert's features.

That keeps every weight a plain matrix, which quantizes like any other and which ONNX Runtime multiplies in full.
Lowering sees that the experts outside the top k have a weight of zero, and skips them.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.experts import INPUTS, OUTPUTS, join_experts, split_stacks
from precast.compiler.frontend.checkpoint.layer import Scope
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.router import SigmoidScores, route_by_sigmoid, route_by_softmax
from precast.quantize.formats import GROUP, count_groups
from precast.quantize.weight import Weight

FUSED = ("experts.gate_up_proj", "experts.down_proj")
"""The two tensors in which transformers 5 holds any family's experts. A checkpoint may be saved that way."""


@dataclass(frozen=True, kw_only=True)
class MoE:
    """The block that takes the MLP's place. Names count from `module`, and the defaults are Mixtral's."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    norm_topk_prob: bool = True  # the weights of the top k experts add up to one
    sigmoid: SigmoidScores | None = None  # in place of a softmax
    routed_scale: float = 1.0  # on the sum of the routed experts
    expert_scales: str | None = None  # the tensor with a factor for each expert's result
    shared_expert: Mlp | None = None  # it takes every token; its own `module` counts from the layer
    shared_gate: str | None = None  # the module whose sigmoid weights the shared expert
    dense_layers: frozenset[int] = frozenset()  # these keep the MLP
    module: str = "block_sparse_moe"  # empty if the layer itself holds the router and the experts
    router: str = "gate"
    matrices: tuple[str, str, str] = ("w1", "w3", "w2")  # each expert's gate, up and down
    stacked: tuple[str, str] | None = None  # or else two modules for all experts: gate with up, and down

    @property
    def padded_size(self) -> int:
        """An expert's features in the graph. They are whole groups, so that no two experts share a scale."""
        return count_groups(self.intermediate_size) * GROUP

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value, router_input: ir.Value | None = None) -> ir.Value:
        """Add the block, and return its result. The router reads `x`, unless it is given an input of its own."""
        name = f"{scope.name}.{self.module}" if self.module else scope.name
        hidden_size = scope.model.hidden_size
        shared = self._shared(graph, scope, name, x)
        router_input = x if router_input is None else router_input
        logits = graph.linear(f"{name}.{self.router}", router_input, hidden_size, self.num_experts)
        routing = graph.reshape(self.route(graph, name, logits), self.num_experts, 1)
        gates, ups, downs = self.find_experts(graph, name, hidden_size)
        gate = self.widen(graph, name, "gates", x, gates)
        up = self.widen(graph, name, "ups", x, ups)
        gated = graph.op(f"{name}.gated", "Mul", scope.model.activate(graph, f"{name}.act", gate), up)
        if self.expert_scales:
            scales = graph.checkpoint.take(f"{name}.{self.expert_scales}", (self.num_experts,)).read()
            by_feature = graph.constant(f"{name}.expert_scales", scales.astype(np.float32).repeat(self.padded_size))
            gated = graph.op(f"{name}.scaled", "Mul", gated, by_feature)
        routed = graph.scale(self.combine(graph, name, gated, routing, downs), self.routed_scale)
        return routed if shared is None else graph.op(f"{name}.with_shared", "Add", shared, routed)

    def route(self, graph: GraphBuilder, name: str, logits: ir.Value) -> ir.Value:
        """Return each expert's weight as [batch, tokens, experts], which is zero outside the top k."""
        if self.sigmoid:
            return route_by_sigmoid(
                graph, name, logits, self.num_experts, self.top_k, self.sigmoid, normalized=self.norm_topk_prob
            )
        return route_by_softmax(graph, name, logits, self.top_k, normalized=self.norm_topk_prob)

    def find_experts(self, graph: GraphBuilder, name: str, hidden_size: int) -> list[list[Weight]]:
        """Return the gates, the ups and the downs. Each is a weight for each expert, or one stack of them all."""
        size = self.intermediate_size
        stacks = [f"{name}.{tensor}" for tensor in FUSED]
        if self.stacked and stacks[0] not in graph.checkpoint:
            stacks = [f"{name}.{module}.weight" for module in self.stacked]
        if self.stacked or stacks[0] in graph.checkpoint:
            gate_up = graph.checkpoint.take(stacks[0], (self.num_experts, 2 * size, hidden_size))
            return split_stacks(gate_up, graph.checkpoint.take(stacks[1], (self.num_experts, hidden_size, size)))
        widening = (hidden_size, size)
        return [
            [graph.find(f"{name}.experts.{expert}.{part}", *shape) for expert in range(self.num_experts)]
            for part, shape in zip(self.matrices, (widening, widening, widening[::-1]), strict=True)
        ]

    def widen(self, graph: GraphBuilder, name: str, part: str, x: ir.Value, weights: list[Weight]) -> ir.Value:
        """Multiply by every expert's gate or up, which gives [batch, tokens, experts * padded_size]."""
        padding = self.padded_size - self.intermediate_size
        return graph.matmul(f"{name}.{part}", x, join_experts(name, weights, OUTPUTS, padding))

    def combine(
        self, graph: GraphBuilder, name: str, gated: ir.Value, routing: ir.Value, downs: list[Weight]
    ) -> ir.Value:
        """Weight each expert's features by `routing`, which is [batch, tokens, experts, 1], and project them down."""
        padded = self.padded_size
        weighted = graph.op(f"{name}.weighted", "Mul", graph.reshape(gated, self.num_experts, padded), routing)
        flat = graph.reshape(weighted, self.num_experts * padded)
        return graph.matmul(f"{name}.downs", flat, join_experts(name, downs, INPUTS, padded - self.intermediate_size))

    def _shared(self, graph: GraphBuilder, scope: Scope, name: str, x: ir.Value) -> ir.Value | None:
        if self.shared_expert is None:
            return None
        if self.shared_gate is None:
            return self.shared_expert.export(graph, scope, x)
        module = f"{name}.{self.shared_gate}"
        gate = graph.op(f"{module}.sigmoid", "Sigmoid", graph.linear(module, x, scope.model.hidden_size, 1))
        return graph.op(f"{module}.gated", "Mul", self.shared_expert.export(graph, scope, x), gate)


def read_moe(config: Config, intermediate_size: int) -> MoE:
    """Read the fields that every MoE's config shares."""
    config.ignore("num_local_experts")  # transformers takes either name
    num_experts = config.optional("num_experts", int) or config.require("num_local_experts", int)
    if (top_k := config.get("num_experts_per_tok", 2)) > num_experts:
        raise config.unsupported("num_experts_per_tok", f"there are only {num_experts} experts")
    return MoE(num_experts=num_experts, top_k=top_k, intermediate_size=intermediate_size)
