"""The matrix that ends a mixture of experts, in the graph's order and in the kernels'.

The graph has it as [outputs, experts * inputs]. The kernels take it as [experts * outputs, inputs], with each
expert's outputs padded to whole panels, so that an expert's weights lie together.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.lower.constants import Origin
from precast.quantize.weight import Weight
from precast.targets.layout.panels import PANEL, round_up
from precast.targets.ops import MatrixOperand


def split_matrix(matrix: MatrixOperand, experts: int) -> MatrixOperand:
    """The operand, which keeps its name."""
    return replace(matrix, outputs=experts * round_up(matrix.outputs, PANEL), inputs=matrix.inputs // experts)


def split_origin(origin: Origin, experts: int) -> Origin:
    """How to read that operand."""

    def split(array: NDArray[Any]) -> NDArray[Any]:
        padded = np.pad(array, [(0, -len(array) % PANEL), (0, 0)])
        return np.concatenate(np.split(padded, experts, axis=1))

    def read() -> Weight:
        whole = origin.read()
        return Weight.of(whole.format, *map(split, whole.arrays()))

    return replace(origin, read=read)


def rejoin(weight: Weight, outputs: int, inputs: int) -> Weight:
    """Undo the split, given the matrix's shape in the graph."""
    experts = inputs // weight.shape[1]
    return weight.map(
        lambda array: np.concatenate(np.split(array, experts), axis=1)[:outputs], (outputs, inputs)
    ).load()
