"""Cut an array with a row for each output into panels, and back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.targets.layout.tiling import ceil_div

PANEL = 32  # outputs


def count_panels(outputs: int) -> int:
    """Return how many panels hold `outputs` rows of a matrix."""
    return ceil_div(outputs, PANEL)


def translate(octets: NDArray[Any], table: NDArray[Any]) -> NDArray[np.uint8]:
    """Look each byte up in a table of 256, several times faster than NumPy's indexing."""
    return np.frombuffer(octets.tobytes().translate(table.tobytes()), np.uint8).reshape(octets.shape)


def pad(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    """Fill one of a matrix's axes with zeros, up to a multiple."""
    missing = -array.shape[axis] % multiple
    return np.pad(array, [(0, missing if i == axis else 0) for i in range(2)]) if missing else array


def to_panels(array: NDArray[Any]) -> NDArray[Any]:
    """Turn [outputs, columns] into [panels, columns, 32]."""
    return np.ascontiguousarray(pad(array, 0, PANEL).reshape(-1, PANEL, array.shape[1]).transpose(0, 2, 1))


def from_panels(tensor: NDArray[Any]) -> NDArray[Any]:
    """Turn [panels, ..., 32] into [panels * 32, columns]."""
    by_output = tensor.reshape(len(tensor), -1, PANEL).transpose(0, 2, 1)
    return np.ascontiguousarray(by_output).reshape(len(tensor) * PANEL, -1)
