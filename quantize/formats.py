"""The formats that a weight matrix can be held in, and what its numbers mean in each."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

GROUP = 32
"""Consecutive inputs that share a scale. The kernels round activations in the same groups."""

FLOAT_FORMATS: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
INTEGER_FORMATS = ("int8", "int4")
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


class QuantizeError(ValueError):
    """The weights cannot be held in the format asked for."""


@dataclass(frozen=True)
class Weights:
    """A matrix with one row for each output. Its value is `(codes - zeros) * scales`, group by group.

    A float format has codes alone, int8 and fp8 add scales, and int4 (codes from 0 to 15) adds zeros too.
    The last group of a row may be short.
    """

    codes: NDArray[Any]  # [outputs, inputs]
    scales: NDArray[np.float16] | None = None  # [outputs, groups]
    zeros: NDArray[np.uint8] | None = None  # [outputs, groups]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """Those that the format has, in order."""
        return [array for array in (self.codes, self.scales, self.zeros) if array is not None]

    def dequantize(self) -> NDArray[np.float32]:
        """The matrix that these numbers stand for."""
        values = self.codes.astype(np.float32)
        inputs = values.shape[1]
        if self.zeros is not None:
            values -= self.zeros.repeat(GROUP, axis=1)[:, :inputs]
        if self.scales is not None:
            values *= self.scales.repeat(GROUP, axis=1)[:, :inputs]
        return values


def count_groups(inputs: int) -> int:
    """How many groups cover a row of `inputs` weights."""
    return -(-inputs // GROUP)
