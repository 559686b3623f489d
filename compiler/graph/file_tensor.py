"""A tensor that stays in its file until it is read."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from precast.runtime.errors import ModelError

SLAB_BYTES = 32 << 20  # mapped at a time, to read some columns of a matrix


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file. It is read rather than mapped, so that memory holds one tensor and not the whole model."""

    path: Path
    offset: int
    dtype: ir.DataType
    shape: tuple[int, ...]
    row_stride: int | None = field(default=None, kw_only=True)  # in bytes, if it is some columns of a wider matrix

    def __post_init__(self) -> None:
        if (size := self.path.stat().st_size) < self.offset + self.nbytes:
            raise ModelError(
                f"{self.path} is cut short: it has {size:,} bytes, and a tensor ends at {self.offset + self.nbytes:,}. "
                "Download or copy it again."
            )

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.dtype.bitwidth / 8)

    def unstack(self) -> list[Self]:
        """Return the tensors along its first axis."""
        step = self.nbytes // self.shape[0]
        return [replace(self, offset=self.offset + i * step, shape=self.shape[1:]) for i in range(self.shape[0])]

    def read(self) -> np.ndarray[Any, Any]:
        """Return the tensor's values, with types narrower than a byte unpacked."""
        raw = self.read_bytes()
        if self.dtype.bitwidth < 8:
            return np.asarray(ir.PackedTensor(raw, self.dtype, shape=ir.Shape(self.shape)).numpy())
        return raw.view(self.dtype.numpy()).reshape(self.shape)

    def read_bytes(self) -> np.ndarray[Any, Any]:
        """Return the tensor as the file stores it."""
        if self.row_stride is None:
            return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        rows = np.empty((self.shape[0], self.nbytes // self.shape[0]), np.uint8)
        step = max(SLAB_BYTES // self.row_stride, 1)
        for first in range(0, len(rows), step):
            slab = rows[first : first + step]
            length = (len(slab) - 1) * self.row_stride + slab.shape[1]
            mapped = np.memmap(self.path, np.uint8, "r", self.offset + first * self.row_stride, length)
            slab[:] = np.ndarray(slab.shape, np.uint8, mapped, strides=(self.row_stride, 1))
        return rows.ravel()

    def column_part(self, index: int, parts: int) -> Self:
        """Return one of a matrix's equal runs of columns, which can be read without the others."""
        rows, columns = self.shape
        stride = self.nbytes // rows
        start = self.offset + index * stride // parts
        return replace(self, offset=start, shape=(rows, columns // parts), row_stride=stride)
