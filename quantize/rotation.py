"""The Hadamard transform that rotated formats apply to weights and activations alike.

It spreads an outlier over its block, so one scale serves a whole token. It is its own inverse, so it leaves each
product unchanged.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK = 64
"""The number of consecutive inputs that are rotated together. A row is filled with zeros to whole blocks."""


def count_blocks(inputs: int) -> int:
    """Return how many blocks cover a row of `inputs` weights."""
    return -(-inputs // BLOCK)


def hadamard() -> NDArray[np.float32]:
    """Return Sylvester's orthonormal Hadamard matrix, whose entries are exactly 1/8 or -1/8."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < BLOCK:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(BLOCK**0.5)


def rotate(rows: NDArray[Any]) -> NDArray[Any]:
    """Rotate each block of the last axis. Of integers below 2**18, the result is exact in any order of addition."""
    rotated: NDArray[Any] = (rows.reshape(-1, BLOCK) @ hadamard()).reshape(rows.shape)
    return rotated
