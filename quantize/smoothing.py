"""Smoothing scales, as in AWQ: scale up the weights of the busiest inputs, and fold the inverse into what makes them.

The graph keeps its nodes, so a calibrated plan has the same kernels as any other.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.quantize.graph import trace
from precast.quantize.rtn import Floats

LARGEST_SCALE = 8.0
POWER = 0.15


@dataclass(frozen=True)
class Fold:
    """An initializer that an activation is proportional to: a norm's scale, or a matrix by its outputs."""

    initializer: ir.Value
    channels: NDArray[np.intp]  # for each feature of the activation; attention heads may share one


def find_fold(matmuls: Sequence[ir.Node], inputs: int, matrices: Collection[ir.Value]) -> Fold | None:
    """Return the norm or the one of `matrices` that can scale the matmuls' shared input with no other effect."""
    value = matmuls[0].inputs[0]
    channels = np.arange(inputs)
    if value is None or set(value.consumers()) != set(matmuls) or (node := value.producer()) is None:
        return None
    if node.op_type == "RMSNormalization":
        scale = node.inputs[1]
        if scale is None or len(scale.uses()) > 1 or (tensor := scale.const_value) is None:
            return None
        return Fold(scale, channels) if (tensor.dtype, tensor.shape.numpy()) == (ir.DataType.FLOAT, (inputs,)) else None
    sources = node.inputs if node.op_type == "Mul" else ()
    rows = inputs
    if node.op_type == "Attention":
        heads, kv_heads = (node.attributes[name].as_int() for name in ("q_num_heads", "kv_num_heads"))
        sources = [node.inputs[2]]
        rows = inputs // heads * kv_heads
        channels = np.arange(rows).reshape(kv_heads, -1).repeat(heads // kv_heads, axis=0).ravel()
    for source in sources:
        maker = source.producer() if source is not None and len(source.uses()) == 1 else None
        if maker is not None and maker.op_type == "MatMul" and (operand := maker.inputs[1]) is not None:
            root, flipped = trace(operand)
            if root in matrices and root.const_value is not None and root.const_value.shape[not flipped] == rows:
                return Fold(root, channels)
    return None


def choose_smoothing_scales(activity: Floats, matrix: Floats, fold: Fold) -> Floats:
    """Return a factor for each channel's weights, given the Hessian's diagonal and the [inputs, outputs] matrix.

    A group's step grows with the mean of (scale * weight)², and an input's error costs activity / scale². The product
    of the two sums is least where scale⁴ = activity / weight². GPTQ already makes up for part of a busy input's
    error, so a milder power than that quarter measures better.
    """
    squares = np.square(matrix)
    sizes = squares @ (1 / np.maximum(squares.mean(axis=0), 1e-20))  # each output has scales of its own
    activities, weights = (np.bincount(fold.channels, x) + 1e-20 for x in (activity, sizes))
    scales = (activities / weights) ** POWER
    bounded: Floats = (scales / np.median(scales)).clip(1 / LARGEST_SCALE, LARGEST_SCALE).astype(np.float32)
    return bounded
