"""Keep rounded matrices on disk, so that calibrating a model never holds it in memory."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path

import msgspec
import numpy as np

from precast.quantize.formats import Weights
from precast.quantize.graph import Weight


def encode_weights(rounded: Weights) -> bytes:
    """For a file or the build cache."""
    return msgspec.msgpack.encode([(array.dtype.name, array.shape, array.tobytes()) for array in rounded.arrays])


def decode_weights(content: bytes) -> Weights:
    """The inverse. Its arrays are read-only."""
    return Weights(*(np.ndarray(shape, dtype, data) for dtype, shape, data in msgspec.msgpack.decode(content)))


class WeightStore(MutableMapping[Weight, Weights]):
    """A dictionary whose values are files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0
        self._paths: dict[Weight, Path] = {}

    def __setitem__(self, weight: Weight, rounded: Weights) -> None:
        self._written += 1
        self._paths.setdefault(weight, self._folder / str(self._written)).write_bytes(encode_weights(rounded))

    def __getitem__(self, weight: Weight) -> Weights:
        return decode_weights(self._paths[weight].read_bytes())

    def __delitem__(self, weight: Weight) -> None:
        self._paths.pop(weight).unlink()

    def __contains__(self, weight: object) -> bool:
        return weight in self._paths

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
