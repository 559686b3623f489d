"""Lower a router that scores each expert by a sigmoid to one `Route`. Its nodes are matched from the last one back.

scores  = Sigmoid(logits)
ranked  = scores, perhaps plus a bias, perhaps plus a mask of the groups outside the best
indices = TopK(ranked)
weights = GatherElements(scores, indices), perhaps divided by their sum plus an epsilon
routing = ScatterElements(zeros, indices, weights)
"""

from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.lower.context import Node
from precast.compiler.lower.matching import Matcher, MismatchError, Rule, made_by, number, numbers, require, skip
from precast.quantize.constants import constant_shape, is_constant
from precast.targets import ops

EXCLUDED = -1e20  # a mask must be at least this far below any score


def find_rules(graph: ir.Graph) -> dict[ir.Node, Rule]:
    """Return a rule for each node of the graph's sigmoid routers. Only each router's last node emits anything."""
    rules: dict[ir.Node, Rule] = {}
    for last in (node for node in graph if node.op_type == "ScatterElements"):
        with suppress(MismatchError):
            matcher = _RouterMatcher()
            rules |= matcher.rules(last, matcher.router(last.outputs[0]).emit)
    return rules


@dataclass(frozen=True)
class _Router:
    scores: ir.Value
    top_k: int
    epsilon: float | None  # None if the weights are not normalized
    bias: ir.Value | None
    groups: int
    top_groups: int

    def emit(self, node: Node) -> None:
        skip(node)
        scores = node.context.activations.get(self.scores)
        if scores is None or len(scores.shape) != 1:
            raise node.refuse("its scores should be computed from the tokens, and have three axes")
        width = scores.rows.width
        group_size, left_over = divmod(width, self.groups)
        node.require(self.groups == 1 or (group_size >= 2 and not left_over), "its groups should be equal")
        node.require(0 < self.top_groups <= self.groups, f"it should keep 1 to {self.groups} groups")
        candidates = self.top_groups * group_size
        node.require(0 < self.top_k <= candidates, f"it should choose 1 to {candidates} experts")
        node.require(self.bias is None or constant_shape(self.bias) == (width,), "each expert should have one bias")
        bias = None if self.bias is None else node.context.constants.array(self.bias, (width,))
        sigmoid = ops.SigmoidRouting(bias, self.groups, self.top_groups, self.epsilon or 0.0)
        normalized = self.epsilon is not None
        node.emit([width], lambda outputs: ops.Route(outputs, scores.rows, self.top_k, normalized, sigmoid))


class _RouterMatcher(Matcher):
    """Walks back through one router, as far as its `Sigmoid`."""

    def router(self, routing: ir.Value) -> _Router:
        zeros, indices, weights = self.inputs(routing, "ScatterElements", axis=-1)
        epsilon = None
        if made_by(weights, "Div"):
            weights, denominator = self.inputs(weights, "Div")
            total, addend = self.inputs(denominator, "Add")
            epsilon = number(addend)
            require(self._summed(total) is weights and epsilon >= 0)
        scores, gathered = self.inputs(weights, "GatherElements", axis=-1)
        require(gathered is indices and made_by(scores, "Sigmoid") and self._zeroed(zeros) is scores)
        ranked, top_k = self.inputs(indices, "TopK", output=1)
        groups = top_groups = 1
        if made_by(ranked, "Reshape"):
            ranked, groups, top_groups = self._grouped(ranked)
        bias = None
        if ranked is not scores:
            ranked, bias = self.inputs(ranked, "Add")
            require(ranked is scores and is_constant(bias))
        return _Router(scores, int(number(top_k)), epsilon, bias, groups, top_groups)

    def _grouped(self, ranked: ir.Value) -> tuple[ir.Value, int, int]:
        """Return the scores before their groups were masked, the number of groups, and how many are kept."""
        masked, flat_shape = self.inputs(ranked, "Reshape")
        by_group, mask = self.inputs(masked, "Add")
        scores, shape = self.inputs(by_group, "Reshape")
        sizes = numbers(shape)
        require(len(sizes) == 4 and sizes[:2] == [0, 0] and min(sizes[2:]) > 0)
        require(numbers(flat_shape) == [0, 0, sizes[2] * sizes[3]])
        excluded, kept, zeros = self.inputs(mask, "ScatterElements", axis=-2)
        group_scores, top_groups = self.inputs(kept, "TopK", output=1, axis=-2)
        nothing, lowest = self.inputs(excluded, "Add")
        require(self._zeroed(nothing) is group_scores and number(lowest) <= EXCLUDED)
        require(self._zeroed(zeros).producer() is kept.producer())
        members, counted = self.inputs(self._summed(group_scores), "TopK")
        require(members is by_group and number(counted) == 2)
        return scores, int(sizes[2]), int(number(top_groups))

    def _summed(self, total: ir.Value) -> ir.Value:
        terms, axes = self.inputs(total, "ReduceSum")
        require(numbers(axes) == [-1])
        return terms

    def _zeroed(self, zeros: ir.Value) -> ir.Value:
        source, factor = self.inputs(zeros, "Mul")
        require(number(factor) == 0)
        return source
