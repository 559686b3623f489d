"""Where a server's models run: in its own process, as here, or on a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from prometheus_client.registry import Collector

from precast.runtime.engine_client import EngineClient, EngineOptions
from precast.runtime.engine_core import EngineCore
from precast.runtime.executor.sharing import SharedCores
from precast.runtime.plan.folder import Plan
from precast.runtime.server.budget import Budget, Demand


class Placement(NamedTuple):
    """The memory that one build of a model takes while it is loaded, and how to load it."""

    device: str
    nbytes: int
    start: Callable[[Plan], EngineClient]
    too_large: str | None = None  # the cause and the remedy, if it can never be loaded


class Host(Protocol):
    """Gives models room and engines. Every model is declared before any is placed."""

    prepares_slowly: bool  # then requests go on with the old plan while a new one is prepared
    collectors: Sequence[Collector]  # of its own metrics

    def declare(self, name: str, plan: Plan, options: EngineOptions) -> None:
        """Count a model among those that share the memory."""

    def prepare(self, name: str, plan: Plan, options: EngineOptions) -> None:
        """Get ready for a plan that replaces a model's, or raise. It is called on a thread."""

    def place(self, name: str, plan: Plan, options: EngineOptions) -> Placement:
        """Find room for a model's plan."""

    def memory(self, device: str) -> int:
        """Return the bytes that a device has for all loaded models."""

    def check_health(self) -> None:
        """Raise if no model could run."""


class LocalHost(Host):
    """Runs models on one pool of threads, within one budget."""

    prepares_slowly = False
    collectors = ()

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._cores = SharedCores()
        self._demands: dict[str, Demand] = {}

    def declare(self, name: str, plan: Plan, options: EngineOptions) -> None:
        self._demands[name] = self._demand(plan, options)

    def prepare(self, name: str, plan: Plan, options: EngineOptions) -> None:
        from precast.runtime.executor.native import require_abi

        require_abi(plan)

    def place(self, name: str, plan: Plan, options: EngineOptions) -> Placement:
        budget = self._budget
        others = [demand for other, demand in self._demands.items() if other != name]
        if others and not plan.choose_target(options.device).needs.gpu:
            options = replace(options, gpu_layers=None)
        own = self._demand(plan, options)
        cache_bytes = budget.cache_bytes(own, others)
        nbytes = own.fixed + cache_bytes
        total = budget.total(own.device)
        is_free = not others and budget.is_whole  # it sizes itself, as under `run`
        if is_free or (own.can_split and (budget.given is None or nbytes <= budget.given)):
            nbytes = min(nbytes, total)
        start = partial(self._start, options, None if is_free else cache_bytes)
        if nbytes <= total:
            self._demands[name] = own
            return Placement(own.device, nbytes, start)
        remedy = "Raise --memory-mib" if total == budget.given else "Free some memory and start again"
        too_large = (
            f"{name} needs {nbytes / 2**20:,.1f} MiB, and this server has {total / 2**20:,.1f} MiB "
            f"for models. {remedy}, lower --kv-cache-tokens, or compile it with a smaller --quant."
        )
        return Placement(own.device, nbytes, start, too_large)

    def memory(self, device: str) -> int:
        return self._budget.total(device)

    def check_health(self) -> None:
        pass

    def close(self) -> None:
        """End the threads, once every engine is closed."""
        self._cores.close()

    def _demand(self, plan: Plan, options: EngineOptions) -> Demand:
        self._budget.measure(plan.choose_target(options.device).needs.gpu)
        return Demand.of(plan, options)

    def _start(self, options: EngineOptions, cache_bytes: int | None, plan: Plan) -> EngineCore:
        return EngineCore(plan, options, cores=self._cores, cache_bytes=cache_bytes)
