"""Keep rounded matrices on disk, so that calibrating a model never holds it in memory."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np

from precast.quantize.formats import Weights
from precast.quantize.graph import Weight


class WeightStore(MutableMapping[Weight, Weights]):
    """A dictionary whose values are files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0
        self._parts: dict[Weight, list[tuple[Path, np.dtype[Any], tuple[int, ...]]]] = {}

    def __setitem__(self, weight: Weight, rounded: Weights) -> None:
        if weight in self._parts:
            del self[weight]
        self._parts[weight] = []
        for array in (rounded.codes, rounded.scales, rounded.zeros):
            if array is not None:
                self._written += 1
                (path := self._folder / str(self._written)).write_bytes(array.tobytes())
                self._parts[weight].append((path, array.dtype, array.shape))

    def __getitem__(self, weight: Weight) -> Weights:
        parts = self._parts[weight]
        return Weights(*(np.fromfile(path, np.uint8).view(dtype).reshape(shape) for path, dtype, shape in parts))

    def __delitem__(self, weight: Weight) -> None:
        for path, _, _ in self._parts.pop(weight):
            path.unlink()

    def __contains__(self, weight: object) -> bool:
        return weight in self._parts

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)
