"""Engines that speculate whatever it costs, so that a test does not depend on this machine's timing."""

import itertools
from contextlib import closing

from precast.runtime import Engine


def eager_engine(plan, **options):
    engine = Engine(plan, **options)
    speculator = engine._core.loop.speculator
    speculator._clock, speculator._draft_cost = itertools.count().__next__, lambda tokens: 0
    return engine


def with_and_without(plan, options, prompts, params):
    """The replies with and without speculation, and the scheduler's counts with it."""
    plain = {name: value for name, value in options.items() if name not in ("speculate", "draft")}
    with Engine(plan, **plain) as engine:
        expected = engine.generate(prompts, params)
    with closing(eager_engine(plan, **options)) as engine:
        replies, scheduler = engine.generate(prompts, params), engine._core.loop.scheduler
        assert scheduler.pool.num_used == 0
        return replies, expected, {name: value for name, value in vars(scheduler).items() if name.startswith("num_")}
