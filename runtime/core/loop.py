"""The engine's thread: schedule a step, run it, hand out the results, and again."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol

from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.core.microbatches import Microbatches
from precast.runtime.core.overlap import Overlap
from precast.runtime.core.request import Chunk, Request
from precast.runtime.core.scheduler import Scheduler
from precast.runtime.core.stats import LoopStats
from precast.runtime.errors import EngineError, PrecastError
from precast.runtime.executor.interface import Executor, PipelinedExecutor, QueueingExecutor, Row

Listener = Callable[[Generation, Event], None]
"""Called on the engine's thread, so it must return at once."""

Turn = Callable[[], AbstractContextManager[Callable[[], None]]]
"""Holds the cores, and gives a function that lends them to the other loops for a step each."""

STALL_SECONDS = 30.0
STALL_STEPS = 4  # a model whose steps are slow may take this many times its longest instead


class Loop(Protocol):
    """Runs generations, and tells each one's listener of its events. Any thread may call it."""

    failure: EngineError | None  # why the loop has ended, once it has

    @property
    def stalled_seconds(self) -> float:
        """How long the current step has run, if that is far longer than a step should, and otherwise 0."""

    def stats(self) -> LoopStats:
        """Return the state of the queue and the cache, and the counts so far."""

    def require_own_process(self) -> None:
        """Raise in the child of a `fork`, which has none of the engine's threads."""

    def submit(self, generations: Sequence[Generation], listener: Listener) -> None:
        """Have these join the next step together."""

    def cancel(self, generations: Sequence[Generation]) -> None:
        """Stop work on any of these that is unfinished."""

    def close(self) -> None:
        """Fail what is unfinished, and give back the memory."""


class Speculation(Protocol):
    """Adds draft tokens to steps, which the loop then verifies."""

    def add(self, generation: Generation) -> None:
        """Start following a request."""

    def remove(self, request: Request) -> None:
        """Forget a request that has finished or was cancelled."""

    def run(self, executor: Executor, chunks: list[Chunk]) -> tuple[Sequence[Row], dict[Request, list[int]]]:
        """Run a step. Return each chunk's rows followed by one for each of its draft tokens, and those tokens."""

    def roll_back(self, chunks: list[Chunk]) -> None:
        """Give back the room of rejected draft tokens, once the step's tokens are chosen."""

    def close(self) -> None:
        """Give back any draft model's memory."""


class StepLoop(Loop):
    """Owns the scheduler and the executor. Other threads only post commands, which run between steps.

    Steps run inside a `turn`, by which several loops share the cores.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        speculator: Speculation | None = None,
        turn: Turn | None = None,
    ) -> None:
        self._turn: Turn = turn or (lambda: nullcontext(lambda: None))
        self.scheduler = scheduler
        self.executor = executor
        self.speculator = speculator
        self._sampling_device = executor if isinstance(executor, QueueingExecutor) and executor.samples else None
        self.overlap = None if speculator else self._run_ahead()  # draft tokens follow from the last step's
        self.failure: EngineError | None = None
        self._active: dict[Request, tuple[Generation, Listener]] = {}
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._posting = threading.Lock()  # no command is posted after `failure` is set
        self._process = os.getpid()
        self._step_began: float | None = None
        self._stall_seconds = STALL_SECONDS
        self._thread = threading.Thread(target=self._run, name="precast-engine", daemon=True)
        self._thread.start()

    @property
    def stalled_seconds(self) -> float:
        began = self._step_began
        seconds = 0 if began is None else time.monotonic() - began
        return seconds if seconds > self._stall_seconds else 0

    def stats(self) -> LoopStats:
        return LoopStats.of(self.scheduler)

    def require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineError("An Engine does not survive a fork. Open a new one in this process.")

    def submit(self, generations: Sequence[Generation], listener: Listener) -> None:
        self.require_own_process()
        with self._posting:
            if self.failure:
                raise EngineError(str(self.failure))
            self._commands.put(partial(self._add, generations, listener))

    def cancel(self, generations: Sequence[Generation]) -> None:
        self._commands.put(partial(self._drop, generations))

    def close(self) -> None:
        self._commands.put(partial(self._fail, EngineError("The engine is closed. Open a new Engine.")))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run_ahead(self) -> Overlap | Microbatches | None:
        """Return what queues steps before the last one is read, if the executor gains by that."""
        if isinstance(self.executor, PipelinedExecutor):
            return Microbatches(self.scheduler, self.executor)
        return Overlap(self.scheduler, self._sampling_device, self._find) if self._sampling_device else None

    def _run(self) -> None:
        try:
            while not self.failure:
                if self._active:
                    self._work()
                else:
                    self._commands.get()()
        except Exception as error:
            failure = EngineError(f"The engine failed: {error!r}. Start it again, and please report this.")
            failure.__cause__ = error
            self._fail(failure)
            logging.getLogger("precast").exception("The engine failed.")
        while not self._commands.empty():
            self._commands.get()()
        for generation, listener in self._active.values():
            assert self.failure
            listener(generation, self.failure)
        self._active.clear()
        if self.speculator:
            self.speculator.close()
        self.executor.close()

    def _work(self) -> None:
        """Run steps for as long as there are requests."""
        with self._turn() as give_way:
            while self._active and not self.failure:
                if not self._commands.empty():
                    self._commands.get()()
                    continue
                self._timed_step()
                if self._active:
                    give_way()

    def _timed_step(self) -> None:
        self._step_began = began = time.monotonic()
        self._step()
        seconds = min(time.monotonic() - began, self._stall_seconds)  # so one long suspension adds little
        self._stall_seconds = max(self._stall_seconds, STALL_STEPS * seconds)
        self._step_began = None

    def _step(self) -> None:
        if self.overlap:
            self._postprocess(*self.overlap.run(), {})
            return
        chunks = self.scheduler.schedule()
        if self.speculator:
            rows, drafts = self.speculator.run(self.executor, chunks)
        else:
            rows, drafts = self.executor.run(self.scheduler.make_step(chunks)), {}
        self.scheduler.commit(chunks)
        self._postprocess(chunks, rows, drafts)

    def _postprocess(self, chunks: list[Chunk], rows: Sequence[Row], drafts: Mapping[Request, list[int]]) -> None:
        row = 0
        for chunk in chunks:
            if chunk.request in self._active:  # it may have ended since its step was queued
                self._deliver(chunk, rows[row : row + chunk.num_logits])
            row += chunk.num_logits
            if own := drafts.get(chunk.request):
                self._verify(chunk.request, own, rows[row : row + len(own)])
                row += len(own)
        if self.speculator:
            self.speculator.roll_back(chunks)

    def _deliver(self, chunk: Chunk, rows: Sequence[Row]) -> None:
        generation, listener = self._active[chunk.request]
        event: Event | None = None
        try:
            for position, logits in enumerate(rows, chunk.stop - chunk.num_logits):
                event = generation.advance(position, logits)
        except PrecastError as error:
            event = error
        if event is not None:
            if is_last(event):
                self._drop([generation])
            listener(generation, event)

    def _verify(self, request: Request, draft_tokens: list[int], rows: Sequence[Row]) -> None:
        """Go on sampling for as long as each token chosen is the one that was drafted."""
        for token, row in zip(draft_tokens, rows, strict=True):
            if request not in self._active or request.tokens[-1] != token:
                return
            self._deliver(self.scheduler.accept(request), [row])

    def _find(self, request: Request) -> Generation | None:
        return self._active[request][0] if request in self._active else None

    def _add(self, generations: Sequence[Generation], listener: Listener) -> None:
        for generation in generations:
            self._active[generation.request] = generation, listener
            if self._sampling_device and generation.request.needs_logits:
                vocab_size = self._sampling_device.vocab_size
                generation.request.describe_sampling = partial(generation.describe_sampling, vocab_size=vocab_size)
            self.scheduler.add(generation.request)
            if self.speculator:
                self.speculator.add(generation)

    def _drop(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            if not self.failure and generation.request in self._active:
                del self._active[generation.request]
                generation.request.describe_sampling = None  # which would keep both alive in a cycle
                self.scheduler.remove(generation.request)
                if self.speculator:
                    self.speculator.remove(generation.request)

    def _fail(self, failure: EngineError) -> None:
        with self._posting:
            self.failure = self.failure or failure
