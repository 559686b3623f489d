"""A mixture of experts, written as one wide gated MLP in which each expert's features are weighted by the router.

That keeps every weight a plain matrix, which quantizes like any other and which ONNX Runtime multiplies in full.
Lowering sees that the weights of the experts not chosen are zero, and skips them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.matrices import INPUTS, OUTPUTS, join_experts
from precast.quantize.formats import GROUP, count_groups, format_of
from precast.quantize.weight import Weight


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """The block that takes the MLP's place. The default names are Mixtral's."""

    experts: int
    chosen: int  # for each token
    width: int  # of one expert
    normalized: bool = True  # the chosen experts' weights add up to one
    dense_layers: frozenset[int] = frozenset()  # these keep the MLP
    module: str = "block_sparse_moe"
    router: str = "gate"
    matrices: tuple[str, str, str] = ("w1", "w3", "w2")  # each expert's gate, up and down
    stacked: tuple[str, str] | None = None  # or else two tensors for all experts: gate with up, and down

    def export(
        self, graph: GraphBuilder, layer: str, x: ir.Value, inputs: int, activate: Callable[[str, ir.Value], ir.Value]
    ) -> ir.Value:
        """Each expert is padded to whole groups, so that no two share a scale."""
        name, padded = f"{layer}.{self.module}", count_groups(self.width) * GROUP
        wide, weights = self.experts * padded, self._route(graph, name, x, inputs)
        gates, ups, downs = self._find_stacked(graph, name, inputs) if self.stacked else self._find(graph, name, inputs)
        gate, up = (
            graph.matmul(f"{name}.{part}", x, join_experts(name, found, OUTPUTS, padded - self.width))
            for part, found in (("gates", gates), ("ups", ups))
        )
        gated = graph.reshape(graph.op(f"{name}.gated", "Mul", activate(f"{name}.act", gate), up), self.experts, padded)
        weighted = graph.reshape(graph.op(f"{name}.weighted", "Mul", gated, weights), wide)
        return graph.matmul(f"{name}.downs", weighted, join_experts(name, downs, INPUTS, padded - self.width))

    def _route(self, graph: GraphBuilder, name: str, x: ir.Value, inputs: int) -> ir.Value:
        """[batch, tokens, experts, 1]."""
        scores = graph.linear(f"{name}.{self.router}", x, inputs, self.experts)
        ranked = scores if self.normalized else graph.op(f"{name}.shares", "Softmax", scores)
        best, places = graph.top(f"{name}.best", ranked, self.chosen)
        shares = graph.op(f"{name}.shares", "Softmax", best) if self.normalized else best
        weights = graph.op(f"{name}.routing", "ScatterElements", graph.scale(scores, 0), places, shares, axis=-1)
        return graph.reshape(weights, self.experts, 1)

    def _find(self, graph: GraphBuilder, name: str, inputs: int) -> list[list[Weight]]:
        shapes = [(inputs, self.width), (inputs, self.width), (self.width, inputs)]
        return [
            [graph.find(f"{name}.experts.{expert}.{part}", *shape) for expert in range(self.experts)]
            for part, shape in zip(self.matrices, shapes, strict=True)
        ]

    def _find_stacked(self, graph: GraphBuilder, name: str, inputs: int) -> list[list[Weight]]:
        assert self.stacked
        both = graph.checkpoint.take(f"{name}.{self.stacked[0]}.weight", (self.experts, 2 * self.width, inputs))
        down = graph.checkpoint.take(f"{name}.{self.stacked[1]}.weight", (self.experts, inputs, self.width))
        half = (self.experts, self.width, inputs)
        return [
            [Weight(format_of(both.dtype), half, lambda: both.read()[:, : self.width])],
            [Weight(format_of(both.dtype), half, lambda: both.read()[:, self.width :])],
            [Weight(format_of(down.dtype), down.shape, down.read)],
        ]


def read_mixture(config: Config, width: int) -> Mixture:
    """The fields that every mixture's config shares."""
    config.ignore("num_local_experts")  # transformers takes either name
    experts = config.optional("num_experts", int) or config.require("num_local_experts", int)
    if (chosen := config.get("num_experts_per_tok", 2)) > experts:
        raise config.unsupported("num_experts_per_tok", f"there are only {experts} experts")
    return Mixture(experts=experts, chosen=chosen, width=width)
