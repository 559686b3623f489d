"""Run a model whose layers are split among several stages, one after another."""

import functools
from collections.abc import Sequence

from precast.runtime.executor.interface import Executor, Row, Stage
from precast.runtime.executor.step import Step
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.step_limits import StepLimits


class Pipeline(Executor):
    """Owns stages that hold every layer between them, in order. They all use the same page and slot numbers."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        sizes = [stage.cache_size for stage in stages]
        self.cache_size = CacheSize(
            min(size.pages for size in sizes),
            {window: min(size.window_pages[window] for size in sizes) for window in sizes[0].window_pages},
            min((size.slots for size in sizes if size.slots), default=0),
        )
        self.limits = functools.reduce(StepLimits.within, (stage.limits for stage in stages))

    def run(self, step: Step) -> Sequence[Row]:
        activations = None
        for stage in self.stages[:-1]:
            activations = stage.forward(step, activations)
        return self.stages[-1].run(step, activations)

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
