"""Run a model whose layers are split among several stages, which all use the same page and slot numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from precast.runtime.executor.interface import Activations, Executor, PipelinedExecutor, QueueingExecutor, Row, Stage
from precast.runtime.executor.placement import Part
from precast.runtime.executor.step import Step
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.step_limits import StepLimits


class Pipeline(Executor):
    """Owns stages in this process that hold every layer between them, and runs one after another."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.cache_size = _smallest([stage.cache_size for stage in stages])
        self.limits = functools.reduce(StepLimits.within, (stage.limits for stage in stages))

    def run(self, step: Step) -> Sequence[Row]:
        activations = None
        for stage in self.stages[:-1]:
            activations = stage.forward(step, activations)
        return self.stages[-1].run(step, activations)

    def close(self) -> None:
        for stage in self.stages:
            stage.close()


class LoadedStage(NamedTuple):
    """What a stage in another process says of itself."""

    part: Part
    cache_size: CacheSize
    limits: StepLimits


class Upstream(Protocol):
    """The stages before the last, in other processes. Each runs steps in the order that they were queued."""

    stages: Sequence[LoadedStage]
    layers_left: range

    @property
    def parts(self) -> list[Part]:
        return [stage.part for stage in self.stages]

    def queue(self, step: Step) -> Callable[[], Activations]:
        """Start a step, and return a function that waits for what the last stage needs."""

    def close(self) -> None:
        """End the stages."""


class _Queued(NamedTuple):
    wait: Callable[[], Sequence[Row]]
    is_sampled: bool = False


class RemotePipeline(PipelinedExecutor):
    """Owns an upstream and the last stage. That is the one beside the scheduler, so logits never leave a process."""

    def __init__(self, upstream: Upstream, last: Stage, vocab_size: int) -> None:
        self._upstream = upstream
        self._last = last
        self.num_stages = len(upstream.stages) + 1
        self.vocab_size = vocab_size
        self.samples = isinstance(last, QueueingExecutor) and last.samples
        self.cache_size = _smallest([*(stage.cache_size for stage in upstream.stages), last.cache_size])
        self.limits = functools.reduce(StepLimits.within, (stage.limits for stage in upstream.stages), last.limits)

    def queue(self, step: Step) -> _Queued:
        activations = self._upstream.queue([segment._replace(samplings=()) for segment in step])
        return _Queued(lambda: self._last.run(step, activations()))

    def run(self, step: Step) -> Sequence[Row]:
        return self.queue(step).wait()

    def close(self) -> None:
        self._upstream.close()
        self._last.close()


def _smallest(sizes: Sequence[CacheSize]) -> CacheSize:
    return CacheSize(
        min(size.pages for size in sizes),
        {window: min(size.window_pages[window] for size in sizes) for window in sizes[0].window_pages},
        min((size.slots for size in sizes if size.slots), default=0),
    )
