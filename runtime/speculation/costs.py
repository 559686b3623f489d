"""What a step of each size costs, learned from the steps that run."""

import statistics
from collections import deque

import numpy as np

KNOTS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # closer sizes differ by less than timings do
SAMPLES = 9  # kept for each knot
RECENT_STEPS = 6
LONG_STEP = 32  # a shorter one may have been timed at a bad moment, so it is forgotten once it goes unused:
STALE_STEPS = 32  # for this many steps for each of its samples
REFRESH_STEPS = 16


class StepCosts:
    """Costs by the number of tokens in a step, in straight lines between the sizes that have been timed."""

    def __init__(self, max_tokens: int) -> None:
        self._knots = [min(KNOTS, key=lambda knot: abs(knot - tokens)) for tokens in range(max_tokens + 1)]
        self._samples: dict[int, deque[tuple[int, float]]] = {}  # by knot: tokens and cost
        self._last_used: dict[int, int] = {}
        self._steps = 0
        self._table = [0.0] * (max_tokens + 1)

    def __call__(self, tokens: int) -> float:
        """The cost of so many tokens, in as few steps as they fit. It is 0 until a step has been timed."""
        most = len(self._table) - 1
        return self._table[tokens] if tokens <= most else self._table[most] * tokens / most

    def record(self, tokens: int, cost: float) -> None:
        """Where a size lies between known ones, the line counts as a first sample, to temper a disturbed one."""
        self._last_used[knot := self._knots[tokens]] = self._steps
        if knot not in self._samples:
            inside = self._samples and min(self._samples) < knot < max(self._samples)
            self._samples[knot] = deque([(tokens, self(tokens))] if inside else [], SAMPLES)
        self._samples[knot].append((tokens, cost))
        if len(self._samples[knot]) < SAMPLES:
            self._refresh()

    def age(self) -> None:
        """Count one of the engine's steps."""
        self._steps += 1
        if self._steps % REFRESH_STEPS == 0:
            for knot in [knot for knot in self._samples if knot < LONG_STEP]:
                if self._steps - self._last_used[knot] > STALE_STEPS * len(self._samples[knot]):
                    del self._samples[knot]
            self._refresh()

    def _refresh(self) -> None:
        points = [tuple(map(statistics.median, zip(*own, strict=True))) for _, own in sorted(self._samples.items())]
        if not points:
            self._table = [0.0] * len(self._table)
            return
        sizes, costs = np.array(points).T
        # Past the largest, go on as from the smallest to it. With one size known, larger seem free, and so get tried.
        slope = max(costs[-1] - costs[0], 0) / max(sizes[-1] - sizes[0], 1)
        tokens = np.arange(len(self._table))
        table = np.interp(tokens, [0, *sizes], [0, *costs]) + slope * np.maximum(tokens - sizes[-1], 0)
        self._table = np.maximum.accumulate(table).tolist()


class Pace:
    """Turns seconds into costs. Steps slow down together as contexts grow or the machine gets busy, so a size is
    judged only against the other sizes that ran just before it."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_STEPS)

    def record(self, tokens: int, seconds: float) -> None:
        """Take the time of a step."""
        others = [step for step in self._recent if step[0] != tokens]
        self._costs.record(tokens, seconds / self._unit(others) if others else self._costs(tokens) or 1.0)
        self._recent.append((tokens, seconds))

    def cost_of(self, seconds: float) -> float:
        """Other work, in the same unit."""
        return seconds / self._unit(list(self._recent))

    def _unit(self, steps: list[tuple[int, float]]) -> float:
        return statistics.median(seconds / self._costs(tokens) for tokens, seconds in steps)
