"""The process of a replica that runs requests. It knows nothing of HTTP, of other replicas, or of Ray.

A front polls for events, so one message carries a step's tokens for all of its requests.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from precast.runtime.cluster.shipping import Offer, Receiver
from precast.runtime.cluster.wire import HEARTBEAT_SECONDS, SILENCE_SECONDS, Loaded, ModelSpec, Report, Unpacker
from precast.runtime.core.generation import Event, Findings, Generation, is_last
from precast.runtime.core.stats import LoopStats
from precast.runtime.engine_client import EngineClient, EngineOptions
from precast.runtime.errors import PlanError
from precast.runtime.plan.folder import Plan
from precast.runtime.results import Piece
from precast.runtime.server.budget import CPU, GPU
from precast.runtime.server.host import Host, Placement
from precast.runtime.server.residency import Residency
from precast.runtime.system.memory import trim_heap

SESSION_SECONDS = 3 * SILENCE_SECONDS  # for which a front may not poll, before its requests and models are dropped
GATHER_SECONDS = 0.002  # for the rest of a step's events, since a message costs about as much
FULL_BATCH = {CPU: 16, GPU: 128}  # the sequences past which a replica's replies mostly slow each other down
MAX_DEMAND = 4  # so that one burst does not ask for a whole cluster


@dataclass(eq=False)
class _Model:
    """The `Resident` of one build. It is current for as long as a session has it open."""

    plan: Plan
    placement: Placement
    engine: EngineClient | None = None
    unpacker: Unpacker | None = None
    earlier: LoopStats = field(default_factory=LoopStats)  # from before it last made way for another model
    is_current: bool = True

    def load(self) -> None:
        self.engine = self.placement.start(self.plan)
        self.unpacker = Unpacker(self.engine)

    def unload(self) -> None:
        if engine := self.engine:
            self.earlier = self.stats().ended()
            self.engine = self.unpacker = None
            engine.close()
            del engine
            trim_heap()

    def stats(self) -> LoopStats:
        engine = self.engine
        return LoopStats.total([self.earlier, engine.loop.stats()]) if engine else self.earlier


@dataclass
class _Batch:
    """The orders of one message, which keep their model loaded."""

    model: _Model
    unfinished: dict[int, Generation]


@dataclass
class _Session:
    """One connection of a front. Only `events` and `is_woken` are touched by the engines' threads."""

    models: set[str] = field(default_factory=set)
    batches: dict[int, _Batch] = field(default_factory=dict)  # by the number of each unfinished order
    events: deque[tuple[int, Event, Findings | None]] = field(default_factory=deque)
    has_events: asyncio.Event = field(default_factory=asyncio.Event)
    is_woken: bool = False
    polled: float = field(default_factory=time.monotonic)


class Worker:
    """Lives on an event loop. `threads` is for models whose options name no number."""

    def __init__(self, host: Host, node: str, threads: int) -> None:
        self._host = host
        self._node = node
        self._threads = threads
        self._residency = Residency(host.memory)
        self._receiver = Receiver()
        self._models: dict[str, _Model] = {}
        self._sessions: dict[str, _Session] = {}

    async def connect(self, session: str) -> str:
        """Start a session, and return the name of this replica's node."""
        self._check_health()
        self._sessions[session] = _Session()
        return self._node

    async def begin_plan(self, offer: Offer) -> list[str] | None:
        return await asyncio.to_thread(self._receiver.begin_plan, offer)

    async def write_part(self, digest: str, name: str, offset: int, content: bytes) -> None:
        await asyncio.to_thread(self._receiver.write_part, digest, name, offset, content)

    async def finish_plan(self, offer: Offer) -> None:
        await asyncio.to_thread(self._receiver.finish_plan, offer)

    async def open(self, session: str, spec: ModelSpec, catalog: Sequence[ModelSpec]) -> Loaded:
        """Load a model, which shares the memory with those of the `catalog`. All their plans must have been sent."""
        own = self._session(session)
        if spec.key not in self._models:
            self._models.setdefault(spec.key, await asyncio.to_thread(self._place, spec, catalog))
        model = self._models[spec.key]
        own.models.add(spec.key)
        try:
            await self._residency.acquire(model)
        except BaseException:
            self._close(own, spec.key)
            raise
        try:
            assert model.engine
            return Loaded(model.engine.cache_tokens, model.engine.describe())
        finally:
            self._residency.release(model)

    async def close(self, session: str, key: str) -> None:
        """Unload a model, unless another session has it open."""
        self._close(self._session(session), key)

    async def submit(self, session: str, key: str, packed: bytes) -> None:
        """Start some orders together."""
        own = self._session(session)
        model = self._models[key]
        await self._residency.acquire(model)
        try:
            assert model.engine and model.unpacker
            orders = await asyncio.to_thread(model.unpacker.unpack, packed)
            self._session(session)  # which may have expired meanwhile
            numbers = {order.generation: order.number for order in orders}
            listen = partial(_listen, asyncio.get_running_loop(), own, numbers, set(numbers))
            model.engine.loop.submit(list(numbers), listen)
        except BaseException:
            self._residency.release(model)
            self._check_health()
            raise
        batch = _Batch(model, {number: generation for generation, number in numbers.items()})
        own.batches |= dict.fromkeys(batch.unfinished, batch)

    async def cancel(self, session: str, numbers: Sequence[int]) -> None:
        """Stop work on any of these orders that is unfinished."""
        self._end(self._session(session), numbers, cancel=True)

    async def poll(self, session: str) -> Report:
        """Return the events since the last poll, as soon as there is one."""
        own = self._session(session)
        own.polled = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await own.has_events.wait()
        if 0 < len(own.events) < len(own.batches):
            await asyncio.sleep(GATHER_SECONDS)
        own.has_events.clear()
        own.is_woken = False
        events = [own.events.popleft() for _ in range(len(own.events))]
        self._check_health()  # a failed engine's errors are not its requests', which another replica can finish
        self._end(own, [number for number, event, _ in events if is_last(event)], cancel=False)
        return Report(events, {key: self._models[key].stats() for key in own.models})

    async def demand(self) -> float:
        """Return how many replicas this one's requests would fill, or raise if it should be replaced."""
        self._check_health()
        for name, session in list(self._sessions.items()):
            if time.monotonic() - session.polled > SESSION_SECONDS:
                del self._sessions[name]
                self._end(session, list(session.batches), cancel=True)
                for key in list(session.models):
                    self._close(session, key)
        total = 0.0
        for model in self._models.values():
            running, waiting, *_ = model.stats()
            total += (running + waiting) / FULL_BATCH[model.placement.device] + (waiting > 0)
        return min(total, MAX_DEMAND)

    def _place(self, spec: ModelSpec, catalog: Sequence[ModelSpec]) -> _Model:
        for other in catalog:
            self._host.declare(other.name, *self._open_plans(other))
        plan, options = self._open_plans(spec)
        placement = self._host.place(spec.name, plan, options)
        if placement.too_large:
            raise PlanError(placement.too_large)
        return _Model(plan, placement)

    def _open_plans(self, spec: ModelSpec) -> tuple[Plan, EngineOptions]:
        draft = self._receiver.find(spec.draft) if spec.draft else None
        options = replace(spec.options, draft=draft, threads=spec.options.threads or self._threads)
        return self._receiver.find(spec.plan), options

    def _session(self, name: str) -> _Session:
        if name not in self._sessions:
            raise ConnectionError("it had not heard from this server for too long")
        return self._sessions[name]

    def _check_health(self) -> None:
        for model in self._models.values():
            if engine := model.engine:
                if engine.loop.failure and model.engine:
                    raise ConnectionError(f"its engine failed with {engine.loop.failure.__cause__!r}")
                if seconds := engine.loop.stalled_seconds:
                    raise ConnectionError(f"it has finished no step for {seconds:.0f} seconds")

    def _end(self, session: _Session, numbers: Sequence[int], *, cancel: bool) -> None:
        for number in numbers:
            if batch := session.batches.pop(number, None):
                generation = batch.unfinished.pop(number)
                if cancel and batch.model.engine:
                    batch.model.engine.loop.cancel([generation])
                if not batch.unfinished:
                    self._residency.release(batch.model)

    def _close(self, session: _Session, key: str) -> None:
        session.models.discard(key)
        if key in self._models and not any(key in other.models for other in self._sessions.values()):
            self._models.pop(key).is_current = False
            self._residency.sweep()


def _listen(
    loop: asyncio.AbstractEventLoop,
    session: _Session,
    numbers: dict[Generation, int],
    unstarted: set[Generation],
    generation: Generation,
    event: Event,
) -> None:
    """Keep an event for the next poll. It runs on an engine's thread."""
    has_findings = isinstance(event, Piece) and (generation in unstarted or is_last(event))
    unstarted.discard(generation)
    session.events.append((numbers[generation], event, generation.findings() if has_findings else None))
    if not session.is_woken and not loop.is_closed():  # a step's events share one wake-up
        session.is_woken = True
        loop.call_soon_threadsafe(session.has_events.set)
