"""Compute a weight that a graph holds as a chain of casts, transposes and dequantization, with few copies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def initializer_of(constant: ir.Value) -> ir.Value:
    """Return the initializer that such a chain starts from."""
    while (node := constant.producer()) and (source := node.inputs[0]):
        constant = source
    return constant


def read_constant(value: ir.Value, replaced: Mapping[ir.Value, NDArray[Any]]) -> NDArray[Any]:
    """Return the value of such a chain, with `replaced` standing in for those initializers."""
    if (node := value.producer()) is None:
        assert value.const_value is not None
        return replaced[value] if value in replaced else value.const_value.numpy()
    first, *rest = (read_constant(x, replaced) for x in node.inputs if x is not None)
    match node.op_type:
        case "Cast":
            return first.astype(ir.DataType(node.attributes["to"].as_int()).numpy(), copy=False)
        case "Transpose":
            return first.transpose(node.attributes.get_ints("perm", range(first.ndim)[::-1]))
        case "DequantizeLinear":
            return _dequantize(node, first, *rest)
        case "ConstantOfShape":
            return np.broadcast_to(node.attributes["value"].as_tensor().numpy(), tuple(first))
        case "Sub":
            return np.asarray(first - rest[0])
    assert node.op_type == "Identity", "every other constant has been folded"
    return first


def _dequantize(node: ir.Node, codes: NDArray[Any], scales: NDArray[Any], zeros: Any = None) -> NDArray[Any]:
    axis = node.attributes.get_int("axis", 1) if scales.size > 1 else 0
    block_size = node.attributes.get_int("block_size", 0)
    values = np.moveaxis(codes, axis, -1).astype(np.float32)

    def spread(part: NDArray[Any]) -> NDArray[np.float32]:
        wide = part.astype(np.float32)
        return np.moveaxis(wide, axis, -1).repeat(block_size, axis=-1)[..., : values.shape[-1]] if block_size else wide

    if zeros is not None:
        values -= spread(zeros)
    values *= spread(scales)
    return np.moveaxis(values, -1, axis).astype(scales.dtype, copy=False)
