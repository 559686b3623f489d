"""Put a blocked `DequantizeLinear` in front of each weight of an ONNX graph.

Weights are found by their wiring: the constant side of a `MatMul`, and the table of a `Gather`. The new tensors are
lazy, so nothing is rounded until it is read and only one matrix is in memory at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import onnx_ir as ir
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, Weights, count_groups

FLOAT_TYPES = {ir.DataType.FLOAT: "float32", ir.DataType.FLOAT16: "float16", ir.DataType.BFLOAT16: "bfloat16"}
CODE_TYPES = {"int8": ir.DataType.INT8, "int4": ir.DataType.UINT4, "fp8": ir.DataType.FLOAT8E4M3FN}


@dataclass(frozen=True)
class Weight:
    """A float initializer that is used as a matrix."""

    initializer: ir.Value
    transposed: bool  # it is stored [inputs, outputs]
    at_edge: bool  # the embedding or the output head, whose errors no later layer averages out

    @property
    def name(self) -> str:
        """What identifies it between two readings of one graph."""
        return str(self.initializer.name)

    def read(self) -> NDArray[Any]:
        """[outputs, inputs]."""
        assert self.initializer.const_value is not None
        return self.as_stored(self.initializer.const_value.numpy())

    def as_stored(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Between [outputs, inputs] and the initializer's order, either way."""
        return matrix.T if self.transposed else matrix


def trace(value: ir.Value) -> tuple[ir.Value, bool]:
    """Look back through transposes and casts that lose nothing: what they start from, and whether they transpose."""
    transposed = False
    while (node := value.producer()) and node.domain == "" and (source := next(iter(node.inputs), None)):
        if node.op_type == "Transpose":
            transposed ^= list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]
        elif not (node.op_type == "Identity" or (node.op_type == "Cast" and _casts_to_float32(node))):
            break
        value = source
    return value, transposed


def _casts_to_float32(node: ir.Node) -> bool:
    return node.attributes.get_int("to") == ir.DataType.FLOAT


def matrix_uses(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Value, bool]]:
    """Each `MatMul` and `Gather`, what its matrix comes from, and whether that is [inputs, outputs]."""
    for node in graph:
        operand = {"MatMul": 1, "Gather": 0}.get(node.op_type)
        if operand is not None and (used := node.inputs[operand]) is not None:
            root, transposed = trace(used)
            yield node, root, transposed ^ (node.op_type == "MatMul")


def find_weights(graph: ir.Graph) -> list[Weight]:
    """The float weights, in the order of their first use. A router's is left out: it is small, and picks experts."""
    weights: dict[ir.Value, Weight] = {}
    last_matmul = next((node for node in reversed(graph) if node.op_type == "MatMul"), None)
    for node, root, transposed in matrix_uses(graph):
        is_float = (tensor := root.const_value) is not None and tensor.dtype in FLOAT_TYPES and len(tensor.shape) == 2
        if is_float and not _is_ranked(node.outputs[0]):
            weights.setdefault(root, Weight(root, transposed, node.op_type == "Gather" or node is last_matmul))
    return list(weights.values())


def _is_ranked(value: ir.Value) -> bool:
    users = value.consumers()
    return any(x.op_type == "TopK" or (x.op_type == "Softmax" and _is_ranked(x.outputs[0])) for x in users)


def default_format(weight: Weight, quant: str) -> str:
    """The format that `--quant` gives a weight."""
    return "int8" if weight.at_edge else quant


class GraphQuantizer:
    """Rewrites one graph, and remembers the last matrix rounded, since its tensors are read one after another."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._latest: dict[str, Weights] = {}

    def replace(self, weight: Weight, format: str, round_weight: Callable[[], Weights]) -> None:
        """Have `weight`'s users read `round_weight()`, dequantized."""
        graph, original = self._graph, weight.initializer
        assert original.const_value is not None
        shape, users = tuple(original.const_value.shape.numpy()), set(original.consumers())
        first = next(node for node in graph if node in users)
        dequantized = self.add(weight.name, shape, format, round_weight, before=first, transposed=weight.transposed)
        original.replace_all_uses_with(dequantized)
        for user in users:
            if user.op_type == "Cast" and _casts_to_float32(user):
                user.outputs[0].replace_all_uses_with(dequantized)
                graph.remove(user, safe=True)
        del graph.initializers[weight.name]

    def add(
        self,
        name: str,
        shape: tuple[int, ...],
        format: str,
        make: Callable[[], Weights],
        *,
        before: ir.Node,
        transposed: bool = False,
    ) -> ir.Value:
        """A value of this shape that is `make()`, dequantized."""
        axis = 0 if transposed else 1
        group_shape = tuple(count_groups(extent) if i == axis else extent for i, extent in enumerate(shape))

        def initializer(part: str, dtype: ir.DataType, part_shape: tuple[int, ...]) -> ir.Value:
            def read() -> ir.Tensor[Any]:
                array = getattr(self._made(name, make), part)
                array = array.view(ml_dtypes.uint4) if dtype == ir.DataType.UINT4 else array
                return ir.Tensor(array.T if transposed else array, dtype)

            tensor = ir.LazyTensor(read, dtype, ir.Shape(part_shape), name=f"{name}.{part}")
            self._graph.register_initializer(value := ir.val(tensor.name, dtype, part_shape, const_value=tensor))
            return value

        codes = initializer("codes", CODE_TYPES[format], shape)
        widen = ir.node("Cast", [initializer("scales", ir.DataType.FLOAT16, group_shape)], {"to": ir.DataType.FLOAT})
        zeros = [initializer("zeros", ir.DataType.UINT4, group_shape)] if format == "int4" else []
        dequantize = ir.node("DequantizeLinear", [codes, widen.outputs[0], *zeros], {"axis": axis, "block_size": GROUP})
        for node, role in ((widen, "wide_scales"), (dequantize, "dequantized")):
            node.name = node.outputs[0].name = f"{name}.{role}"
        self._graph.insert_before(before, [widen, dequantize])
        return dequantize.outputs[0]

    def _made(self, name: str, make: Callable[[], Weights]) -> Weights:
        if name not in self._latest:
            self._latest.clear()
            self._latest[name] = make()
        return self._latest[name]
