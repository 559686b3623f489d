"""Map anonymous memory and files. `pinning.py` maps a file that must not change."""

import contextlib
import ctypes
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13


def reserve(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Return page-aligned zeros that take up memory only where they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(size, 1), flags=ANONYMOUS | NO_RESERVE))


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """Map the first `size` bytes of an open file for reading. Later writes to the file show through."""
    return mmap.mmap(descriptor, size, prot=mmap.PROT_READ)


def map_huge(size: int) -> mmap.mmap:
    """Map zeroed memory, in huge pages where the kernel has them."""
    return with_huge_pages(mmap.mmap(-1, size, flags=ANONYMOUS | NO_RESERVE))


def with_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    """Ask for huge pages under a mapping, and return it."""
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def trim_heap() -> None:
    """Give the system the memory that glibc keeps of what has been freed. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
