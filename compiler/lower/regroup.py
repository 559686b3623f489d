"""Restate other `DequantizeLinear` weights in the kernels' formats, where that keeps every value."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from precast.compiler.frontend.checkpoint.quantized.stored import Held, Stored, signed
from precast.compiler.frontend.onnx.fold import is_constant
from precast.compiler.graph.onnx_file import tensor_of
from precast.compiler.lower.constants import constant_shape, stored_form
from precast.quantize.formats import GROUP
from precast.quantize.graph import GraphQuantizer, matrix_uses
from precast.quantize.stages import read_constant

FORMATS = {"INT8": "int8", "UINT8": "int8", "INT4": "int4", "UINT4": "int4", "FLOAT8E4M3FN": "fp8"}


def regroup_weights(model: ir.Model) -> None:
    """A scale may serve a tensor, an output, or a multiple of 32 inputs."""
    quantizer = GraphQuantizer(model.graph)
    restated: dict[tuple[ir.Value, bool], ir.Value] = {}
    for user, root, transposed in list(matrix_uses(model.graph)):
        node, is_matmul = root.producer(), user.op_type == "MatMul"
        if (
            not node
            or not is_constant(root)
            or stored_form(root, transposed)
            or not (stored := _read(node, transposed))
        ):
            continue
        if not (held := Held(str(root.name), stored)).exact or (held.gains is not None and not is_matmul):
            continue
        if (root, transposed) not in restated:
            name, shape = f"{root.name}.regrouped{len(restated)}", constant_shape(root)
            shape = shape[::-1] if transposed else shape
            restated[root, transposed] = quantizer.add(name, shape, stored.format, held.weights, before=user)
        matrix = restated[root, transposed]
        if is_matmul:
            matrix = _insert_before(user, "Transpose", matrix)
        user.replace_input_with(int(is_matmul), matrix)
        if held.gains is not None:
            _scale_result(model.graph, user, held.gains)
    if restated:
        RemoveUnusedNodesPass()(model)


def _read(node: ir.Node, transposed: bool) -> Stored | None:
    """None if no format holds it."""
    codes, scales, zeros = (*node.inputs, None)[:3]
    if (
        node.op_type != "DequantizeLinear"
        or not codes
        or not scales
        or codes.producer()
        or len(constant_shape(codes)) != 2
    ):
        return None
    kind, block = tensor_of(codes).dtype.name, node.attributes.get_int("block_size", 0)
    by_inputs = node.attributes.get_int("axis", 1) % 2 != transposed
    outputs, inputs = constant_shape(codes)[:: -1 if transposed else 1]
    by_tensor = np.prod(constant_shape(scales)) == 1
    if kind not in FORMATS or not (by_tensor or (by_inputs and block % GROUP == 0 if block else not by_inputs)):
        return None
    groups = np.arange(inputs) // (block or inputs)

    def read(value: ir.Value) -> NDArray[Any]:
        """[outputs, inputs or groups]."""
        array = read_constant(value, {})
        array = array.reshape(-1, 1) if array.ndim < 2 else array.T if transposed else array
        return np.broadcast_to(array, (outputs, array.shape[1]))

    def points() -> NDArray[Any]:
        return read(zeros).astype(np.float32) if zeros else np.zeros(read(scales).shape)

    def nibbles(array: NDArray[Any]) -> NDArray[np.uint8]:
        return (array.astype(np.int8) + (8 if kind == "INT4" else 0)).astype(np.uint8)

    if not np.isfinite(read(scales)).all():
        return None
    if FORMATS[kind] == "int4":
        return Stored("int4", lambda: nibbles(read(codes)), lambda: read(scales), lambda: nibbles(points()), groups)
    if (points() != (128 if kind == "UINT8" else 0)).any():
        return None
    centre = signed if kind == "UINT8" else np.asarray
    return Stored(FORMATS[kind], lambda: centre(read(codes)), lambda: read(scales), None, groups)


def _insert_before(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> ir.Value:
    name = f"{node.outputs[0].name}.{op_type.lower()}"
    node.prepend(ir.node(op_type, inputs, outputs=[output := ir.val(name)], name=name))
    return output


def _scale_result(graph: ir.Graph, node: ir.Node, gains: NDArray[np.float32]) -> None:
    """The node becomes the `Mul`, so that its output stays what it was, even as an output of the graph."""
    tensor = ir.Tensor(gains, name=f"{node.outputs[0].name}.gains")
    graph.register_initializer(constant := ir.val(tensor.name, tensor.dtype, gains.shape, const_value=tensor))
    node.replace_input_with(0, _insert_before(node, "MatMul", *node.inputs))
    node.replace_input_with(1, constant)
    node.op_type = "Mul"
