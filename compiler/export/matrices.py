"""A checkpoint's matrices, cut and joined without being read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.export.quantized.stored import Stored

Reader = Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class Floats:
    """A matrix that is not quantized."""

    dtype: ir.DataType
    read: Reader  # [outputs, inputs]


def keep_outputs(matrix: Floats | Stored, kept: slice) -> Floats | Stored:
    """Some of its rows."""

    def cut(read: Reader) -> Reader:
        return lambda: read()[kept]

    if isinstance(matrix, Floats):
        return replace(matrix, read=cut(matrix.read))
    zeros = cut(matrix.zeros) if matrix.zeros else None
    return replace(matrix, codes=cut(matrix.codes), scales=cut(matrix.scales), zeros=zeros)
