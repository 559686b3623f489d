"""The front's connection to one replica: the models that it holds, the requests that it runs, and their events."""

import asyncio
import itertools
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from precast.runtime.api.errors import HttpError
from precast.runtime.cluster.flight import Flight, Served
from precast.runtime.cluster.routing import PrefixIndex
from precast.runtime.cluster.shipping import Remote, send_plan
from precast.runtime.cluster.wire import SILENCE_SECONDS, Loaded, Order, Report, pack
from precast.runtime.core.generation import Event, is_last
from precast.runtime.errors import EngineError, PrecastError
from precast.runtime.results import Piece

RETRY_SECONDS = 30  # before a replica is asked again for a model that it could not load

log = logging.getLogger("precast.server")


class Link:
    """Lives on the fleet's event loop, for one session.

    `finish` is called with each flight that ends, and `changed` once the replica has answered or loaded a model.
    Replicas on one node share its disk, so they hold its lock in `nodes` while they are sent a plan.
    """

    def __init__(
        self,
        name: str,
        remote: Remote,
        nodes: defaultdict[str, asyncio.Lock],
        finish: Callable[[Flight], None],
        changed: Callable[[], None],
    ) -> None:
        self.name = name
        self.node: str | None = None  # once it has answered
        self.flights: dict[int, Flight] = {}  # by number, oldest first
        self.loaded: dict[Served, Loaded] = {}
        self.indexes: dict[Served, PrefixIndex] = {}
        self.loading: set[Served] = set()
        self.refusals: dict[Served, tuple[PrecastError, float]] = {}  # with when each came
        self._remote = remote
        self._nodes = nodes
        self._finish = finish
        self._changed = changed
        self._session = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> str:
        """Deliver events until the replica is lost, and return why."""
        try:
            async with self._tasks:
                self.node = await self._ask("connect")
                self._changed()
                while True:
                    self._deliver(await self._ask("poll"))
        except* Exception as errors:
            cause = errors.exceptions[0]
            if not isinstance(cause, ConnectionError):
                log.error("Replica %s failed.", self.name, exc_info=cause)
        return str(cause)

    def load(self, model: Served, catalog: Sequence[Served]) -> None:
        """Have the replica load a model, unless it has, is doing so, or has only just refused."""
        refused = model in self.refusals and time.monotonic() - self.refusals[model][1] < RETRY_SECONDS
        if not (model in self.loaded or model in self.loading or refused):
            self.loading.add(model)
            self._start(self._load(model, catalog))

    def unload(self, model: Served) -> None:
        """Let go of a model that has no flights."""
        self.loading.discard(model)
        self.refusals.pop(model, None)
        self.indexes.pop(model, None)
        if self.loaded.pop(model, None):
            self._close(model)

    def ship(self, model: Served) -> "asyncio.Task[None] | None":
        """Start sending a model's plans. If that fails, loading it tries again and says why."""

        async def send() -> None:
            try:
                await self._send_plans([model])
            except PrecastError as error:
                log.warning("Replica %s was not sent %s: %s", self.name, model.name, error)

        return self._start(send())

    def assign(self, flight: Flight) -> None:
        """Count a flight as this replica's. It is then to be given to `send`."""
        flight.link = self
        flight.number = next(self._numbers)
        flight.is_started = False
        flight.stranded_since = None
        self.flights[flight.number] = flight

    def send(self, model: Served, flights: Sequence[Flight]) -> None:
        """Start assigned flights together, each from the tokens that it has."""
        self._start(self._submit(model, [Order(x.number, x.generation, x.reply) for x in flights]))

    def recall(self, flights: Iterable[Flight]) -> None:
        """Take flights off the replica. Whatever it still says of them is ignored."""
        numbers = []
        for flight in flights:
            self._remove(flight)
            numbers.append(flight.number)
        self._cancel(numbers)

    async def _ask(self, method: str) -> Any:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                return await self._remote(method, self._session)
        except TimeoutError:
            raise ConnectionError(f"it has not answered for {SILENCE_SECONDS:.0f} seconds") from None

    def _deliver(self, report: Report) -> None:
        strays = set()  # a cancellation can overtake its order
        for number, event, findings in report.events:
            if flight := self.flights.get(number):
                if findings:
                    flight.generation.adopt(findings)
                self._tell(flight, event)
            elif not is_last(event):
                strays.add(number)
        self._cancel(list(strays))
        for model in self.loaded:
            if stats := report.stats.get(model.spec.key):
                model.stats[self.name] = stats

    def _tell(self, flight: Flight, event: Event) -> None:
        if isinstance(event, Piece):
            flight.reply += event.token_ids
            flight.is_started = True
            flight.num_losses = 0
        if is_last(event):
            self._remove(flight)
            self._finish(flight)
        flight.listener(flight.generation, event)

    def _remove(self, flight: Flight) -> None:
        del self.flights[flight.number]
        flight.link = None
        if flight.reply and (index := self.indexes.get(flight.model)):
            index.add(flight.page_keys())

    async def _submit(self, model: Served, orders: list[Order]) -> None:
        try:
            await self._remote("submit", self._session, model.spec.key, pack(orders))
        except (PrecastError, KeyError) as error:  # it could not be loaded again, or has since been closed
            for order in orders:
                if flight := self.flights.get(order.number):
                    self._tell(
                        flight, HttpError(503, f"{model.name} could not be loaded: {error}", "model_unavailable")
                    )

    async def _load(self, model: Served, catalog: Sequence[Served]) -> None:
        others = [other for other in catalog if other.name != model.name]
        try:
            await self._send_plans([model, *others])
            loaded = await self._remote("open", self._session, model.spec, [other.spec for other in others])
        except ConnectionError:
            raise
        except Exception as error:
            refusal = error if isinstance(error, PrecastError) else EngineError(f"Loading failed: {error!r}.")
            if model.cache_tokens and model not in self.refusals:  # or else whoever is loading it is told
                log.warning("Replica %s cannot load %s: %s", self.name, model.name, refusal)
            self.refusals[model] = refusal, time.monotonic()
        else:
            if model in self.loading:
                self.loaded[model] = loaded
                self.indexes[model] = PrefixIndex(loaded.cache_tokens // model.plan.manifest.page_size)
                self.refusals.pop(model, None)
                log.info("Replica %s on %s has loaded %s (%s)", self.name, self.node, model.name, loaded.description)
            else:
                self._close(model)
        self.loading.discard(model)
        self._changed()

    async def _send_plans(self, models: Sequence[Served]) -> None:
        assert self.node
        async with self._nodes[self.node]:
            for model in models:
                for offer, plan in model.plans.items():
                    await send_plan(plan, offer, self._remote)

    def _close(self, model: Served) -> None:
        """A plan that was replaced and then put back is two models here, and one on the replica."""
        if all(other.spec.key != model.spec.key for other in (*self.loaded, *self.loading) if other is not model):
            self._start(self._call("close", model.spec.key))

    def _cancel(self, numbers: list[int]) -> None:
        if numbers:
            self._start(self._call("cancel", numbers))

    async def _call(self, method: str, *arguments: Any) -> None:
        await self._remote(method, self._session, *arguments)

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None] | None":
        """Run work that ends with the session, and whose failure ends the session."""
        try:
            return self._tasks.create_task(work)
        except RuntimeError:  # it is over
            work.close()
            return None
