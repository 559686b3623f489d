"""A mixture of experts (MoE), written as one wide gated MLP in which the router weights each expert's features.

That keeps every weight a plain matrix, which quantizes like any other and which ONNX Runtime multiplies in full.
Lowering sees that the experts outside the top k have a weight of zero, and skips them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.layer import Scope
from precast.quantize.formats import GROUP, count_groups, format_of
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError

OUTPUTS, INPUTS = range(2)


@dataclass(frozen=True, kw_only=True)
class MoE:
    """The block that takes the MLP's place. The default names are Mixtral's."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    norm_topk_prob: bool = True  # the weights of the top k experts add up to one
    dense_layers: frozenset[int] = frozenset()  # these keep the MLP
    module: str = "block_sparse_moe"
    router: str = "gate"
    matrices: tuple[str, str, str] = ("w1", "w3", "w2")  # each expert's gate, up and down
    stacked: tuple[str, str] | None = None  # or else two tensors for all experts: gate with up, and down

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block. Each expert is padded to whole groups, so that no two share a scale."""
        name = f"{scope.name}.{self.module}"
        hidden_size = scope.model.hidden_size
        padded = count_groups(self.intermediate_size) * GROUP
        padding = padded - self.intermediate_size
        routing = self._route(graph, name, x, hidden_size)
        gates, ups, downs = (self._find_stacked if self.stacked else self._find)(graph, name, hidden_size)
        gate = graph.matmul(f"{name}.gates", x, _join_experts(name, gates, OUTPUTS, padding))
        up = graph.matmul(f"{name}.ups", x, _join_experts(name, ups, OUTPUTS, padding))
        gated = graph.op(f"{name}.gated", "Mul", scope.model.activate(graph, f"{name}.act", gate), up)
        weighted = graph.op(f"{name}.weighted", "Mul", graph.reshape(gated, self.num_experts, padded), routing)
        flat = graph.reshape(weighted, self.num_experts * padded)
        return graph.matmul(f"{name}.downs", flat, _join_experts(name, downs, INPUTS, padding))

    def _route(self, graph: GraphBuilder, name: str, x: ir.Value, hidden_size: int) -> ir.Value:
        """Return each expert's weight as [batch, tokens, experts, 1], which is zero outside the top k."""
        logits = graph.linear(f"{name}.{self.router}", x, hidden_size, self.num_experts)
        ranked = logits if self.norm_topk_prob else graph.op(f"{name}.probs", "Softmax", logits)
        values, indices = graph.top_k(f"{name}.top_k", ranked, self.top_k)
        probs = graph.op(f"{name}.probs", "Softmax", values) if self.norm_topk_prob else values
        weights = graph.op(f"{name}.routing", "ScatterElements", graph.scale(logits, 0), indices, probs, axis=-1)
        return graph.reshape(weights, self.num_experts, 1)

    def _find(self, graph: GraphBuilder, name: str, hidden_size: int) -> list[list[Weight]]:
        """Return the gates, the ups and the downs, from a tensor for each expert."""
        widening = (hidden_size, self.intermediate_size)
        return [
            [graph.find(f"{name}.experts.{expert}.{part}", *shape) for expert in range(self.num_experts)]
            for part, shape in zip(self.matrices, (widening, widening, widening[::-1]), strict=True)
        ]

    def _find_stacked(self, graph: GraphBuilder, name: str, hidden_size: int) -> list[list[Weight]]:
        """Return the gates, the ups and the downs, from two tensors that each hold all the experts."""
        assert self.stacked
        size = self.intermediate_size
        both = graph.checkpoint.take(f"{name}.{self.stacked[0]}.weight", (self.num_experts, 2 * size, hidden_size))
        down = graph.checkpoint.take(f"{name}.{self.stacked[1]}.weight", (self.num_experts, hidden_size, size))
        half = (self.num_experts, size, hidden_size)
        return [
            [Weight(format_of(both.dtype), half, lambda: both.read()[:, :size])],
            [Weight(format_of(both.dtype), half, lambda: both.read()[:, size:])],
            [Weight(format_of(down.dtype), down.shape, down.read)],
        ]


def read_moe(config: Config, intermediate_size: int) -> MoE:
    """Read the fields that every MoE's config shares."""
    config.ignore("num_local_experts")  # transformers takes either name
    num_experts = config.optional("num_experts", int) or config.require("num_local_experts", int)
    if (top_k := config.get("num_experts_per_tok", 2)) > num_experts:
        raise config.unsupported("num_experts_per_tok", f"there are only {num_experts} experts")
    return MoE(num_experts=num_experts, top_k=top_k, intermediate_size=intermediate_size)


def _join_experts(name: str, weights: Sequence[Weight], axis: int, padding: int) -> Weight:
    """Put experts end to end along their `OUTPUTS` or `INPUTS`, each followed by `padding` zeros.

    A float weight may be a stack of several experts, [experts, outputs, inputs].
    """
    first = weights[0]
    if not all(_are_alike(weight, first) for weight in weights) or (padding and first.format.is_quantized):
        raise ModelError(
            f"The experts of {name} are not all in one format, in groups of {GROUP} consecutive inputs "
            "(act-order is not). Compile from the unquantized model."
        )
    experts = sum(math.prod(weight.shape[:-2]) for weight in weights)
    shape = list(first.shape[-2:])
    shape[axis] = experts * (shape[axis] + padding)
    g_idx = first.g_idx
    if axis == INPUTS and first.format.is_quantized:
        groups_each = int(first.groups[-1]) + 1
        g_idx = np.concatenate([first.groups + expert * groups_each for expert in range(experts)])
    parts = {role: _joined([weight.parts[role] for weight in weights], axis, padding) for role in first.parts}
    return Weight(first.format, tuple(shape), parts["codes"], parts.get("scales"), parts.get("zeros"), g_idx)


def _are_alike(weight: Weight, first: Weight) -> bool:
    in_order = bool((np.diff(weight.groups) >= 0).all())
    return in_order and weight.format == first.format and np.array_equal(weight.groups, first.groups)


def _joined(readers: Sequence[Reader], axis: int, padding: int) -> Reader:
    def read() -> NDArray[Any]:
        parts = [part for array in (reader() for reader in readers) for part in array.reshape(-1, *array.shape[-2:])]
        widths = [(0, padding if own == axis else 0) for own in (OUTPUTS, INPUTS)]
        return np.concatenate([np.pad(part, widths) for part in parts] if padding else parts, axis)

    return read
