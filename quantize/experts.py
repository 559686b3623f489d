"""Find an MoE block by its wiring, so that it can be run and quantized an expert at a time.

    down = MatMul(Reshape(Mul(Reshape(features), routing)), matrix)

`features` is an element-wise function of constants and of matmuls of one input, so each expert's share of it needs
only its share of those.
"""

from dataclasses import dataclass

import onnx_ir as ir

from precast.quantize.constants import constant_shape, is_constant, read_constant
from precast.quantize.formats import GROUP

ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sigmoid", "Tanh", "Relu", "Gelu")


@dataclass(frozen=True)
class ExpertBlock:
    """The nodes from an MoE's gates and ups to its downs, in an order that they can run in."""

    hidden: tuple[ir.Node, ...]  # the last gives the features
    combining: tuple[ir.Node, ...]  # these weight the features, and the last projects them down
    input: ir.Value
    routing: ir.Value  # [batch, tokens, experts, 1]
    num_experts: int
    size: int  # of one expert's features

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        return self.hidden + self.combining

    @property
    def matmuls(self) -> list[ir.Node]:
        """The products with the gates and the ups."""
        return [node for node in self.hidden if node.op_type == "MatMul"]

    @property
    def features(self) -> ir.Value:
        return self.hidden[-1].outputs[0]

    @property
    def down(self) -> ir.Node:
        return self.combining[-1]

    def share(self, expert: int) -> slice:
        """Return which of the features are an expert's."""
        return slice(expert * self.size, (expert + 1) * self.size)


def find_experts(down: ir.Node) -> ExpertBlock | None:
    """Return the block that ends in this node, or None if it ends none."""
    flat = _producer(down.inputs[0], "Reshape") if down.op_type == "MatMul" else None
    weighted = _producer(flat.inputs[0], "Mul") if flat else None
    if flat is None or weighted is None or not _is_matrix(down.inputs[1]):
        return None
    by_expert, routing = (_producer(x, "Reshape") for x in weighted.inputs)
    if by_expert is None or routing is None or len(sizes := _target(by_expert)) != 4:
        return None
    num_experts, size = sizes[2:]
    width = num_experts * size
    targets = [[0, 0, num_experts, size], [0, 0, num_experts, 1], [0, 0, width]]
    if min(num_experts, size) < 1 or size % GROUP or list(map(_target, (by_expert, routing, flat))) != targets:
        return None
    hidden: dict[ir.Node, None] = {}
    if not _collect(by_expert.inputs[0], width, hidden):
        return None
    nodes = [*hidden, by_expert, weighted, flat, down]
    sources = {node.inputs[0] for node in hidden if node.op_type == "MatMul"}
    is_private = all(user in nodes for node in nodes[:-1] for user in node.outputs[0].consumers())
    if not is_private or len(sources) != 1 or (source := sources.pop()) is None:
        return None
    return ExpertBlock(tuple(hidden), tuple(nodes[len(hidden) :]), source, routing.outputs[0], num_experts, size)


def _collect(value: ir.Value | None, width: int, nodes: dict[ir.Node, None]) -> bool:
    """Add the nodes that compute a value to `nodes`. Return whether they treat each of `width` features by itself."""
    if value is None or is_constant(value):
        return value is not None and constant_shape(value) in ((), (width,))
    if (node := _producer(value, "MatMul", *ELEMENTWISE)) is None:
        return False
    if node.op_type == "MatMul":
        matrix = node.inputs[1]
        fits = matrix is not None and _is_matrix(matrix) and constant_shape(matrix)[1] == width
    else:
        fits = node in nodes or all(_collect(x, width, nodes) for x in node.inputs)
    nodes[node] = None
    return fits


def _producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.domain == "" and node.op_type in op_types else None


def _is_matrix(value: ir.Value | None) -> bool:
    return value is not None and is_constant(value) and len(constant_shape(value)) == 2


def _target(reshape: ir.Node) -> list[int]:
    shape = reshape.inputs[1]
    if shape is None or not is_constant(shape) or reshape.attributes.get_int("allowzero") == 1:
        return []
    return [int(size) for size in read_constant(shape, {})]
