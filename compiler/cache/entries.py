"""Keep each stage's results between builds, by the content of what went into them.

An entry is one file of MessagePack, renamed into place once it is whole. It ends with a hash of its key and its
content, so a damaged or misplaced one is only a miss. Any entry may be deleted at any time, even during a build.
"""

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import xxhash

from precast.compiler.cache.toolchain import toolchain
from precast.compiler.progress import Progress
from precast.runtime.system.user_cache import cache_folder

STAGES = ("smoothing", "weights", "calibration", "samples", "sensitivity", "kernels", "objects", "references")
PLANS = "plans"  # whole plans, each a folder, that were compiled for a MODEL given to `run`, `serve` or `bench`
CHECKSUM_BYTES = 16

Value = TypeVar("Value")


def digest(*inputs: object) -> str:
    """Return a hash of any values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(inputs, order="deterministic"))


def plan_folder(name: str, location: str, revision: str | None, quant: str) -> Path:
    """Return the place for the plan that is compiled for a model on demand."""
    return cache_folder() / PLANS / f"{digest(os.fsencode(location), revision)}-{name}-{quant}"


def mark_used(path: Path) -> None:
    """Put off the pruning of an entry or a plan, which takes the least recently used first."""
    with suppress(OSError):
        os.utime(path)


class Entry(Generic[Value]):
    """The place for the value that one of `STAGES` makes from `inputs`, with this compiler.

    `kind` is the value's type: any that msgspec reads, and NumPy arrays, which come back read-only.
    """

    def __init__(self, stage: str, kind: type[Value], *inputs: object) -> None:
        self._stage = stage
        self._kind = kind
        self._key = digest(stage, toolchain(), inputs)
        self._path = cache_folder() / stage / self._key

    def read(self) -> Value | None:
        """Return the value, or None if it is missing or damaged."""
        try:
            stored = memoryview(self._path.read_bytes())
        except OSError:
            return None
        content = stored[:-CHECKSUM_BYTES]
        if stored[-CHECKSUM_BYTES:] != self._checksum(content):
            return None
        mark_used(self._path)
        return msgspec.msgpack.decode(content, type=self._kind, dec_hook=_decode_array)

    def write(self, value: Value) -> None:
        """Keep the value if the cache can be written. A cache that cannot only costs time."""
        content = msgspec.msgpack.encode(value, enc_hook=_encode_array)
        partial = self._path.with_suffix(f".{secrets.token_hex(4)}")
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines([content, self._checksum(content)])
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)

    def fetch(self, make: Callable[[], Value], progress: Progress, *, rebuild: bool = False) -> Value:
        """Return the value. It is made and kept if it is missing, or if `rebuild` is set."""
        value = None if rebuild else self.read()
        progress.count(self._stage, reused=value is not None)
        if value is None:
            value = make()
            self.write(value)
        return value

    def _checksum(self, content: bytes | memoryview) -> bytes:
        return xxhash.xxh3_128_digest(self._key.encode() + xxhash.xxh3_128_digest(content))


def _encode_array(array: np.ndarray) -> tuple[str, tuple[int, ...], memoryview]:
    return array.dtype.name, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _decode_array(_: type, fields: Any) -> np.ndarray:
    dtype, shape, content = fields
    return np.ndarray(shape, dtype, content)
