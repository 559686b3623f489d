"""Keep quantized weights on disk, so that calibrating a model never holds it in memory."""

import itertools
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import msgspec
import numpy as np

from precast.quantize.formats import find_format
from precast.quantize.graph import WeightSite
from precast.quantize.weight import Weight


def encode_weight(weight: Weight) -> bytes:
    """Serialize a weight, for a file or the build cache."""
    arrays = [(array.dtype.name, array.shape, array.tobytes()) for array in weight.arrays()]
    return msgspec.msgpack.encode((weight.format.name, weight.shape[1], arrays))


def decode_weight(content: bytes) -> Weight:
    """Return the weight that `encode_weight` serialized. Its arrays are read-only."""
    name, inputs, parts = msgspec.msgpack.decode(content)
    arrays = [np.ndarray(shape, dtype, data) for dtype, shape, data in parts]
    return Weight.of(find_format(name), *arrays, inputs=inputs)


class WeightStore(MutableMapping[WeightSite, Weight]):
    """A dictionary whose values are files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._new_paths = (folder / str(number) for number in itertools.count())
        self._paths: dict[WeightSite, Path] = {}

    def __setitem__(self, site: WeightSite, weight: Weight) -> None:
        self._paths.setdefault(site, next(self._new_paths)).write_bytes(encode_weight(weight))

    def __getitem__(self, site: WeightSite) -> Weight:
        return decode_weight(self._paths[site].read_bytes())

    def __delitem__(self, site: WeightSite) -> None:
        self._paths.pop(site).unlink()

    def __contains__(self, site: object) -> bool:
        return site in self._paths

    def __iter__(self) -> Iterator[WeightSite]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
