"""Load shared libraries."""

import ctypes
import os
from pathlib import Path

MFD_CLOEXEC = 1


def open_first(*names: str | Path | None) -> ctypes.CDLL | None:
    """Return the first of these libraries that loads, or None if none does."""
    for name in filter(None, names):
        try:
            return ctypes.CDLL(str(name))
        except OSError:
            continue
    return None


def open_file(path: Path, *, export_symbols: bool = False) -> ctypes.CDLL:
    """Load a library. With `export_symbols`, those that are loaded later can link against it."""
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL if export_symbols else ctypes.DEFAULT_MODE)


def open_content(content: bytes) -> tuple[ctypes.CDLL, str]:
    """Load a library from its bytes, and return it with a path by which other loaders find the same one.

    Code that is mapped from a file crashes when the file is overwritten, so this loads a copy. The copy's descriptor
    is never closed: the dynamic loader takes a path that it has seen for the library that it loaded from there.
    """
    libc = ctypes.CDLL(None, use_errno=True)  # conda's Python has no `os.memfd_create`
    if (descriptor := libc.memfd_create(b"precast-kernels", MFD_CLOEXEC)) < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb", closefd=False) as copy:
        copy.write(content)
    path = f"/proc/self/fd/{descriptor}"
    try:
        return ctypes.CDLL(path), path
    except OSError as error:
        raise OSError(str(error).removeprefix(f"{path}: ")) from error
