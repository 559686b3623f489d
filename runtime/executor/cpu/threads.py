"""The threads that work in a CPU library's pool. The pool itself is `targets/cpu/pool.c`."""

import ctypes
import threading

from precast.runtime.executor.native import Library, reserve
from precast.runtime.plan.manifest import TensorType


class ThreadPool:
    """`count` threads: whichever one calls the kernels, and helpers that never hold the GIL."""

    def __init__(self, library: Library, count: int) -> None:
        self._symbols, self.count = library.symbols, count
        self._memory = reserve(TensorType((self._symbols.precast_pool_size(count),), "uint8"))
        self._pool = ctypes.c_void_p(self._memory.ctypes.data)
        self.attach()
        self._helpers = [
            threading.Thread(target=self._work, args=(number,), name=f"precast-kernels-{number}", daemon=True)
            for number in range(1, count)
        ]
        for helper in self._helpers:
            helper.start()

    def attach(self, library: Library | None = None) -> None:
        """Run the kernels that the calling thread calls next in this pool, which any plan's library can use."""
        (library.symbols if library else self._symbols).precast_pool_attach(self._pool, self.count)

    def close(self) -> None:
        """End the helpers."""
        self._symbols.precast_pool_close(self._pool)
        for helper in self._helpers:
            helper.join()

    def _work(self, number: int) -> None:
        self._symbols.precast_pool_work(self._pool, number)
