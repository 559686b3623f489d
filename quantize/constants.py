"""Recognize a weight that a graph holds as a chain of nodes, and compute it with few copies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.quantize.formats import FORMAT_LABEL

KEPT = ("Cast", "Transpose", "Identity", "DequantizeLinear")  # folding these would widen or copy a weight
UNROTATING = ("Reshape", "MatMul", "Mul", "Slice")  # these follow a rotated weight's `DequantizeLinear`


def is_constant(value: ir.Value) -> bool:
    """Whether a value is an initializer, or a chain of nodes that makes a weight of initializers."""
    if (node := value.producer()) is None:
        return value.const_value is not None
    in_chain = node.domain == "" and (is_kept(node) or _unrotates(node))
    return in_chain and all(is_constant(x) for x in node.inputs if x is not None)


def is_kept(node: ir.Node) -> bool:
    """Whether constant folding leaves a node, as it does those that are labelled with a weight's format."""
    return node.op_type in KEPT or FORMAT_LABEL in node.metadata_props


def _unrotates(node: ir.Node) -> bool:
    source = node.inputs[0].producer() if node.op_type in UNROTATING and node.inputs[0] else None
    return source is not None and (source.op_type == "DequantizeLinear" or _unrotates(source))


def constant_shape(value: ir.Value) -> tuple[int, ...]:
    """Return a constant's shape without reading it."""
    node = value.producer()
    if node is None:
        assert value.const_value is not None
        return tuple(value.const_value.shape.numpy())
    first, *rest = filter(None, node.inputs)
    if node.op_type == "Reshape":  # a rotated weight ends in one that states both sides
        return tuple(read_constant(rest[0], {}).tolist())
    shape = constant_shape(first)
    if node.op_type == "Transpose":
        return tuple(shape[axis] for axis in node.attributes.get_ints("perm", range(len(shape))[::-1]))
    return shape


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
        case "Reshape":
            return first.reshape(rest[0])
        case "MatMul":
            return np.asarray(first @ rest[0])
        case "Mul":
            return np.asarray(first * rest[0])
        case "Slice":
            return first[..., : rest[1].item()]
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
