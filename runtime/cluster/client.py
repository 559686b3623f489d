"""Make a fleet of replicas look like one engine, to a command or a server."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from precast.runtime.api.errors import HttpError
from precast.runtime.cluster.fleet import Fleet
from precast.runtime.cluster.flight import Served
from precast.runtime.core.generation import Generation
from precast.runtime.core.loop import Listener, Loop
from precast.runtime.core.stats import LoopStats
from precast.runtime.engine_client import EngineClient, EngineOptions
from precast.runtime.errors import EngineError
from precast.runtime.plan.folder import Plan
from precast.runtime.server.host import Host, Placement
from precast.runtime.server.metrics import PREFIX
from precast.runtime.text.tokenizer import Tokenizer


class ClusterClient(EngineClient):
    """Prepares requests here, with the plan's tokenizer alone, and runs them on replicas."""

    def __init__(
        self, plan: Plan | str | os.PathLike[str], options: EngineOptions, fleet: Fleet, name: str | None = None
    ) -> None:
        self._fleet = fleet
        self._name = name
        super().__init__(plan, options)

    @property
    def cache_tokens(self) -> int:
        return self._model.cache_tokens

    def describe(self) -> str:
        count = self._fleet.num_replicas
        return f"{count} replica{'s' * (count != 1)} of {self._model.description}"

    def _start_loop(self, tokenizer: Callable[[], Tokenizer]) -> Loop:
        self._model = Served(self._name or self.plan.name, self.plan, self.options)
        self._fleet.load(self._model)
        return _FleetLoop(self._fleet, self._model)


class _FleetLoop(Loop):
    """One model's part of a fleet. A replica that fails or stalls is replaced, so this never does."""

    def __init__(self, fleet: Fleet, model: Served) -> None:
        self.failure: EngineError | None = None
        self._fleet = fleet
        self._model = model

    @property
    def stalled_seconds(self) -> float:
        return 0

    def stats(self) -> LoopStats:
        return self._fleet.stats(self._model)

    def require_own_process(self) -> None:
        pass

    def submit(self, generations: Sequence[Generation], listener: Listener) -> None:
        if self.failure:
            raise EngineError(str(self.failure))
        self._fleet.submit(self._model, generations, listener)

    def cancel(self, generations: Sequence[Generation]) -> None:
        self._fleet.cancel(generations)

    def close(self) -> None:
        if not self.failure:
            self.failure = EngineError("The engine is closed.")
            self._fleet.unload(self._model)


class ClusterHost(Host):
    """Has a server's models run by a fleet. They take no room here: each replica has a budget of its own."""

    prepares_slowly = True

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.collectors = [self]

    def declare(self, name: str, plan: Plan, options: EngineOptions) -> None:
        self._fleet.declare(Served(name, plan, options))

    def prepare(self, name: str, plan: Plan, options: EngineOptions) -> None:
        self._fleet.ship(Served(name, plan, options))

    def place(self, name: str, plan: Plan, options: EngineOptions) -> Placement:
        return Placement("cluster", 0, partial(ClusterClient, options=options, fleet=self._fleet, name=name))

    def memory(self, device: str) -> int:
        return 0

    def check_health(self) -> None:
        if not self._fleet.is_serving():
            raise HttpError(503, "No replica is ready. Requests wait for one.", "model_unavailable")

    def collect(self) -> Iterator[Metric]:
        """Yield the fleet's own metrics."""
        yield GaugeMetricFamily(f"{PREFIX}num_replicas", "Replicas that answer.", self._fleet.num_replicas)
        yield CounterMetricFamily(
            f"{PREFIX}requests_resumed", "Sequences whose replica was lost.", self._fleet.num_resumed
        )
