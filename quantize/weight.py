"""The one type for a weight's numbers, in any format and from any source."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, STEP_GROUP, Format
from precast.quantize.rotation import BLOCK, count_blocks, rotate

Reader = Callable[[], NDArray[Any]]

_ROLES = ("codes", "scales", "zeros", "steps", "mins", "min_steps", "smoothing")


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix with one row for each output. Its value is `(codes - zeros[:, groups]) * scales[:, groups]`.

    In a rotated format it is `rotate(codes * steps * scales) * smoothing`, less the columns that fill each segment to
    whole blocks. The kernels leave the codes as they are, and multiply them by `rotate(input * smoothing)`.

    In a two-level format it is `codes * steps * scales - min_steps * mins`, with each part repeated along its inputs.

    Each part is a function that reads it anew, so that a model is never in memory whole. `load` reads them once.
    """

    format: Format
    shape: tuple[int, ...]  # [outputs, inputs]
    codes: Reader  # of `format.code_dtype`; `part_shapes` has the shapes
    scales: Reader | None = None
    zeros: Reader | None = None  # uint8
    g_idx: NDArray[Any] | None = None  # each input's group, for a foreign weight; None is runs of `GROUP`
    steps: Reader | None = None  # int8, or of a two-level format's `step_type`
    mins: Reader | None = None
    min_steps: Reader | None = None
    smoothing: Reader | None = None  # float16. With several rows, each serves an equal run of the outputs
    segments: int = 1  # equal runs of the inputs, one for each expert, where a row has no more scales than that

    def __post_init__(self) -> None:
        if tuple(self.parts) != _roles(self.format):
            raise ValueError(f"These are not the parts of a weight in {self.format.name}.")

    @classmethod
    def of(cls, format: Format, *arrays: NDArray[Any], inputs: int | None = None) -> "Weight":
        """Wrap parts that are already in memory, in the order of `parts`. Rotated codes may be wider than `inputs`."""
        parts: dict[str, Any] = dict(zip(_roles(format), map(_constant, arrays), strict=True))
        shape = arrays[0].shape if inputs is None else (len(arrays[0]), inputs)
        return cls(format, shape, **parts, segments=arrays[1].shape[1] if format.is_rotated or not format.span else 1)

    @classmethod
    def deferred(
        cls, format: Format, shape: tuple[int, ...], make: Callable[[], "Weight"], segments: int = 1
    ) -> "Weight":
        """Return a weight that calls `make` whenever one of its parts is read."""

        def part(role: str) -> Reader:
            return lambda: make().parts[role]()

        parts: dict[str, Any] = {role: part(role) for role in _roles(format)}
        return cls(format, shape, **parts, segments=segments)

    @property
    def parts(self) -> dict[str, Reader]:
        """The readers of the parts that the format has, in the order that the layout stores them."""
        return {role: read for role in _ROLES if (read := getattr(self, role)) is not None}

    @property
    def part_shapes(self) -> dict[str, tuple[int, int]]:
        """The shape of each of `parts`, for a weight with no `g_idx` and one row of smoothing scales."""
        outputs, inputs = self.shape
        spans = math.ceil(inputs / self.format.span) if self.format.span else self.segments
        runs = math.ceil(inputs / self.format.run)
        columns = {"codes": inputs, "scales": spans, "mins": spans, "zeros": runs, "steps": runs, "min_steps": runs}
        if self.format.is_rotated:
            filled = self.segments * count_blocks(inputs // self.segments) * BLOCK
            columns = {"codes": filled, "scales": self.segments, "steps": filled // STEP_GROUP, "smoothing": filled}
        return {role: (1 if role == "smoothing" else outputs, columns[role]) for role in self.parts}

    @property
    def groups(self) -> NDArray[Any]:
        """The column of `scales` and `zeros` for each input."""
        return np.arange(self.shape[-1]) // GROUP if self.g_idx is None else self.g_idx

    def arrays(self) -> list[NDArray[Any]]:
        """Read each of `parts`."""
        return [read() for read in self.parts.values()]

    def load(self) -> "Weight":
        """Return the same weight with its parts in memory."""
        parts: dict[str, Any] = {role: _constant(read()) for role, read in self.parts.items()}
        return replace(self, **parts)

    def map(self, change: Callable[[NDArray[Any]], NDArray[Any]], shape: tuple[int, ...]) -> "Weight":
        """Return a weight of `shape`, whose parts with a row for each output are `change` of this one's."""

        def changed(read: Reader) -> Reader:
            return lambda: change(read())

        parts: dict[str, Any] = {role: changed(read) for role, read in self.parts.items() if role != "smoothing"}
        return replace(self, shape=shape, **parts)

    def take_outputs(self, rows: slice | NDArray[Any]) -> "Weight":
        """Return a weight with only these rows."""
        count = len(np.arange(self.shape[0])[rows])
        return self.map(lambda array: array[rows], (count, self.shape[1]))

    def take_segment(self, index: int, count: int) -> "Weight":
        """Return one of `count` equal runs of the inputs. Each part must have whole columns for it."""
        shares = [np.split(array, count, axis=1)[index] for array in self.arrays()]
        return Weight.of(self.format, *shares, inputs=self.shape[1] // count)

    def dequantize(self) -> NDArray[np.float32]:
        """Return the matrix that the parts stand for."""
        if self.smoothing is not None:
            return self._unrotate(self.smoothing())
        values = self.codes().astype(np.float32)
        if self.zeros is not None:
            values -= self._for_each_input(self.zeros())
        if self.scales is not None:
            values *= self._for_each_input(self._for_each_run(self.scales, self.steps))
        if self.mins is not None:
            values -= self._for_each_input(self._for_each_run(self.mins, self.min_steps))
        return values

    def integers(self) -> NDArray[np.int8]:
        """Return a rotated weight's codes times their steps."""
        return self.codes() if self.steps is None else self.codes() * self.steps().repeat(STEP_GROUP, axis=1)

    def _unrotate(self, smoothing: NDArray[Any]) -> NDArray[np.float32]:
        outputs, inputs = self.shape
        values = rotate(self.integers().astype(np.float32)).reshape(outputs, self.segments, -1)
        values *= self.parts["scales"]()[:, :, None]
        values.reshape(len(smoothing), -1, smoothing.shape[1])[...] *= smoothing.astype(np.float32)[:, None]
        matrix: NDArray[np.float32] = values[:, :, : inputs // self.segments].reshape(outputs, inputs)
        return matrix

    def _for_each_run(self, scales: Reader, steps: Reader | None) -> NDArray[Any]:
        if steps is None:
            return scales()
        by_span = scales().astype(np.float32)
        by_run = steps().astype(np.float32)
        runs = by_run.shape[1]
        runs_each = self.format.span // self.format.run if self.format.span else runs // by_span.shape[1]
        by_run *= by_span.repeat(runs_each, axis=1)[:, :runs]
        return by_run

    def _for_each_input(self, by_run: NDArray[Any]) -> NDArray[Any]:
        by_run = by_run.astype(np.float32)
        if self.g_idx is not None:
            return by_run[:, self.g_idx]
        return by_run.repeat(self.format.run, axis=1)[:, : self.shape[1]]


def concatenate(weights: Sequence[Weight], axis: int) -> Weight:
    """Join weights of one format: by their outputs (axis 0) if they have the same smoothing scales, or as segments."""
    first = weights[0]
    arrays = [
        first.parts[role]()
        if role == "smoothing" and axis == 0
        else np.concatenate([weight.parts[role]() for weight in weights], axis)
        for role in first.parts
    ]
    return Weight.of(first.format, *arrays, inputs=first.shape[1] * (len(weights) if axis else 1))


def _roles(format: Format) -> tuple[str, ...]:
    has_steps = bool(format.steps or format.step_type)
    mins = format.has_mins, format.has_mins and has_steps
    present = True, format.is_quantized, format.has_zeros, has_steps, *mins, format.is_rotated
    return tuple(role for role, has in zip(_ROLES, present, strict=True) if has)


def _constant(array: NDArray[Any]) -> Reader:
    return lambda: array
