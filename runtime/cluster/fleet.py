"""The front's side of a cluster: route each request to a replica, and carry it on elsewhere if that one is lost.

The front keeps every generation as it was made, and the tokens that its caller has been given. Those are all that
another replica needs to go on, so a replica holds nothing that cannot be lost.
"""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from precast.runtime.api.errors import HttpError
from precast.runtime.cluster.flight import Flight, Served
from precast.runtime.cluster.link import Link
from precast.runtime.cluster.routing import choose_replica, is_overloaded
from precast.runtime.cluster.shipping import Remote
from precast.runtime.core.generation import Generation
from precast.runtime.core.loop import Listener
from precast.runtime.core.stats import LoopStats
from precast.runtime.errors import EngineError, PrecastError

TICK_SECONDS = 0.5
NO_REPLICA_SECONDS = 120.0  # for which a request waits while no replica has its model or is loading it
MAX_LOSSES = 3  # of replicas with no token between them, after which the request is taken for the cause

Discover = Callable[[Collection[str]], Awaitable[Mapping[str, Remote]]]
"""Returns the replicas that the cluster has now, by name, but for those whose names it is given."""

Result = TypeVar("Result")

log = logging.getLogger("precast.server")


class Fleet:
    """Has a thread of its own, on which listeners are called. Any other thread may call its public methods."""

    def __init__(self, discover: Discover) -> None:
        self.num_replicas = 0  # that answer
        self.num_resumed = 0  # requests whose replica was lost
        self._discover = discover
        self._links: dict[str, Link] = {}  # the one that was chosen longest ago first
        self._nodes: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._catalog: dict[str, Served] = {}  # a build of every model, loaded or not
        self._models: list[Served] = []  # that are to be loaded
        self._flights: dict[Generation, Flight] = {}
        self._stranded: list[Flight] = []  # that no replica can take yet
        self._change = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._work, name="precast-fleet", daemon=True)
        self._thread.start()

    def wait_for_replicas(self, count: int) -> None:
        """Block until this many answer."""
        self._wait(self._until(lambda: self.num_replicas >= count, f"Fewer than {count} replicas have started"))

    def declare(self, model: Served) -> None:
        """Have replicas keep room for a model."""
        self._loop.call_soon_threadsafe(self._catalog.__setitem__, model.name, model)

    def ship(self, model: Served) -> None:
        """Block until the replicas have a model's plans, or cannot be sent them."""
        self._wait(self._ship(model))

    def load(self, model: Served) -> None:
        """Block until every replica has loaded a model or refused it. Raise if all refuse. Later ones load it too."""
        self._wait(self._load(model))

    def unload(self, model: Served) -> None:
        """Fail a model's unfinished requests, and have the replicas let go of it."""
        self._wait(self._unload(model))

    def submit(self, model: Served, generations: Sequence[Generation], listener: Listener) -> None:
        """Start generations on a loaded model."""
        self._loop.call_soon_threadsafe(self._add, [Flight(model, x, listener) for x in generations])

    def cancel(self, generations: Sequence[Generation]) -> None:
        """Stop work on any of these that is unfinished."""
        self._loop.call_soon_threadsafe(self._cancel, generations)

    def stats(self, model: Served) -> LoopStats:
        """Return the sum of what the replicas last said, with the requests that wait for one."""
        stranded = sum(flight.model is model for flight in self._stranded[:])
        return LoopStats.total([LoopStats(num_requests_waiting=stranded), *model.stats.copy().values()])

    def is_serving(self) -> bool:
        """Return whether some replica answers, and has not refused every model."""
        links = [link for link in list(self._links.values()) if link.node]
        return self.num_replicas > 0 and any(link.loaded or not link.refusals for link in links)

    def close(self) -> None:
        """End the thread. Calls that are blocked raise."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._main.cancel)
            self._thread.join()

    def _work(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._main]))

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _run(self) -> None:
        try:
            async with self._tasks:
                self._tasks.create_task(self._watch())
                while True:
                    await asyncio.sleep(TICK_SECONDS)
                    self._update()
                    self._rebalance()
        except Exception:
            log.exception("The front failed.")
        finally:
            self.num_replicas = 0
            self._fail(list(self._flights.values()), EngineError("The cluster's front has ended. Start it again."))

    async def _watch(self) -> None:
        """Connect to each new replica, and again to each lost one for as long as the cluster lists it."""
        while True:
            try:
                found = await self._discover(frozenset(self._links))
            except ConnectionError:  # the replicas that are known may still answer
                found = {}
            for name, remote in found.items():
                self._links[name] = link = Link(name, remote, self._nodes, self._forget, self._update)
                self._tasks.create_task(self._follow(link))
            await asyncio.sleep(TICK_SECONDS)

    async def _follow(self, link: Link) -> None:
        cause = await link.run()
        del self._links[link.name]
        flights = list(link.flights.values())
        if link.node:
            log.warning("Replica %s is lost: %s. Its %d requests go on elsewhere.", link.name, cause, len(flights))
        for model in link.loaded:
            model.stats[link.name] = model.stats.get(link.name, LoopStats()).ended()
        for flight in flights:
            flight.link = None
            flight.num_losses += 1
            if flight.num_losses < MAX_LOSSES:
                self.num_resumed += 1
                self._stranded.append(flight)
            else:
                cause = f"{MAX_LOSSES} replicas in a row were lost while they ran this request. See the server's log."
                self._fail([flight], HttpError(503, cause, "engine_error"))
        self._update()

    def _update(self) -> None:
        """Act on a replica that has come, gone or loaded a model."""
        links = [link for link in self._links.values() if link.node]
        self.num_replicas = len(links)
        for model in self._models:
            for link in links:
                link.load(model, list(self._catalog.values()))
            if loaded := [link.loaded[model] for link in links if model in link.loaded]:
                model.cache_tokens = min(x.cache_tokens for x in loaded)
                model.description = " or ".join(sorted({x.description for x in loaded}))
        stranded = self._stranded
        self._stranded = []
        self._route(stranded)
        self._change.set()

    def _add(self, flights: list[Flight]) -> None:
        self._flights |= {flight.generation: flight for flight in flights}
        self._route(flights)

    def _route(self, flights: Iterable[Flight], avoid: Link | None = None) -> None:
        batches: defaultdict[tuple[Link, Served], list[Flight]] = defaultdict(list)
        for flight in flights:
            model = flight.model
            if able := [link for link in self._able(flight) if link is not avoid]:
                keys = flight.page_keys()
                link = choose_replica(keys, {x: (x.indexes[model], len(x.flights)) for x in able})
                self._links[link.name] = self._links.pop(link.name)
                link.indexes[model].add(keys)
                link.assign(flight)
                batches[link, model].append(flight)
            else:
                self._strand(flight)
        for (link, model), batch in batches.items():
            link.send(model, batch)

    def _able(self, flight: Flight) -> list[Link]:
        """Return the replicas that have a flight's own build of its model, with a cache that can hold it."""
        loaded = ((link, link.loaded.get(flight.model)) for link in self._links.values())
        return [link for link, own in loaded if own and own.cache_tokens >= flight.cache_tokens]

    def _strand(self, flight: Flight) -> None:
        now = time.monotonic()
        is_coming = any(flight.model in x.loading and flight.model not in x.refusals for x in self._links.values())
        if flight.stranded_since is None or is_coming:
            flight.stranded_since = now
        if now - flight.stranded_since < NO_REPLICA_SECONDS:
            self._stranded.append(flight)
        else:
            self._fail([flight], _unavailable(f"No replica has been able to run {flight.model.name}"))

    def _rebalance(self) -> None:
        """Move requests that wait in a busy replica's queue, newest first, to one that has come or run dry."""
        for busy in list(self._links.values()):
            waiting = sum(model.stats.get(busy.name, LoopStats()).num_requests_waiting for model in busy.loaded)
            unstarted = [flight for flight in reversed(busy.flights.values()) if not flight.is_started]
            if not (waiting and unstarted):
                continue
            able = self._able(unstarted[0])
            least = min(len(link.flights) for link in able)
            if is_overloaded(len(busy.flights) // 2, least):
                moved = [x for x in unstarted[: min(waiting, (len(busy.flights) - least) // 2)] if self._able(x)[1:]]
                busy.recall(moved)
                self._route(reversed(moved), avoid=busy)

    def _cancel(self, generations: Iterable[Generation]) -> None:
        flights = [flight for generation in generations if (flight := self._flights.pop(generation, None))]
        for link in {flight.link for flight in flights}:
            own = [flight for flight in flights if flight.link is link]
            if link:
                link.recall(own)
            else:
                self._stranded = [flight for flight in self._stranded if flight.generation in self._flights]

    def _forget(self, flight: Flight) -> None:
        del self._flights[flight.generation]

    def _fail(self, flights: Sequence[Flight], error: PrecastError) -> None:
        self._cancel([flight.generation for flight in flights])
        for flight in flights:
            flight.listener(flight.generation, error)

    async def _ship(self, model: Served) -> None:
        if sending := [task for link in self._links.values() if link.node and (task := link.ship(model))]:
            await asyncio.wait(sending)

    async def _load(self, model: Served) -> None:
        self._models.append(model)
        try:
            for _ in range(MAX_LOSSES):
                self._update()
                await self._until(lambda: self.num_replicas > 0, f"No replica has been there to load {model.name}")
                links = [link for link in self._links.values() if link.node]
                await self._until(partial(self._have_answered, links, model))
                refusals = {x.name: x.refusals[model][0] for x in links if model in x.refusals}
                if any(model in link.loaded for link in links):
                    break
                if refusals:
                    raise next(iter(refusals.values()))
            else:
                raise EngineError(
                    f"Every replica that was loading {model.name} was lost. Check that it fits in memory."
                )
        except BaseException:
            await self._unload(model)
            raise
        for name, refusal in refusals.items():
            log.warning("Replica %s cannot load %s: %s", name, model.name, refusal)
        self._catalog[model.name] = model

    def _have_answered(self, links: Iterable[Link], model: Served) -> bool:
        return not any(model in link.loading and self._links.get(link.name) is link for link in links)

    async def _unload(self, model: Served) -> None:
        self._models.remove(model)
        own = [flight for flight in self._flights.values() if flight.model is model]
        self._fail(own, EngineError("The engine is closed."))
        for link in self._links.values():
            link.unload(model)

    async def _until(self, condition: Callable[[], bool], problem: str | None = None) -> None:
        """Wait for a condition on the replicas. With a `problem` to report, that is for a limited time."""
        try:
            async with asyncio.timeout(NO_REPLICA_SECONDS if problem else None):
                while not condition():
                    self._change.clear()
                    await self._change.wait()
        except TimeoutError:
            raise _unavailable(str(problem)) from None


def _unavailable(problem: str) -> HttpError:
    cause = f"{problem} for {NO_REPLICA_SECONDS:.0f} seconds. See `ray status` and `serve status`."
    return HttpError(503, cause, "model_unavailable")
