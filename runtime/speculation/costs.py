"""What a step of each size costs, learned from the steps that run."""

import statistics
from collections import deque
from dataclasses import dataclass, field

SAMPLES = 5  # kept for each size
RECENT_STEPS = 6
DOUBT_STEPS = 256  # a size that was timed once is thought twice as cheap after this many steps without it
REFRESH_STEPS = 8


@dataclass
class _Timings:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    cost: float = 0.0
    last_step: int = 0


class StepCosts:
    """Costs by the number of tokens in a step. Where it does not know, it errs low, so that the size gets tried."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self._steps = max_tokens, 0
        self._timings: dict[int, _Timings] = {}
        self._table: list[float] | None = None

    def __call__(self, tokens: int) -> float:
        """The cost of so many tokens, in as few steps as they fit."""
        if self._table is None:
            self._table = self._estimate()
        return self._table[tokens] if tokens <= self._max_tokens else self._table[-1] * tokens / self._max_tokens

    def measured(self, tokens: int) -> float | None:
        """The usual cost of that very size."""
        return self._timings[tokens].cost if tokens in self._timings else None

    def record(self, tokens: int, cost: float) -> None:
        """Disturbances only ever slow a step, so the lower of two samples counts."""
        timings = self._timings.setdefault(tokens, _Timings())
        if len(timings.samples) < SAMPLES:
            self._table = None
        timings.samples.append(cost)
        timings.cost, timings.last_step = statistics.median_low(timings.samples), self._steps

    def age(self) -> None:
        """Count one of the engine's steps."""
        self._steps += 1
        if self._steps % REFRESH_STEPS == 0:
            self._table = None

    def _estimate(self) -> list[float]:
        """More tokens never cost less in all, nor more each. That bounds the sizes that have not been timed."""
        known = {
            tokens: timings.cost / (1 + (self._steps - timings.last_step) / DOUBT_STEPS / len(timings.samples) ** 2)
            for tokens, timings in self._timings.items()
        }
        table, each, ceiling = [0.0] * (self._max_tokens + 1), 0.0, float("inf")
        for tokens in range(max(known, default=0), 0, -1):
            if tokens in known:
                table[tokens] = ceiling = min(known[tokens], ceiling)
                each = min(each or ceiling, ceiling / tokens)
            else:
                table[tokens] = min(each * tokens, ceiling)
        for tokens in range(1, len(table)):
            if table[tokens] < table[tokens - 1]:
                table[tokens] = table[tokens - 1]
        return table


class Pace:
    """Turns seconds into costs. Steps slow down together as contexts grow or the machine gets busy, so a size is
    judged only against the other sizes that ran just before it."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_STEPS)

    def record(self, tokens: int, seconds: float) -> None:
        """Take the time of a step."""
        if not self._recent:
            self._costs.record(tokens, 1.0)
        elif others := [step for step in self._recent if step[0] != tokens]:
            self._costs.record(tokens, seconds / self._unit(others))
        else:
            self._costs.record(tokens, self._costs.measured(tokens) or 1.0)
        self._recent.append((tokens, seconds))

    def cost_of(self, seconds: float) -> float:
        """Other work, in the same unit."""
        return seconds / self._unit(list(self._recent))

    def _unit(self, steps: list[tuple[int, float]]) -> float:
        return statistics.median_low(seconds / (self._costs.measured(tokens) or 1.0) for tokens, seconds in steps)
