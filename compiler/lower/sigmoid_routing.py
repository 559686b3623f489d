"""Lower a router that scores each expert by a sigmoid to one `Route`. Its nodes are matched from the last one back.

scores  = Sigmoid(logits)
ranked  = scores, perhaps plus a bias, perhaps plus a mask of the groups outside the best
indices = TopK(ranked)
weights = GatherElements(scores, indices), perhaps divided by their sum plus an epsilon
routing = ScatterElements(zeros, indices, weights)
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.graph.fold import constant_shape, evaluate, is_constant
from precast.compiler.lower.context import Node
from precast.targets import ops

Rule = Callable[[Node], None]

EXCLUDED = -1e20  # a mask must be at least this far below any score
DEFAULTS: dict[str, dict[str, object]] = {
    "TopK": {"axis": -1, "largest": 1, "sorted": 1},
    "ScatterElements": {"axis": 0, "reduction": "none"},
    "GatherElements": {"axis": 0},
    "ReduceSum": {"keepdims": 1, "noop_with_empty_axes": 0},
    "Reshape": {"allowzero": 0},
}


def find_rules(graph: ir.Graph) -> dict[ir.Node, Rule]:
    """Return a rule for each node of the graph's sigmoid routers. Only each router's last node emits anything."""
    rules: dict[ir.Node, Rule] = {}
    for last in (node for node in graph if node.op_type == "ScatterElements"):
        matcher = _Matcher()
        try:
            router = matcher.router(last.outputs[0])
        except _MismatchError:
            continue
        inner = matcher.nodes - {last}
        if all(user in matcher.nodes for node in inner for value in node.outputs for user in value.consumers()):
            rules |= dict.fromkeys(inner, _skip) | {last: router.emit}
    return rules


def _skip(node: Node) -> None:
    for name in node.onnx.attributes:  # the matcher has checked them
        node.attribute(name)


@dataclass(frozen=True)
class _Router:
    scores: ir.Value
    top_k: int
    epsilon: float | None  # None if the weights are not normalized
    bias: ir.Value | None
    groups: int
    top_groups: int

    def emit(self, node: Node) -> None:
        _skip(node)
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


class _MismatchError(Exception):
    """The nodes are not a sigmoid router."""


class _Matcher:
    """Walks back through one router, and collects its nodes after the `Sigmoid`."""

    def __init__(self) -> None:
        self.nodes: set[ir.Node] = set()

    def router(self, routing: ir.Value) -> _Router:
        zeros, indices, weights = self._inputs(routing, "ScatterElements", axis=-1)
        epsilon = None
        if _made_by(weights, "Div"):
            weights, denominator = self._inputs(weights, "Div")
            total, addend = self._inputs(denominator, "Add")
            epsilon = _number(addend)
            _require(self._summed(total) is weights and epsilon >= 0)
        scores, gathered = self._inputs(weights, "GatherElements", axis=-1)
        _require(gathered is indices and _made_by(scores, "Sigmoid") and self._zeroed(zeros) is scores)
        ranked, top_k = self._inputs(indices, "TopK", output=1)
        groups = top_groups = 1
        if _made_by(ranked, "Reshape"):
            ranked, groups, top_groups = self._grouped(ranked)
        bias = None
        if ranked is not scores:
            ranked, bias = self._inputs(ranked, "Add")
            _require(ranked is scores and is_constant(bias))
        return _Router(scores, int(_number(top_k)), epsilon, bias, groups, top_groups)

    def _grouped(self, ranked: ir.Value) -> tuple[ir.Value, int, int]:
        """Return the scores before their groups were masked, the number of groups, and how many are kept."""
        masked, flat_shape = self._inputs(ranked, "Reshape")
        by_group, mask = self._inputs(masked, "Add")
        scores, shape = self._inputs(by_group, "Reshape")
        sizes = _numbers(shape)
        _require(len(sizes) == 4 and sizes[:2] == [0, 0] and min(sizes[2:]) > 0)
        _require(_numbers(flat_shape) == [0, 0, sizes[2] * sizes[3]])
        excluded, kept, zeros = self._inputs(mask, "ScatterElements", axis=-2)
        group_scores, top_groups = self._inputs(kept, "TopK", output=1, axis=-2)
        nothing, lowest = self._inputs(excluded, "Add")
        _require(self._zeroed(nothing) is group_scores and _number(lowest) <= EXCLUDED)
        _require(self._zeroed(zeros).producer() is kept.producer())
        members, counted = self._inputs(self._summed(group_scores), "TopK")
        _require(members is by_group and _number(counted) == 2)
        return scores, int(sizes[2]), int(_number(top_groups))

    def _summed(self, total: ir.Value) -> ir.Value:
        terms, axes = self._inputs(total, "ReduceSum")
        _require(_numbers(axes) == [-1])
        return terms

    def _zeroed(self, zeros: ir.Value) -> ir.Value:
        source, factor = self._inputs(zeros, "Mul")
        _require(_number(factor) == 0)
        return source

    def _inputs(self, value: ir.Value, op_type: str, output: int = 0, **attributes: object) -> list[ir.Value]:
        """Return the inputs of the node that computes `value`. Its other attributes must have their defaults."""
        node = value.producer()
        if node is None or not _made_by(value, op_type) or value.index() != output:
            raise _MismatchError
        defaults = DEFAULTS.get(op_type, {})
        _require(defaults | {name: x.value for name, x in node.attributes.items()} == defaults | attributes)
        inputs = [x for x in node.inputs if x is not None]
        _require(len(inputs) == (3 if op_type == "ScatterElements" else 2))
        self.nodes.add(node)
        return inputs


def _require(condition: bool) -> None:
    if not condition:
        raise _MismatchError


def _made_by(value: ir.Value, op_type: str) -> bool:
    node = value.producer()
    return node is not None and (node.domain, node.op_type) == ("", op_type)


def _numbers(value: ir.Value) -> list[float]:
    _require(is_constant(value))
    return [float(x) for x in evaluate(value).ravel()]


def _number(value: ir.Value) -> float:
    _require(len(numbers := _numbers(value)) == 1)
    return numbers[0]
