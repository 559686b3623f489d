"""Admit requests within the server's limits, carry them to their models' threads, and carry their events back."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from precast.runtime.api.errors import HttpError
from precast.runtime.api.job import Job
from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.core.loop import Loop
from precast.runtime.errors import PrecastError
from precast.runtime.results import Piece
from precast.runtime.server import limits
from precast.runtime.server.metrics import ModelMetrics

Result = TypeVar("Result")


class Ticket:
    """One request's place in the queue, from when its body has arrived until its response is sent."""

    def __init__(self, body_bytes: int, arrived: float) -> None:
        self.arrived = arrived
        self.large_bytes = body_bytes if body_bytes > limits.LARGE_BODY_BYTES else 0
        self.generations: Sequence[Generation] = ()
        self.stream = False
        self.unfinished = 1  # sequences. A request counts as one until it is prepared
        self.most_places = 1
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.reserved = 0  # log-probabilities of echoed prompts
        self.held = 0  # tokens and log-probabilities that are made and not yet sent
        self.events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()

    @property
    def places(self) -> int:
        """How much of `--max-queue` the request takes."""
        return min(self.unfinished, self.most_places)


@dataclass
class _Sequence:
    ticket: Ticket
    number: int
    loop: Loop
    metrics: ModelMetrics
    last_token_at: float | None = None


class Dispatcher:
    """Lives on the event loop. Only `_listen` runs on the engines' threads. The limits count all models together."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._tickets: set[Ticket] = set()
        self._unfinished: dict[Generation, _Sequence] = {}
        self._inbox: deque[tuple[Generation, Event]] = deque()
        self._woken = False
        self._refusal: HttpError | None = None
        # Few threads, since each competes with the engine's for the GIL; and large jobs never delay small ones.
        self._light = ThreadPoolExecutor(2, "precast-light")
        self._heavy = ThreadPoolExecutor(1, "precast-heavy")

    def require_open(self) -> None:
        """Raise if the server is shutting down."""
        if self._refusal:
            raise self._refusal

    def admit(self, body_bytes: int, arrived: float) -> Ticket:
        """Give a request a place in the queue, before any work is done for it. The caller must `release` it."""
        self.require_open()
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

    def submit(self, ticket: Ticket, job: Job, loop: Loop, metrics: ModelMetrics, *, generates: bool) -> None:
        """Start a request on a model's loop. Texts that generate nothing take one place in the queue between them."""
        self.require_open()
        generations = job.generations
        reserved = job.echoed_logprobs
        places = len(generations) if generates else 1
        self._check_sequences(places, counted=ticket.places)
        prompt_tokens = sum(generation.num_prompt_tokens for generation in generations)
        if prompt_tokens + sum(other.prompt_tokens for other in self._tickets) > limits.MAX_QUEUED_PROMPT_TOKENS:
            raise _full(f"{limits.MAX_QUEUED_PROMPT_TOKENS:,} prompt tokens")
        if reserved + sum(other.reserved for other in self._tickets) > limits.MAX_HELD_OUTPUT:
            raise _full(f"{limits.MAX_HELD_OUTPUT:,} echoed log-probabilities")
        self._event_loop = asyncio.get_running_loop()
        loop.submit(generations, self._listen)
        self._unfinished.update({x: _Sequence(ticket, i, loop, metrics) for i, x in enumerate(generations)})
        ticket.generations, ticket.unfinished, ticket.most_places = generations, len(generations), places
        ticket.stream, ticket.prompt_tokens, ticket.reserved = job.stream, prompt_tokens, reserved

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
        if cancelled := [sequence for x in ticket.generations if (sequence := self._unfinished.pop(x, None))]:
            cancelled[0].loop.cancel(ticket.generations)
            cancelled[0].metrics.count_finished("cancelled", len(cancelled))

    def close(self, refusal: HttpError) -> None:
        """End every unfinished request with an error, and start no more."""
        self._refusal = refusal
        for ticket in list(self._tickets):
            self.release(ticket)
            ticket.events.put_nowait((0, self._refusal))

    def _check_sequences(self, sequences: int, counted: int = 0) -> None:
        if sequences > self._max_queue:
            raise HttpError(
                400, f"This server takes at most {self._max_queue} sequences at once. Lower n, or split it."
            )
        if sum(ticket.places for ticket in self._tickets) - counted + sequences > self._max_queue:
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
        metrics = sequence.metrics
        if not isinstance(event, Piece):
            metrics.count_finished("error")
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
            metrics.count_finished(event.finish_reason)
            metrics.e2e_request_latency.observe(now - sequence.ticket.arrived)


def _size(event: Event) -> int:
    """Count an event's tokens and their alternatives."""
    return len(event.token_ids) + sum(len(x.top) for x in event.logprobs or ()) if isinstance(event, Piece) else 0


def _full(queue: str) -> HttpError:
    return HttpError(429, f"The queue of {queue} is full. Try again shortly.", "queue_full")
