"""Measure the build cache, and prune it."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from precast.compiler.cache.entries import PLANS, STAGES
from precast.runtime.system.user_cache import RECEIVED, cache_folder

ENTRY_NAME = "[0-9a-f]" * 32 + "*"
OF_FOLDERS = (PLANS, RECEIVED)


@dataclass(frozen=True, order=True)
class Item:
    """An entry or a plan. Items sort by when they were last used."""

    last_used: float
    size: int
    path: Path


def usage() -> dict[str, dict[str, int]]:
    """Return the number of entries and their bytes, by stage."""
    sizes = {stage: [item.size for item in items(stage)] for stage in (*STAGES, *OF_FOLDERS)}
    return {stage: {"entries": len(own), "bytes": sum(own)} for stage, own in sizes.items()}


def prune(max_bytes: float) -> int:
    """Remove the least recently used entries until the rest fit, and return the bytes freed."""
    found = sorted(item for stage in (*STAGES, *OF_FOLDERS) for item in items(stage))
    excess = sum(item.size for item in found) - max_bytes
    freed = 0
    for item in found:
        if max_bytes and freed >= excess:
            break
        if item.path.parent.name in OF_FOLDERS:
            shutil.rmtree(item.path, ignore_errors=True)
        else:
            item.path.unlink(missing_ok=True)
        freed += item.size
    return freed


def items(stage: str) -> Iterator[Item]:
    """Yield only what is named as an entry is, in case the cache was pointed at a folder that holds other files."""
    for path in (cache_folder() / stage).glob(ENTRY_NAME):
        with suppress(OSError):
            files = [file for file in path.rglob("*") if file.is_file()] if stage in OF_FOLDERS else [path]
            yield Item(path.stat().st_mtime, sum(file.stat().st_size for file in files), path)
