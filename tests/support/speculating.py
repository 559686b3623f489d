"""Engines that speculate whatever it costs, so that a test does not depend on this machine's timing."""

from contextlib import closing

from precast.runtime import Engine
from precast.runtime.speculation.costs import MODEL


class FlatCosts:
    """Every step of the model costs the same, and the draft is free."""

    def __call__(self, tokens, runner=MODEL):
        return float(runner == MODEL)

    def record(self, *_):
        pass


def eager_engine(plan, **options):
    engine = Engine(plan, **options)
    engine._core.loop.speculator._costs = FlatCosts()
    return engine


def with_and_without(plan, options, prompts, params):
    """The replies with and without speculation, and the scheduler's counts with it."""
    plain = {name: value for name, value in options.items() if name not in ("speculate", "draft")}
    with Engine(plan, **plain) as engine:
        expected = engine.generate(prompts, params)
    with closing(eager_engine(plan, **options)) as engine:
        replies, scheduler = engine.generate(prompts, params), engine._core.loop.scheduler
        assert scheduler.cache.usage == 0
        return replies, expected, {name: value for name, value in vars(scheduler).items() if name.startswith("num_")}
