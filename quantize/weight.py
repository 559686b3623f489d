"""The one type for a weight's numbers, in any format and from any source."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, Format

Reader = Callable[[], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix with one row for each output. Its value is `(codes - zeros[:, groups]) * scales[:, groups]`.

    Each part is a function that reads it anew, so that a model is never in memory whole. `load` reads them once.
    """

    format: Format
    shape: tuple[int, ...]  # [outputs, inputs]
    codes: Reader  # [outputs, inputs], of `format.code_dtype`
    scales: Reader | None = None  # [outputs, groups]
    zeros: Reader | None = None  # [outputs, groups], uint8
    g_idx: NDArray[Any] | None = None  # each input's group, for a foreign weight; None is runs of `GROUP`

    def __post_init__(self) -> None:
        if (self.scales is not None, self.zeros is not None) != (self.format.is_quantized, self.format.has_zeros):
            raise ValueError(f"These are not the parts of a weight in {self.format.name}.")

    @classmethod
    def of(cls, format: Format, *arrays: NDArray[Any]) -> "Weight":
        """Wrap the codes, and then any scales and zero points, that are already in memory."""
        codes, scales, zeros = (*map(_constant, arrays), None, None)[:3]
        assert codes is not None
        return cls(format, arrays[0].shape, codes, scales, zeros)

    @classmethod
    def deferred(cls, format: Format, shape: tuple[int, ...], make: Callable[[], "Weight"]) -> "Weight":
        """Return a weight that calls `make` whenever one of its parts is read."""

        def part(role: str) -> Reader:
            return lambda: make().parts[role]()

        scales = part("scales") if format.is_quantized else None
        zeros = part("zeros") if format.has_zeros else None
        return cls(format, shape, part("codes"), scales, zeros)

    @property
    def parts(self) -> dict[str, Reader]:
        """The readers of the parts that the format has, in the order that `DequantizeLinear` takes them."""
        parts = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros}
        return {role: read for role, read in parts.items() if read is not None}

    @property
    def groups(self) -> NDArray[Any]:
        """The column of `scales` and `zeros` for each input."""
        return np.arange(self.shape[-1]) // GROUP if self.g_idx is None else self.g_idx

    def arrays(self) -> list[NDArray[Any]]:
        """Read each of `parts`."""
        return [read() for read in self.parts.values()]

    def load(self) -> "Weight":
        """Return the same weight with its parts in memory."""
        return replace(Weight.of(self.format, *self.arrays()), g_idx=self.g_idx)

    def map(self, change: Callable[[NDArray[Any]], NDArray[Any]], shape: tuple[int, ...]) -> "Weight":
        """Return a weight of `shape`, each part of which is `change` of this one's. Nothing is read yet."""

        def changed(read: Reader) -> Reader:
            return lambda: change(read())

        parts: dict[str, Any] = {role: changed(read) for role, read in self.parts.items()}
        return replace(self, shape=shape, **parts)

    def take_outputs(self, rows: slice | NDArray[Any]) -> "Weight":
        """Return a weight with only these rows."""
        count = len(np.arange(self.shape[0])[rows])
        return self.map(lambda array: array[rows], (count, self.shape[1]))

    def dequantize(self) -> NDArray[np.float32]:
        """Return the matrix that the parts stand for."""
        values = self.codes().astype(np.float32)
        if self.zeros is not None:
            values -= self._for_each_input(self.zeros())
        if self.scales is not None:
            values *= self._for_each_input(self.scales())
        return values

    def _for_each_input(self, by_group: NDArray[Any]) -> NDArray[Any]:
        by_group = by_group.astype(np.float32)
        return by_group.repeat(GROUP, axis=1)[:, : self.shape[1]] if self.g_idx is None else by_group[:, self.g_idx]


def _constant(array: NDArray[Any]) -> Reader:
    return lambda: array
