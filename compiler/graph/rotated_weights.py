"""How a canonical graph holds a rotated weight: as standard nodes that compute the plain matrix from its parts.

    values = DequantizeLinear(codes, DequantizeLinear(steps, scales))    or (codes, scales), with no steps
    matrix = Slice(MatMul(values by blocks, hadamard) * smoothing)       with a Reshape before, between and after

The codes are always [outputs, inputs]. Matrices that multiply one input share one initializer of smoothing scales,
which is how lowering knows that one kernel may serve them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.graph.onnx_file import lazy_tensor, tensor_of
from precast.quantize.constants import constant_shape, is_constant
from precast.quantize.formats import FORMAT_LABEL, STEP_GROUP, Format
from precast.quantize.graph import casts_to_float32
from precast.quantize.rotation import BLOCK, count_blocks, hadamard
from precast.quantize.weight import Reader, Weight

HADAMARD = hadamard()
CHAIN = ("Reshape", "MatMul", "Reshape", "Mul", "Slice", "Reshape")  # after the `DequantizeLinear`
SMOOTHED = CHAIN.index("Mul")


def rotated_types(format: Format) -> list[ir.DataType]:
    """Return the ONNX type of each of a rotated weight's parts."""
    return [format.code_type, ir.DataType.FLOAT, *([ir.DataType.INT8] if format.steps else []), ir.DataType.FLOAT16]


def _operands(outputs: int, inputs: int, segments: int) -> list[list[NDArray[Any]]]:
    """Return the constants that each node of `CHAIN` takes, but for the smoothing scales."""

    def integers(*values: int) -> NDArray[np.int64]:
        return np.array(values, np.int64)

    return [
        [integers(-1, BLOCK)],
        [HADAMARD],
        [integers(outputs, segments, -1)],
        [],
        [integers(0), integers(inputs // segments), integers(2)],
        [integers(outputs, inputs)],
    ]


class RotatedWriter:
    """Adds rotated weights to one graph. Those whose `smoothing` is the same function share its initializer."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._shared: dict[Hashable, ir.Value] = {}

    def write(self, name: str, weight: Weight, *, transposed: bool, before: ir.Node) -> ir.Value:
        """Add a weight before a node. Return it in float32, [inputs, outputs] if `transposed`."""
        nodes: list[ir.Node] = []

        def op(role: str, op_type: str, *operands: ir.Value, **attributes: int) -> ir.Value:
            output = ir.val(f"{name}.{role}")
            nodes.append(ir.node(op_type, operands, attributes, outputs=[output], name=output.name))
            return output

        filled = weight.part_shapes["codes"][1] // weight.segments
        shapes = weight.part_shapes | {"smoothing": (weight.segments, filled)}
        codes, scales, *steps, smoothing = (
            self._part(f"{name}.{role}", dtype, shapes[role], read, shared=role == "smoothing")
            for (role, read), dtype in zip(weight.parts.items(), rotated_types(weight.format), strict=True)
        )
        if steps:
            scales = op("run_scales", "DequantizeLinear", *steps, scales, axis=1, block_size=filled // STEP_GROUP)
        value = op("rotated", "DequantizeLinear", codes, scales, axis=1, block_size=STEP_GROUP if steps else filled)
        nodes[-1].metadata_props[FORMAT_LABEL] = weight.format.name
        outputs, inputs = weight.shape
        operands = [list(map(self._constant, arrays)) for arrays in _operands(outputs, inputs, weight.segments)]
        operands[SMOOTHED] = [op("wide_smoothing", "Cast", smoothing, to=ir.DataType.FLOAT)]
        roles = ("blocks", "unrotated", "segments", "unsmoothed", "unfilled", "dequantized")
        for role, op_type, constants in zip(roles, CHAIN, operands, strict=True):
            value = op(role, op_type, value, *constants)
        if transposed:
            value = op("by_input", "Transpose", value)
        self._graph.insert_before(before, nodes)
        return value

    def _part(self, name: str, dtype: ir.DataType, shape: tuple[int, int], read: Reader, *, shared: bool) -> ir.Value:
        def make(name: str) -> ir.TensorProtocol:
            return lazy_tensor(name, dtype, shape, lambda: read().view(dtype.numpy()).reshape(shape))

        return self._initializer(read if shared else name, name, make)

    def _constant(self, array: NDArray[Any]) -> ir.Value:
        name = f"rotation.{'hadamard' if array is HADAMARD else '_'.join(map(str, array))}"
        return self._initializer(name, name, lambda name: ir.Tensor(array, name=name))

    def _initializer(self, key: Hashable, name: str, make: Callable[[str], ir.TensorProtocol]) -> ir.Value:
        if key not in self._shared:
            while name in self._graph.initializers:  # an edited export may still use that of an earlier weight
                name += "_"
            tensor = make(name)
            self._shared[key] = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            self._graph.register_initializer(self._shared[key])
        return self._shared[key]


@dataclass(frozen=True)
class RotatedNodes:
    """Nodes that are wired as `RotatedWriter` wires them, with the same constants."""

    chain: tuple[ir.Node, ...]
    labelled: ir.Node
    values: tuple[ir.Value, ...]  # in the order of `Weight.parts`
    inputs: int


def rotated_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes of every rotated weight, which constant folding must leave."""
    ends = (find_rotated(node.outputs[0]) for node in graph if node.op_type == CHAIN[-1])
    return {node for found in ends if found for node in found.chain}


def find_rotated(matrix: ir.Value) -> RotatedNodes | None:
    """Return the nodes that compute a value, or None unless that is a rotated weight."""
    chain: list[ir.Node] = []
    value: ir.Value | None = matrix
    for op_type in (*reversed(CHAIN), "DequantizeLinear"):
        node = value.producer() if value else None
        if node is None or node.op_type != op_type or (chain and len(node.outputs[0].uses()) > 1):
            return None
        chain.insert(0, node)
        value = node.inputs[0]
    labelled, *chain = chain
    if not is_constant(matrix) or any(node.attributes for node in chain):
        return None
    parts = _find_parts(labelled, chain[SMOOTHED])
    if parts is None or len(shape := constant_shape(matrix)) != 2 or len(grid := constant_shape(parts[-1])) != 2:
        return None
    (outputs, inputs), (segments, filled) = shape, grid
    expected = [(outputs, segments * filled), (outputs, segments), (outputs, segments * filled // STEP_GROUP)]
    if not segments or inputs % segments or filled != count_blocks(inputs // segments) * BLOCK:
        return None
    if [constant_shape(part) for part in parts[:-1]] != expected[: len(parts) - 1]:
        return None
    pairs = zip(chain, _operands(outputs, inputs, segments), strict=True)
    if not all(node is chain[SMOOTHED] or _takes(node, arrays) for node, arrays in pairs):
        return None
    return RotatedNodes(tuple(chain), labelled, parts, inputs)


def _find_parts(labelled: ir.Node, smoothed: ir.Node) -> tuple[ir.Value, ...] | None:
    """Return the initializers of the codes, the scales, any steps and the smoothing scales."""
    cast = smoothed.inputs[1].producer() if smoothed.inputs[1] else None
    if cast is None or not casts_to_float32(cast) or (smoothing := cast.inputs[0]) is None:
        return None
    filled = (0, *constant_shape(smoothing))[-1]
    codes, scales, *_ = labelled.inputs
    parts = [codes, scales, smoothing]
    block_sizes = {labelled: filled}
    if scales and (inner := scales.producer()) and inner.op_type == labelled.op_type:
        parts[1:2] = inner.inputs[1], inner.inputs[0]
        block_sizes = {labelled: STEP_GROUP, inner: filled // STEP_GROUP}
    for node, size in block_sizes.items():
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        if len(node.inputs) != 2 or {"axis": 1} | given != {"axis": 1, "block_size": size}:
            return None
    initializers = tuple(part for part in parts if part is not None and part.producer() is None)
    return initializers if len(initializers) == len(parts) else None


def _takes(node: ir.Node, arrays: list[NDArray[Any]]) -> bool:
    given = [tensor_of(x).numpy() if x is not None and x.producer() is None else () for x in node.inputs[1:]]
    return len(given) == len(arrays) and all(map(np.array_equal, given, arrays))
