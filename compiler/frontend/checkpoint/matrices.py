"""A checkpoint's matrices, cut and joined without being read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.quantized.stored import Stored
from precast.quantize.formats import GROUP
from precast.runtime.errors import ModelError

Reader = Callable[[], NDArray[Any]]
OUTPUTS, INPUTS = range(2)


@dataclass(frozen=True)
class Floats:
    """A matrix that is not quantized."""

    dtype: ir.DataType
    read: Reader  # [outputs, inputs]. For `join`, it may be a stack of those


def keep_outputs(matrix: Floats | Stored, kept: slice) -> Floats | Stored:
    """Some of its rows."""

    def cut(read: Reader) -> Reader:
        return lambda: read()[kept]

    if isinstance(matrix, Floats):
        return replace(matrix, read=cut(matrix.read))
    zeros = cut(matrix.zeros) if matrix.zeros else None
    return replace(matrix, codes=cut(matrix.codes), scales=cut(matrix.scales), zeros=zeros)


def join(name: str, matrices: Sequence[Floats | Stored], axis: int, padding: int) -> Floats | Stored:
    """Experts' matrices end to end along their `OUTPUTS` or `INPUTS`, each followed by `padding` zeros."""
    floats = [matrix for matrix in matrices if isinstance(matrix, Floats)]
    if len(floats) == len(matrices) and len({matrix.dtype for matrix in floats}) == 1:
        return Floats(floats[0].dtype, _joined([matrix.read for matrix in floats], axis, padding))
    stored = [matrix for matrix in matrices if isinstance(matrix, Stored)]
    if floats or padding or not all(_alike(matrix, stored[0]) for matrix in stored):
        raise ModelError(
            f"The experts of {name} are not all in one format, in groups of {GROUP} consecutive inputs "
            "(act-order is not). Compile from the unquantized model."
        )
    groups = stored[0].groups
    if axis == INPUTS:
        groups = np.concatenate([groups + expert * (int(groups[-1]) + 1) for expert in range(len(stored))])
    codes, scales = _joined([x.codes for x in stored], axis), _joined([x.scales for x in stored], axis)
    zeros = [x.zeros for x in stored if x.zeros]
    return Stored(stored[0].format, codes, scales, _joined(zeros, axis) if zeros else None, groups)


def _alike(matrix: Stored, first: Stored) -> bool:
    in_order = (np.diff(matrix.groups) >= 0).all()
    return bool(in_order) and matrix.format == first.format and np.array_equal(matrix.groups, first.groups)


def _joined(readers: Sequence[Reader], axis: int, padding: int = 0) -> Reader:
    def read() -> NDArray[Any]:
        parts = [part for array in (reader() for reader in readers) for part in array.reshape(-1, *array.shape[-2:])]
        widths = [(0, padding if own == axis else 0) for own in (OUTPUTS, INPUTS)]
        return np.concatenate([np.pad(part, widths) for part in parts] if padding else parts, axis)

    return read
