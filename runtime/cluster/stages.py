"""Run all but the last of a model's stages as Ray actors, each in a bundle of its replica's placement group.

The replica queues a step on every stage at once, each with a reference to the result of the one before. Ray carries the
activations, and runs one caller's calls in order.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import ray

from precast.runtime.cluster import actors
from precast.runtime.cluster.shipping import Offer, Receiver, send_plan
from precast.runtime.engine_client import EngineOptions
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import EngineError
from precast.runtime.executor.interface import Activations
from precast.runtime.executor.pipeline import LoadedStage, Upstream
from precast.runtime.executor.placement import Part, split_layers
from precast.runtime.executor.step import Step
from precast.runtime.loading import Loader
from precast.runtime.lora.adapter import read_adapters
from precast.runtime.plan.folder import Plan
from precast.runtime.server.budget import Budget, Demand
from precast.runtime.server.host import LocalHost


class StageActor(Receiver):
    """Holds the weights and the state of some layers of one plan."""

    def load(
        self, offer: Offer, layers: range, options: EngineOptions, cpus: int, cache_bytes: int | None
    ) -> LoadedStage:
        """Load the layers for this node's best target."""
        plan = self.find(offer)
        threads = actors.default_threads(cpus)
        part = Part(plan.choose_target(options.device), layers)
        loader = Loader(threads, None, list(read_adapters(options.lora or {}).values()))
        self._stage = loader.load_stage(plan, part, options.kv_cache_tokens, cache_bytes)
        self._num_steps = 0
        return LoadedStage(part, self._stage.cache_size, self._stage.limits)

    def forward(self, number: int, step: Step, activations: Activations | None) -> Activations:
        """Compute these layers of a step."""
        if number != self._num_steps:  # it would read pages that are not written yet
            raise EngineError(f"Step {number} came in place of step {self._num_steps}.")
        self._num_steps += 1
        return self._stage.forward(step, activations)


class RayUpstream(Upstream):
    """Stage `i` is in bundle `i + 1`, since the first bundle is that of the replica itself, with the last stage."""

    def __init__(self, plan: Plan, options: EngineOptions, count: int, cpus: int, cache_bytes: int | None) -> None:
        *ranges, self.layers_left = split_layers(plan, count)
        self._actors = [ray.remote(StageActor).options(**actors.in_bundle(i)).remote() for i in range(1, count)]
        self._num_steps = 0
        offer = Offer.of(plan)

        async def load() -> list[LoadedStage]:
            stages = list(map(actors.remote, self._actors))
            for stage in stages:  # in turn, since two may be on one node
                await send_plan(plan, offer, stage)
            own = replace(options, draft=None)
            loads = [x("load", offer, layers, own, cpus, cache_bytes) for x, layers in zip(stages, ranges, strict=True)]
            return list(await asyncio.gather(*loads))

        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self.stages = asyncio.run(load())
            except ConnectionError as error:
                raise EngineError(f"A stage was lost while it loaded {plan.name}. Check that it fits.") from error
            on_failure.pop_all()

    def queue(self, step: Step) -> Callable[[], Activations]:
        result = None
        for actor in self._actors:
            result = actor.forward.remote(self._num_steps, step, result)
        self._num_steps += 1
        return partial(ray.get, result)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


class StagedHost(LocalHost):
    """Splits each language model into `count` stages. Other models are small, and stay whole beside the last."""

    def __init__(self, budget: Budget, count: int, cpus: int) -> None:
        super().__init__(budget)
        self._count = count
        self._cpus = cpus

    def _demand(self, plan: Plan, options: EngineOptions) -> Demand:
        whole = super()._demand(plan, options)
        if plan.manifest.task != "generate":
            return whole
        count = self._count
        return Demand(whole.device, whole.fixed // count, whole.least_cache // count, whole.most_cache // count)

    def _start(self, options: EngineOptions, cache_bytes: int | None, plan: Plan) -> EngineCore:
        if plan.manifest.task != "generate":
            return super()._start(options, cache_bytes, plan)
        with ExitStack() as on_failure:
            upstream = RayUpstream(plan, options, self._count, self._cpus, cache_bytes)
            on_failure.callback(upstream.close)
            engine = EngineCore(plan, options, cores=self._cores, cache_bytes=cache_bytes, upstream=upstream)
            on_failure.pop_all()
        return engine
