"""Admit requests within the server's limits, carry them to the engine's thread, and carry their events back."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from precast.runtime.api.errors import HttpError
from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import PrecastError
from precast.runtime.results import Piece
from precast.runtime.server import limits
from precast.runtime.server.metrics import Metrics

Result = TypeVar("Result")


class Ticket:
    """One request's place in the queue, from when its body has arrived until its response is sent."""

    def __init__(self, body_bytes: int, arrived: float) -> None:
        self.arrived = arrived
        self.large_bytes = body_bytes if body_bytes > limits.LARGE_BODY_BYTES else 0
        self.generations: Sequence[Generation] = ()
        self.stream = False
        self.unfinished = 1  # sequences. A request counts as one until it is prepared
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.reserved = 0  # log-probabilities of echoed prompts
        self.held = 0  # tokens and log-probabilities that are made and not yet sent
        self.events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()


@dataclass
class _Sequence:
    ticket: Ticket
    number: int
    last_token_at: float | None = None


class Dispatcher:
    """Lives on the event loop. Only `_listen` runs on the engine's thread."""

    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self._core = core
        self._max_queue = max_queue
        self.metrics = Metrics(core.loop.scheduler)
        self._tickets: set[Ticket] = set()
        self._unfinished: dict[Generation, _Sequence] = {}
        self._inbox: deque[tuple[Generation, Event]] = deque()
        self._woken = False
        self._refusal: HttpError | None = None
        # Few threads, since each competes with the engine's for the GIL; and large jobs never delay small ones.
        self._light = ThreadPoolExecutor(2, "precast-light")
        self._heavy = ThreadPoolExecutor(1, "precast-heavy")

    def check_health(self) -> None:
        """Raise unless the engine is running its steps."""
        if failure := self._core.loop.failure:
            raise HttpError(503, str(failure), "engine_error")
        if seconds := self._core.loop.stalled_seconds:
            raise HttpError(503, f"The engine has finished no step for {seconds:.0f} seconds. Restart it.", "stalled")
        if self._refusal:
            raise self._refusal

    def admit(self, body_bytes: int, arrived: float) -> Ticket:
        """Give a request a place in the queue, before any work is done for it. The caller must `release` it."""
        self.check_health()
        ticket = Ticket(body_bytes, arrived)
        self._check_sequences(1)
        if ticket.large_bytes + sum(other.large_bytes for other in self._tickets) > limits.MAX_LARGE_BODIES_BYTES:
            raise _full(f"{limits.MAX_LARGE_BODIES_BYTES >> 20} MiB of large requests")
        self._tickets.add(ticket)
        return ticket

    async def compute(self, ticket: Ticket, work: Callable[[], Result]) -> Result:
        """Do work that grows with a request on a thread. If the request is cancelled first, it never starts."""
        heavy = ticket.large_bytes or ticket.held + ticket.reserved > limits.MAX_STREAM_BACKLOG
        return await asyncio.wrap_future((self._heavy if heavy else self._light).submit(work))

    def submit(self, ticket: Ticket, generations: Sequence[Generation], *, stream: bool, reserved: int = 0) -> None:
        """Start a request. `reserved` counts the log-probabilities that it will hold besides its pieces'."""
        self.check_health()
        self._check_sequences(len(generations), counted=ticket.unfinished)
        prompt_tokens = sum(generation.num_prompt_tokens for generation in generations)
        if prompt_tokens + sum(other.prompt_tokens for other in self._tickets) > limits.MAX_QUEUED_PROMPT_TOKENS:
            raise _full(f"{limits.MAX_QUEUED_PROMPT_TOKENS:,} prompt tokens")
        if reserved + sum(other.reserved for other in self._tickets) > limits.MAX_HELD_OUTPUT:
            raise _full(f"{limits.MAX_HELD_OUTPUT:,} echoed log-probabilities")
        self._event_loop = asyncio.get_running_loop()
        self._core.loop.submit(generations, self._listen)
        self._unfinished.update({generation: _Sequence(ticket, i) for i, generation in enumerate(generations)})
        ticket.generations, ticket.unfinished = generations, len(generations)
        ticket.stream, ticket.prompt_tokens, ticket.reserved = stream, prompt_tokens, reserved

    async def pieces(self, ticket: Ticket) -> AsyncIterator[tuple[int, Piece]]:
        """Yield each piece with the number of its sequence, until all have finished or one fails."""
        unfinished = len(ticket.generations)
        while unfinished:
            number, event = await ticket.events.get()
            if not isinstance(event, Piece):
                raise event
            unfinished -= is_last(event)
            ticket.completion_tokens += len(event.token_ids)
            ticket.held -= _size(event) if ticket.stream else 0
            yield number, event

    def release(self, ticket: Ticket) -> None:
        """Cancel whatever of a request is unfinished, and give up its place."""
        self._tickets.discard(ticket)
        if cancelled := [generation for generation in ticket.generations if self._unfinished.pop(generation, None)]:
            self._core.loop.cancel(cancelled)
            self.metrics.finished.labels("cancelled").inc(len(cancelled))

    def close(self) -> None:
        """End every unfinished request with an error, and start no more."""
        self._refusal = HttpError(503, "The server is shutting down. Try again.", "shutting_down")
        for ticket in list(self._tickets):
            self.release(ticket)
            ticket.events.put_nowait((0, self._refusal))

    def _check_sequences(self, sequences: int, counted: int = 0) -> None:
        if sequences > self._max_queue:
            raise HttpError(
                400, f"This server takes at most {self._max_queue} sequences at once. Lower n, or split it."
            )
        if sum(ticket.unfinished for ticket in self._tickets) - counted + sequences > self._max_queue:
            raise _full(f"{self._max_queue} sequences")

    def _listen(self, generation: Generation, event: Event) -> None:
        self._inbox.append((generation, event))
        if not self._woken and not self._event_loop.is_closed():  # a step's events share one wake-up
            self._woken = True
            self._event_loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        now = time.monotonic()
        while self._inbox:
            generation, event = self._inbox.popleft()
            if sequence := self._unfinished.get(generation):
                ticket = sequence.ticket
                self._count(generation, sequence, event, now)
                ticket.events.put_nowait((sequence.number, event))
                ticket.held += _size(event)
                if is_last(event):
                    del self._unfinished[generation]
                    ticket.unfinished -= 1
                if ticket.stream and ticket.held > limits.MAX_STREAM_BACKLOG:
                    self._fail(ticket, HttpError(408, "The stream was not read as fast as it was made.", "slow_reader"))
        if sum(ticket.held for ticket in self._tickets) > limits.MAX_HELD_OUTPUT:
            largest = max(self._tickets, key=lambda ticket: ticket.held)
            self._fail(largest, HttpError(503, "The server has no room for so long a reply. Stream it.", "overloaded"))

    def _fail(self, ticket: Ticket, error: PrecastError) -> None:
        self.release(ticket)
        while not ticket.events.empty():
            ticket.events.get_nowait()
        ticket.events.put_nowait((0, error))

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


def _size(event: Event) -> int:
    """Count an event's tokens and their alternatives."""
    return len(event.token_ids) + sum(len(x.top) for x in event.logprobs or ()) if isinstance(event, Piece) else 0


def _full(queue: str) -> HttpError:
    return HttpError(429, f"The queue of {queue} is full. Try again shortly.", "queue_full")
