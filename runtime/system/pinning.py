"""Map a file so that its content stays as it was, whatever is later written to the file.

A plain mapping shows every later write, and faults once the file is truncated, as `cp` does. A read lease makes the
kernel hold a writer back until the mapping has been replaced by a copy. So the weights are shared with the page cache
for as long as nobody writes to them.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import threading
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy as np

from precast.runtime.system.memory import ANONYMOUS, map_file, map_huge, with_huge_pages

POLL_SECONDS = 0.1
COPY_BYTES = 64 << 20  # at a time, so that the file's own pages can be reclaimed as the copy grows
MREMAP_MAYMOVE_FIXED = 3


def map_pinned(descriptor: int, size: int) -> mmap.mmap:
    """Map the first `size` bytes of an open file. Where no lease can be had, they are copied at once."""
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)  # a lease belongs to one opening of a file
    try:
        fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored by default; SIGIO would end the process
        fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:  # another user's file, one that is open for writing, or a file system without leases
        with os.fdopen(own, "rb") as file:
            file.readinto(copy := map_huge(size))
        return copy
    mapped = with_huge_pages(map_file(own, size))
    unmapped = threading.Event()
    holder = threading.Thread(target=_hold_lease, args=(own, weakref.ref(mapped), unmapped), name="lease", daemon=True)
    holder.start()

    def end() -> None:
        unmapped.set()
        if threading.current_thread() is not holder:
            holder.join()

    weakref.finalize(mapped, end).atexit = False
    return mapped


def _hold_lease(descriptor: int, mapping: "weakref.ref[mmap.mmap]", unmapped: threading.Event) -> None:
    while not unmapped.wait(POLL_SECONDS) and fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
        pass
    if (mapped := mapping()) is not None:
        _replace_with_copy(mapped)
    with contextlib.suppress(OSError):  # the kernel has already taken it back
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.close(descriptor)


def _replace_with_copy(mapped: mmap.mmap) -> None:
    """Move a copy to the mapping's own addresses. Kernels may be reading them: they see the same bytes throughout."""
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    libc.mmap.restype = c_void_p
    libc.mremap.argtypes = (c_void_p, c_size_t, c_size_t, c_int, c_void_p)
    start = np.frombuffer(mapped, np.uint8).ctypes.data
    for offset in range(0, len(mapped), COPY_BYTES):
        size = min(COPY_BYTES, len(mapped) - offset)
        copy = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, ANONYMOUS, -1, 0)
        ctypes.memmove(copy, start + offset, size)
        libc.mremap(copy, size, size, MREMAP_MAYMOVE_FIXED, start + offset)
