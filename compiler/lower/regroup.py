"""Restate other `DequantizeLinear` weights in the kernels' formats, where that keeps every value."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from precast.compiler.graph.foreign_weights import Conversion, convert, read_dequantize_linear
from precast.compiler.graph.weights import find_initializers, write_weight
from precast.quantize.constants import is_constant
from precast.quantize.formats import UNPACKED
from precast.quantize.graph import matrix_uses


def regroup_weights(model: ir.Model) -> None:
    """Rewrite each weight whose scales serve the whole tensor, one output, or a multiple of 32 inputs."""
    restated: dict[tuple[ir.Value, bool], ir.Value] = {}
    for user, root, transposed in list(matrix_uses(model.graph)):
        is_matmul = user.op_type == "MatMul"
        conversion = _exact_conversion(root, transposed)
        if conversion is None or (conversion.output_scales is not None and not is_matmul):
            continue
        if (root, transposed) not in restated:
            name = f"{root.name}.regrouped{len(restated)}"
            restated[root, transposed] = write_weight(
                model.graph, name, conversion.weight, transposed=False, before=user
            )
        matrix = restated[root, transposed]
        if is_matmul:
            matrix = _insert_before(user, "Transpose", matrix)
        user.replace_input_with(int(is_matmul), matrix)
        if conversion.output_scales is not None:
            _scale_result(model.graph, user, conversion.output_scales)
    if restated:
        RemoveUnusedNodesPass()(model)


def _exact_conversion(root: ir.Value, transposed: bool) -> Conversion | None:
    """Return a matrix's conversion, or None if it needs none or no format holds its values exactly."""
    node = root.producer()
    if not node or node.op_type != "DequantizeLinear" or not is_constant(root) or find_initializers(root, transposed):
        return None
    foreign = read_dequantize_linear(node, transposed)
    if foreign is None or foreign.format == UNPACKED or not np.isfinite(foreign.parts["scales"]()).all():
        return None
    conversion = convert(str(root.name), foreign, scale_each_output=True)
    return None if conversion.scale_error else conversion


def _insert_before(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> ir.Value:
    name = f"{node.outputs[0].name}.{op_type.lower()}"
    node.prepend(ir.node(op_type, inputs, outputs=[output := ir.val(name)], name=name))
    return output


def _scale_result(graph: ir.Graph, node: ir.Node, scales: NDArray[np.float32]) -> None:
    """Turn the node into the `Mul`, so that its output stays what it was, even as an output of the graph."""
    tensor = ir.Tensor(scales, name=f"{node.outputs[0].name}.output_scales")
    graph.register_initializer(constant := ir.val(tensor.name, tensor.dtype, scales.shape, const_value=tensor))
    node.replace_input_with(0, _insert_before(node, "MatMul", *node.inputs))
    node.replace_input_with(1, constant)
    node.op_type = "Mul"
