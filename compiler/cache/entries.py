"""Keep each stage's results between builds, by the content of what went into them.

An entry is one file, renamed into place once it is whole. It ends with a hash of its key and its content, so a damaged
or misplaced one is only a miss. Any entry may be deleted at any time, even during a build.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from precast.compiler.cache.toolchain import toolchain
from precast.compiler.progress import Progress

STAGES = ("weights", "calibration", "samples", "sensitivity", "kernels", "references")
PLANS = "plans"  # whole plans, each a folder, that `run` compiled when the default folder was taken
SEAL_BYTES = 16


def cache_folder() -> Path:
    """`PRECAST_CACHE_DIR`, or a folder in the user's cache. It may not exist yet."""
    user = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("PRECAST_CACHE_DIR") or f"{user}/precast"))  # noqa: PTH111


def digest(*inputs: object) -> str:
    """A name for anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(inputs, order="deterministic"))


def plan_folder(name: str, *identity: object) -> Path:
    """The place for the plan that `run` compiles for a model. `identity` tells apart models of one name."""
    return cache_folder() / PLANS / f"{digest(identity)}-{name}"


def mark_used(path: Path) -> None:
    """Put off its pruning, which takes the least recently used first."""
    with suppress(OSError):
        os.utime(path)


class Entry:
    """The place for what one of `STAGES` makes from `inputs`, with this compiler."""

    def __init__(self, stage: str, *inputs: object) -> None:
        self._stage, self._key = stage, digest(stage, toolchain(), inputs)
        self._path = cache_folder() / stage / self._key

    def read(self) -> bytes | None:
        """Its content, if it is there and whole."""
        try:
            sealed = self._path.read_bytes()
        except OSError:
            return None
        if sealed[-SEAL_BYTES:] != self._seal(content := sealed[:-SEAL_BYTES]):
            return None
        mark_used(self._path)
        return content

    def write(self, content: bytes) -> None:
        """A cache that cannot be written only costs time."""
        partial = self._path.with_suffix(f".{secrets.token_hex(4)}")
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines([content, self._seal(content)])
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)

    def fetch(self, make: Callable[[], bytes], display: Progress) -> bytes:
        """Its content, made and kept if need be."""
        content = self.read()
        display.count(self._stage, reused=content is not None)
        if content is None:
            self.write(content := make())
        return content

    def _seal(self, content: bytes) -> bytes:
        return xxhash.xxh3_128_digest(self._key.encode() + xxhash.xxh3_128_digest(content))


@dataclass(frozen=True, order=True)
class _File:
    last_used: float
    size: int
    path: Path


def _files(stage: str) -> Iterator[_File]:
    """Only files named as entries are, in case the cache was pointed at a folder that holds something else."""
    for path in (cache_folder() / stage).glob("[0-9a-f]" * 32 + "*"):
        with suppress(OSError):
            parts = [part for part in path.rglob("*") if part.is_file()] if stage == PLANS else [path]
            yield _File(path.stat().st_mtime, sum(part.stat().st_size for part in parts), path)


def usage() -> dict[str, dict[str, int]]:
    """Entries and bytes, by stage."""
    sizes = {stage: [file.size for file in _files(stage)] for stage in (*STAGES, PLANS)}
    return {stage: {"entries": len(own), "bytes": sum(own)} for stage, own in sizes.items()}


def prune(most_bytes: float) -> int:
    """Remove the least recently used entries until the rest fit. Returns the bytes freed."""
    files = sorted(file for stage in (*STAGES, PLANS) for file in _files(stage))
    excess, freed = sum(file.size for file in files) - most_bytes, 0
    for file in files:
        if freed < excess or not most_bytes:
            if file.path.parent.name == PLANS:
                shutil.rmtree(file.path, ignore_errors=True)
            else:
                file.path.unlink(missing_ok=True)
            freed += file.size
    return freed
