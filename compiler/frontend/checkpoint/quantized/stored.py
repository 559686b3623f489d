"""A quantized matrix as a checkpoint has it, whatever the scheme, and how the kernels' formats hold its values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.quantize.formats import GROUP, Weights
from precast.runtime.errors import ModelError


@dataclass(frozen=True)
class Stored:
    """Its value is `(codes - zeros[:, groups]) * scales[:, groups]`. Only the codes are large, so they are lazy."""

    format: str
    codes: Callable[[], NDArray[Any]]  # [outputs, inputs], as `Weights` has them
    scales: Callable[[], NDArray[Any]]  # [outputs, groups], of any float type
    zeros: Callable[[], NDArray[np.uint8]] | None  # likewise, for int4
    groups: NDArray[Any]  # [inputs]


Scheme = Callable[[Checkpoint, str, int, int], Stored | None]
"""From a module's name, outputs and inputs to its matrix, or to None if it was left in float."""


class Held:
    """A `Stored` matrix in groups of 32 with float16 scales, and what must go around the matmul to keep its value."""

    def __init__(self, module: str, stored: Stored) -> None:
        self._stored = stored
        order = np.argsort(stored.groups, kind="stable")
        self.order = order if (np.diff(stored.groups) < 0).any() else None  # of the inputs, for act-order
        self._groups = stored.groups[order][::GROUP]
        scales = stored.scales().astype(np.float32)
        if self._groups.min() < 0 or stored.groups.max() >= scales.shape[1]:
            raise ModelError(f"{module} refers to groups that it has no scales for. Download the model again.")
        if not np.array_equal(self._groups.repeat(GROUP)[: len(order)], stored.groups[order]):
            raise ModelError(
                f"{module} is quantized in groups that are not a multiple of {GROUP} inputs, which the kernels need. "
                "Compile from the unquantized model."
            )
        if not np.isfinite(scales).all():
            raise ModelError(f"{module} has NaN or infinite scales. Use an undamaged copy of the model.")
        self.gains: NDArray[np.float32] | None = None  # of the outputs, for scales that float16 cannot hold
        if not _fits_float16(scales):
            largest = np.abs(scales).max(axis=1)
            # A row's only scale moves out whole. Else a power of two moves out, which changes no digits.
            alone = (scales == scales[:, :1]).all(axis=1) & (largest > 0)
            self.gains = np.where(alone, scales[:, 0], np.ldexp(np.float32(1), np.frexp(largest)[1]))
        self.exact = _fits_float16(self._wide_scales())

    def codes(self) -> NDArray[Any]:
        codes = self._stored.codes()
        return codes if self.order is None else codes[:, self.order]

    def scales(self) -> NDArray[np.float16]:
        return self._wide_scales()[:, self._groups].astype(np.float16)

    def zeros(self) -> NDArray[np.uint8]:
        assert self._stored.zeros is not None
        return self._stored.zeros()[:, self._groups]

    def weights(self) -> Weights:
        return Weights(self.codes(), self.scales(), self.zeros() if self._stored.zeros else None)

    def _wide_scales(self) -> NDArray[np.float32]:
        scales = self._stored.scales().astype(np.float32)
        return scales if self.gains is None else scales / self.gains[:, None]


def unpack_words(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Each row of int32 words as its 4-bit or 8-bit fields, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(words), -1)


def signed(codes: NDArray[np.uint8]) -> NDArray[np.int8]:
    """8-bit codes, less a zero point of 128."""
    return (codes ^ np.uint8(128)).view(np.int8)


def asymmetric_int8(module: str) -> ModelError:
    return ModelError(
        f"{module} has 8-bit weights with zero points, and the kernels' int8 is symmetric. "
        "Compile from the unquantized model."
    )


def count_words(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def _fits_float16(values: NDArray[np.float32]) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float16), values)
