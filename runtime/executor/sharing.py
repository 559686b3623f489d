"""Let several loaded plans share the cores: one thread pool, and one step at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from precast.runtime.executor.cpu.threads import ThreadPool
    from precast.runtime.executor.native import Library


class SharedCores:
    """Plans take turns in the order that they ask, so none waits for more than one step of each other plan."""

    def __init__(self) -> None:
        self._pool: ThreadPool | None = None
        self._queue: deque[object] = deque()  # its first has the turn. A plain lock would let that one take it again
        self._changed = threading.Condition()

    def pool(self, library: "Library", threads: int) -> "ThreadPool":
        """Return the pool, which the first library to ask starts. It may be used only during a turn."""
        from precast.runtime.executor.cpu.threads import ThreadPool

        with self._changed:
            self._pool = self._pool or ThreadPool(library, threads)
            return self._pool

    @contextmanager
    def turn(self) -> Iterator[Callable[[], None]]:
        """Wait for those that asked earlier, and keep the cores until the block ends.

        The function that is yielded lets each of the others have a turn. It never leaves the queue, so none has two.
        """
        place = object()

        def give_way() -> None:
            with self._changed:
                self._queue.rotate(-1)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue[0] is place)

        with self._changed:
            self._queue.append(place)
            self._changed.wait_for(lambda: self._queue[0] is place)
        try:
            yield give_way
        finally:
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()

    def close(self) -> None:
        """End the pool's threads, once every plan is closed."""
        if self._pool:
            self._pool.close()
