"""The threads that work in a CPU library's pool. The pool itself is `targets/cpu/pool.c`."""

import ctypes
import threading

from precast.runtime.executor.native import Library
from precast.runtime.system.memory import reserve


class ThreadPool:
    """Runs parallel loops on `count` threads: whichever one calls the kernels, and workers that never hold the GIL."""

    def __init__(self, library: Library, count: int) -> None:
        self.count = count
        self._symbols = library.symbols
        self._memory = reserve((self._symbols.precast_pool_size(count),), "uint8")
        self._pool = ctypes.c_void_p(self._memory.ctypes.data)
        self.attach()
        self._workers = [
            threading.Thread(target=self._work, args=(number,), name=f"precast-kernels-{number}", daemon=True)
            for number in range(1, count)
        ]
        for worker in self._workers:
            worker.start()

    def attach(self, library: Library | None = None) -> None:
        """Run the kernels that the calling thread calls next in this pool, which any plan's library can use."""
        (library.symbols if library else self._symbols).precast_pool_attach(self._pool, self.count)

    def close(self) -> None:
        """End the worker threads."""
        self._symbols.precast_pool_close(self._pool)
        for worker in self._workers:
            worker.join()

    def _work(self, number: int) -> None:
        self._symbols.precast_pool_work(self._pool, number)
