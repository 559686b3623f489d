"""Convert an MoE's down projection between the graph's order and the kernels'.

The graph has it as [outputs, experts * inputs]. The kernels take it as [experts * outputs, inputs], with each
expert's outputs padded to whole panels, so that an expert's weights lie together.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from precast.compiler.lower.constants import Origin
from precast.quantize.formats import FLOAT32
from precast.quantize.weight import Weight
from precast.targets import ops
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.tiling import round_up
from precast.targets.ops import MatrixOperand


def split_matrix(matrix: MatrixOperand, experts: int) -> MatrixOperand:
    """Return the operand with the kernels' shape. It keeps its name."""
    return replace(matrix, outputs=experts * round_up(matrix.outputs, PANEL), inputs=matrix.inputs // experts)


def split_origin(origin: Origin, experts: int) -> Origin:
    """Return an origin that reads the down projection in the kernels' order."""

    def split(role: str, array: NDArray[Any]) -> NDArray[Any]:
        if role == "smoothing":
            return array.reshape(experts, -1)
        mode: Literal["edge", "constant"] = "edge" if role == "steps" else "constant"  # zero may be no step
        padded = np.pad(array, [(0, -len(array) % PANEL), (0, 0)], mode)
        return np.concatenate(np.split(padded, experts, axis=1))

    def read() -> Weight:
        whole = origin.read()
        arrays = [split(role, read()) for role, read in whole.parts.items()]
        return Weight.of(whole.format, *arrays, inputs=whole.shape[1] // experts)

    return replace(origin, read=read)


def rejoin(weight: Weight, outputs: int) -> Weight:
    """Put a weight back in the graph's order, where it has this many outputs."""
    if weight.shape[0] == outputs:
        return weight
    experts = weight.shape[0] // round_up(outputs, PANEL)
    arrays = [
        read().reshape(1, -1) if role == "smoothing" else np.concatenate(np.split(read(), experts), axis=1)[:outputs]
        for role, read in weight.parts.items()
    ]
    return Weight.of(weight.format, *arrays, inputs=experts * weight.shape[1])


def widen_unsplit(calls: list[ops.Op], origins: dict[ops.Array | MatrixOperand, Origin]) -> list[ops.Op]:
    """Put in float32 each weight that has scales for each expert but is no `MoE`'s down, since no kernel reads that."""
    widened = {}
    for matrix in ops.operands(tuple(calls)):
        if isinstance(matrix, MatrixOperand) and matrix.experts > 1 and (origin := origins.get(matrix)):
            widened[matrix] = MatrixOperand(f"{matrix.name}_float", FLOAT32, matrix.outputs, matrix.inputs)
            origins[widened[matrix]] = Origin(partial(_as_float, origin))
    return [ops.substitute(op, widened) for op in calls] if widened else calls


def _as_float(origin: Origin) -> Weight:
    return Weight.of(FLOAT32, origin.read().dequantize())
