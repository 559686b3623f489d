"""A tensor that stays in its file until it is read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.runtime.errors import ModelError


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file. It is read rather than mapped, so that memory holds one tensor and not the whole model."""

    path: Path
    offset: int
    dtype: ir.DataType
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if (size := self.path.stat().st_size) < self.offset + self.nbytes:
            raise ModelError(
                f"{self.path} is cut short: it has {size:,} bytes, and a tensor ends at {self.offset + self.nbytes:,}. "
                "Download or copy it again."
            )

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.dtype.bitwidth / 8)

    def read(self) -> np.ndarray[Any, Any]:
        """Return the tensor's values, with types narrower than a byte unpacked."""
        raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if self.dtype.bitwidth < 8:
            return np.asarray(ir.PackedTensor(raw, self.dtype, shape=ir.Shape(self.shape)).numpy())
        return raw.view(self.dtype.numpy()).reshape(self.shape)
