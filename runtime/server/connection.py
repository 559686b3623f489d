"""Bound the time, descriptors and memory that a slow or silent client can hold. uvicorn bounds none of them.

At a cap, a connection that keeps the server waiting is closed, so that such connections keep nobody out.
"""

import asyncio
import resource
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from precast.runtime.server import limits

ACCEPT_BATCH = 16  # connections that are accepted before any is counted
SPARE_DESCRIPTORS = 128  # for the plan's files, and a few such batches
MODEL_DESCRIPTORS = 32  # for the files of each further model, twice while it is replaced
CHECK_SECONDS = 1.0


class Connections:
    """All open connections, and what they hold between them."""

    def __init__(self, models: int) -> None:
        spare = SPARE_DESCRIPTORS + MODEL_DESCRIPTORS * (models - 1)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        descriptors = max(soft, min(hard, limits.MAX_CONNECTIONS + spare))
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, hard))
        self.limit = min(max(descriptors - spare, descriptors // 4), limits.MAX_CONNECTIONS)
        self._open: set[Connection] = set()
        self._buffered: dict[Connection, int] = {}
        self._total = 0

    def add(self, connection: "Connection") -> None:
        """Count a new connection. Past the limit, close the one that has been waited for the longest."""
        self._open.add(connection)
        if len(self._open) > self.limit:
            min((other for other in self._open if not other.is_busy), key=lambda other: other.since).drop()

    def remove(self, connection: "Connection") -> None:
        """Forget a connection, if it is still counted."""
        self._open.discard(connection)
        self._total -= self._buffered.pop(connection, 0)

    def count_bytes(self, connection: "Connection", size: int) -> None:
        """Record what a connection has in memory. Past the limit, close those that have held theirs the longest."""
        if connection in self._open:
            self._total += size - self._buffered.get(connection, 0)
            self._buffered[connection] = size
            if not size:
                del self._buffered[connection]
        while self._total > limits.MAX_BUFFERED_BYTES:
            next(other for other, held in self._buffered.items() if held * len(self._buffered) >= self._total).drop()

    def drop_all(self) -> None:
        """Close every connection at once."""
        for connection in list(self._open):
            connection.drop()


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1, with deadlines for the client."""

    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self._all = connections
        self.since = self.loop.time()  # when the server began to wait for what it now waits for
        self._idle = False  # between requests, where uvicorn's own time-out applies
        self._received = 0  # of a request that is not yet whole
        self._unread = 0
        self._last_read = self.since

    @property
    def is_busy(self) -> bool:
        """Whether a whole request is being answered."""
        return self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete

    def drop(self) -> None:
        """Close without waiting for the client to take what is buffered."""
        self._all.remove(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._all.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._idle:
            self._idle, self.since = False, self.loop.time()
        super().data_received(data)
        self._received = 0 if self.is_busy else self._received + len(data)
        self._count_bytes()

    def on_response_complete(self) -> None:
        self._idle, self.since, self._received = True, self.loop.time(), 0
        super().on_response_complete()
        self._count_bytes()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._count_bytes()

    def _count_bytes(self) -> None:
        self._all.count_bytes(self, self._received + self.transport.get_write_buffer_size())

    def _check(self) -> None:
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        now, unread = self.loop.time(), self.transport.get_write_buffer_size()
        if not unread or unread < self._unread:
            self._last_read = now
        self._unread = unread
        self._count_bytes()
        in_body = self.cycle is not None and self.cycle.more_body
        allowed = limits.BODY_SECONDS if in_body else limits.HEADER_SECONDS
        deadline = self._last_read + limits.UNREAD_SECONDS
        if not self.is_busy and (in_body or not self._idle):
            deadline = min(deadline, self.since + allowed)
        if now + CHECK_SECONDS > deadline:  # the next check would be too late
            self.drop()
