"""Convert an MoE's down projection between the graph's order and the kernels'.

The graph has it as [outputs, experts * inputs]. The kernels take it as [experts * outputs, inputs], with each
expert's outputs padded to whole panels, so that an expert's weights lie together.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.lower.constants import Origin
from precast.quantize.weight import Weight
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.tiling import round_up
from precast.targets.ops import MatrixOperand


def split_matrix(matrix: MatrixOperand, experts: int) -> MatrixOperand:
    """Return the operand with the kernels' shape. It keeps its name."""
    return replace(matrix, outputs=experts * round_up(matrix.outputs, PANEL), inputs=matrix.inputs // experts)


def split_origin(origin: Origin, experts: int) -> Origin:
    """Return an origin that reads the down projection in the kernels' order."""

    def split(array: NDArray[Any]) -> NDArray[Any]:
        padded = np.pad(array, [(0, -len(array) % PANEL), (0, 0)])
        return np.concatenate(np.split(padded, experts, axis=1))

    def read() -> Weight:
        whole = origin.read()
        return Weight.of(whole.format, *map(split, whole.arrays()))

    return replace(origin, read=read)


def rejoin(weight: Weight, outputs: int, inputs: int) -> Weight:
    """Put a down projection back in the graph's order, where its shape is [outputs, inputs]."""
    experts = inputs // weight.shape[1]
    return weight.map(
        lambda array: np.concatenate(np.split(array, experts), axis=1)[:outputs], (outputs, inputs)
    ).load()
