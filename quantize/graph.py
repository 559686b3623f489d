"""Find the weights of an ONNX graph by their wiring: the constant side of a `MatMul`, and the table of a `Gather`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from precast.quantize.constants import is_constant
from precast.quantize.experts import find_experts
from precast.quantize.formats import AT_EDGE, FLOAT_TYPES, NEAR_LOSSLESS, SENSITIVE, Format
from precast.quantize.pooling import find_pooling
from precast.quantize.recurrent import sets_gate


@dataclass(frozen=True)
class WeightSite:
    """A place in a graph that can be quantized: a float initializer that is used as a matrix."""

    initializer: ir.Value
    transposed: bool  # it is stored [inputs, outputs]
    at_edge: bool  # it is the embedding or the output head, whose errors no later layer averages out

    @cached_property
    def products(self) -> list[ir.Node]:
        """The `MatMul` and `Einsum` nodes that multiply by the matrix. Ask before the graph is rewritten."""
        return list(_products(self.initializer))

    @property
    def input(self) -> ir.Value | None:
        """The activation that the first of `products` takes, or None for a table that is only looked up."""
        return self.products[0].inputs[0] if self.products else None

    @property
    def has_one_input(self) -> bool:
        """Whether one `MatMul` is all that multiplies by the matrix, so that it can be fitted to that node's input."""
        return [node.op_type for node in self.products] == ["MatMul"]

    @cached_property
    def segments(self) -> int:
        """The number of experts if the matrix is their down projections, which each have scales of their own."""
        block = find_experts(self.products[0]) if len(self.products) == 1 else None
        return block.num_experts if block else 1

    @property
    def name(self) -> str:
        """The initializer's name, which identifies the site in any copy of the graph."""
        return str(self.initializer.name)

    @property
    def tensor(self) -> ir.TensorProtocol:
        assert self.initializer.const_value is not None
        return self.initializer.const_value

    @property
    def shape(self) -> tuple[int, ...]:
        """The matrix's shape as [outputs, inputs]."""
        stored = tuple(self.tensor.shape.numpy())
        return stored[::-1] if self.transposed else stored

    def read(self) -> NDArray[Any]:
        """Return the matrix as [outputs, inputs]."""
        return self.as_stored(self.tensor.numpy())

    def as_stored(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Turn an [outputs, inputs] matrix to the initializer's order, or back."""
        return matrix.T if self.transposed else matrix


def trace(value: ir.Value) -> tuple[ir.Value, bool]:
    """Look back through transposes and lossless casts. Return what they start from, and whether they transpose it."""
    transposed = False
    while (node := value.producer()) and node.domain == "" and (source := next(iter(node.inputs), None)):
        if node.op_type == "Transpose":
            transposed ^= list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]
        elif not (node.op_type == "Identity" or casts_to_float32(node)):
            break
        value = source
    return value, transposed


def _products(matrix: ir.Value) -> Iterator[ir.Node]:
    for node, number in matrix.uses():
        if node.op_type in ("MatMul", "Einsum") and number == 1:
            yield node
        elif node.op_type in ("Transpose", "Identity", "Cast", "Reshape") and number == 0:
            yield from _products(node.outputs[0])


def casts_to_float32(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT


def matrix_uses(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Value, bool]]:
    """Yield each node that reads a matrix, the value that the matrix comes from, and whether that is [inputs, outputs].

    Those are `MatMul`, `Gather`, and the `Reshape` that gives an `Einsum` a matrix for each head.
    """
    for node in graph:
        operand = {"MatMul": 1, "Gather": 0}.get(node.op_type)
        if node.op_type == "Reshape" and [user.op_type for user in node.outputs[0].consumers()] == ["Einsum"]:
            operand = 0
        if operand is not None and (used := node.inputs[operand]) is not None and not is_constant(node.outputs[0]):
            root, transposed = trace(used)
            yield node, root, transposed ^ (node.op_type == "MatMul")


def find_weights(graph: ir.Graph) -> list[WeightSite]:
    """Return the float weights in the order of their first use.

    A router's is left out, since an error would swap experts. So is a recurrent gate's, whose error would compound.
    So are the small ones of a graph that pools: its tables of positions and token types, and all after the pooling.
    """
    sites: dict[ir.Value, WeightSite] = {}
    head = None if find_pooling(graph) else next((node for node in reversed(graph) if node.op_type == "MatMul"), None)
    small = _small_in_encoder(graph)
    for node, root, transposed in matrix_uses(graph):
        tensor = root.const_value
        is_float = tensor is not None and tensor.dtype in FLOAT_TYPES and len(tensor.shape) == 2
        if is_float and node not in small and not _is_routing(node) and not sets_gate(node.outputs[0]):
            sites.setdefault(root, WeightSite(root, transposed, node.op_type == "Gather" or node is head))
    return list(sites.values())


def _small_in_encoder(graph: ir.Graph) -> set[ir.Node]:
    if (pooling := find_pooling(graph)) is None:
        return set()
    lookups = {node for x in graph.inputs if x.name != "input_ids" for node in x.consumers()}
    return lookups.union(takewhile(lambda node: node is not pooling.node, reversed(graph)))


def _is_routing(node: ir.Node) -> bool:
    """Whether a matmul scores experts, gates a shared one, or weights the experts' biases."""
    source = node.inputs[0].producer() if node.inputs[0] else None
    is_gate = node.op_type == "MatMul" and (matrix := node.inputs[1]) is not None and _has_one_output(matrix)
    return is_gate or _feeds_top_k(node.outputs[0]) or (source is not None and source.op_type == "ScatterElements")


def _has_one_output(matrix: ir.Value) -> bool:
    root, transposed = trace(matrix)
    return root.const_value is not None and root.const_value.shape[0 if transposed else -1] == 1


def _feeds_top_k(value: ir.Value) -> bool:
    def passes_on(node: ir.Node) -> bool:
        adds_bias = node.op_type == "Add" and any(x is not None and x.const_value is not None for x in node.inputs)
        return adds_bias or node.op_type in ("Softmax", "Sigmoid", "Reshape")

    return any(x.op_type == "TopK" or (passes_on(x) and _feeds_top_k(x.outputs[0])) for x in value.consumers())


def default_format(site: WeightSite, requested: Format) -> Format:
    """Return the format that a weight gets when `--quant` asks for `requested`."""
    if site.at_edge:
        return AT_EDGE.get(requested, NEAR_LOSSLESS)
    return SENSITIVE.get(requested, requested) if makes_values(site) else requested


def makes_values(site: WeightSite) -> bool:
    """Return whether a weight is attention's value projection."""
    return any(_is_attended_to(node.outputs[0]) for node in site.products)


def _is_attended_to(value: ir.Value) -> bool:
    """Whether a value becomes attention's values. An error that all tokens share is not averaged out there."""

    def passes_on(node: ir.Node) -> bool:
        with_constants = all(x is value or x is None or is_constant(x) for x in node.inputs)
        return with_constants and node.op_type in ("Add", "Mul", "Reshape", "RMSNormalization")

    return any(
        (node.op_type, number) == ("Attention", 2) or (passes_on(node) and _is_attended_to(node.outputs[0]))
        for node, number in value.uses()
    )
