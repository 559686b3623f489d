"""Carry requests from the event loop to the engine's thread, and their events back."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from precast.runtime.core import Core
from precast.runtime.generation import Event, Generation, is_last
from precast.runtime.results import Piece
from precast.runtime.server.errors import HttpError
from precast.runtime.server.metrics import Metrics


class Ticket:
    """One request's sequences, while they run."""

    def __init__(self, generations: Sequence[Generation], arrived: float) -> None:
        self.generations, self.arrived = generations, arrived
        self.events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self.completion_tokens = 0

    async def pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        """Each piece with the number of its sequence, until all have finished or one fails."""
        unfinished = len(self.generations)
        while unfinished:
            number, event = await self.events.get()
            if not isinstance(event, Piece):
                raise event
            unfinished -= is_last(event)
            self.completion_tokens += len(event.token_ids)
            yield number, event


@dataclass
class _Sequence:
    ticket: Ticket
    number: int
    last_token_at: float | None = None


class Dispatcher:
    """Lives on the event loop. Only `_listen` runs on the engine's thread."""

    def __init__(self, core: Core, max_queue: int) -> None:
        self._core, self._max_queue = core, max_queue
        self.metrics = Metrics(core.loop.scheduler)
        self._unfinished: dict[Generation, _Sequence] = {}
        self._inbox: deque[tuple[Generation, Event]] = deque()
        self._woken = False

    def check_room(self, sequences: int = 1) -> None:
        """Raise unless the engine is alive and the queue can take this many more."""
        if failure := self._core.loop.failure:
            raise HttpError(503, str(failure), "engine_error")
        if sequences > self._max_queue:
            raise HttpError(
                400, f"This server takes at most {self._max_queue} sequences at once. Lower n, or split it."
            )
        if len(self._unfinished) + sequences > self._max_queue:
            raise HttpError(429, f"The queue of {self._max_queue} sequences is full. Try again shortly.", "queue_full")

    def submit(self, generations: Sequence[Generation], arrived: float) -> Ticket:
        """Start a request. The caller must `release` its ticket."""
        self.check_room(len(generations))
        ticket, self._event_loop = Ticket(generations, arrived), asyncio.get_running_loop()
        self._core.loop.submit(generations, self._listen)
        self._unfinished.update({generation: _Sequence(ticket, i) for i, generation in enumerate(generations)})
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Cancel whatever of a request is unfinished."""
        if cancelled := [generation for generation in ticket.generations if self._unfinished.pop(generation, None)]:
            self._core.loop.cancel(cancelled)
            self.metrics.finished.labels("cancelled").inc(len(cancelled))

    def _listen(self, generation: Generation, event: Event) -> None:
        self._inbox.append((generation, event))
        if not self._woken and not self._event_loop.is_closed():  # a step's events share one wake-up
            self._woken = True
            self._event_loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken, now = False, time.monotonic()
        while self._inbox:
            generation, event = self._inbox.popleft()
            if sequence := self._unfinished.get(generation):
                self._count(generation, sequence, event, now)
                sequence.ticket.events.put_nowait((sequence.number, event))
                if is_last(event):
                    del self._unfinished[generation]

    def _count(self, generation: Generation, sequence: _Sequence, event: Event, now: float) -> None:
        metrics = self.metrics
        if not isinstance(event, Piece):
            metrics.finished.labels("error").inc()
            return
        if sequence.last_token_at is None:
            metrics.time_to_first_token.observe(now - sequence.ticket.arrived)
            metrics.prompt_tokens.inc(generation.num_prompt_tokens)
            metrics.prefix_cache_hits.inc(generation.num_cached_tokens)
        else:
            metrics.inter_token_latency.observe(now - sequence.last_token_at)
        sequence.last_token_at = now
        metrics.generation_tokens.inc(len(event.token_ids))
        if event.finish_reason:
            metrics.finished.labels(event.finish_reason).inc()
            metrics.e2e_request_latency.observe(now - sequence.ticket.arrived)
