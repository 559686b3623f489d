"""What a step of each size costs, learned from the steps that run.

The logarithm of a step's time is taken as a pace plus a curve over its tokens. The pace wanders, as contexts grow or
the machine gets busy, and is the same for the model and its draft. A Kalman filter tells the two apart, and lets one
timed size inform its neighbours.
"""

import math

import numpy as np

KNOTS = np.array([*range(1, 9), 12, 16, 24, 32, 64, 128, 256])  # the curves are straight between these, in logarithms
KNEE = 5  # before any timing, this many tokens are thought to cost as much as reading the weights
# Standard deviations, of logarithms:
CURVE_DOUBT = 0.2  # of that first curve, for each doubling of the tokens
DRAFT_DOUBT = 0.3  # of the draft's level
TIMING_NOISE = 0.15
PACE_DRIFT = 0.02  # in a step
FORGETTING = 1 / 150  # how far the curves fall back to the first in a step, so that no size is shunned for ever
SURPRISE = 2.5  # in standard deviations
STEADY_STEPS = 8  # of a run of one size, only one step in this many is looked at

MODEL, DRAFT = 0, 1


class StepCosts:
    """Costs are in no particular unit. `draft_size` is a first estimate of the draft's cost over the model's."""

    def __init__(self, max_tokens: int, draft_size: float) -> None:
        sizes, knots = np.log(np.arange(max_tokens + 1).clip(1)), np.log(KNOTS)
        self._blend = np.stack([np.interp(sizes, knots, one) for one in np.eye(len(KNOTS))], axis=1)  # [tokens, knots]
        curve = np.log(KNEE + KNOTS)
        self._first = np.concatenate([[0], curve, curve + math.log(draft_size)])  # the pace, and then each curve
        wander = CURVE_DOUBT**2 * np.log2(np.minimum.outer(KNOTS, KNOTS))
        self._doubt = np.zeros((len(self._first),) * 2)
        self._doubt[1:, 1:] = np.block([[wander, wander], [wander, 1.5 * wander + DRAFT_DOUBT**2]])
        self._state, self._covariance = self._first.copy(), self._doubt.copy()
        self._covariance[0, 0] = 1e4
        self._last_tokens, self._unseen_steps, self._last_surprise = 0, 0, 0.0
        self._tabulate()

    def __call__(self, tokens: int, runner: int = MODEL) -> float:
        """The cost of so many tokens, in as few steps as they fit."""
        table = self._tables[runner]
        return table[tokens] if tokens < len(table) else table[-1] * tokens / (len(table) - 1)

    def record(self, tokens: int, seconds: float, runner: int = MODEL) -> None:
        """Take the time of a step."""
        if runner == MODEL:
            steady, self._last_tokens = tokens == self._last_tokens, tokens
            self._unseen_steps += 1
            if steady and self._unseen_steps < STEADY_STEPS and not self._last_surprise:
                return
            self._drift()
        seen = np.zeros(len(self._state))
        seen[0], seen[1:].reshape(2, -1)[runner] = 1, self._blend[min(tokens, len(self._blend) - 1)]
        error, noise = math.log(max(seconds, 1e-9)) - float(seen @ self._state), TIMING_NOISE**2
        surprising = error**2 > SURPRISE**2 * (seen @ self._covariance @ seen + noise)
        if surprising and error * self._last_surprise > 0:  # twice running: the pace has jumped
            self._covariance[0, 0] += error**2
        elif surprising:  # probably a stall
            noise = error**2
        self._last_surprise = error if surprising else 0.0
        related = self._covariance @ seen
        gain = related / (seen @ related + noise)
        self._state += gain * error
        self._covariance -= np.outer(gain, related)
        self._tabulate()

    def _drift(self) -> None:
        steps, self._unseen_steps = self._unseen_steps, 0
        kept = np.full(len(self._state), 1 - FORGETTING * steps)
        kept[0] = 1
        self._state = self._first + kept * (self._state - self._first)
        self._covariance = np.outer(kept, kept) * self._covariance + (1 - kept[1] ** 2) * self._doubt
        self._covariance[0, 0] += PACE_DRIFT**2 * steps

    def _tabulate(self) -> None:
        costs = np.exp(self._state[1:].reshape(2, -1) @ self._blend.T)
        self._tables: list[list[float]] = np.maximum.accumulate(costs, axis=1).tolist()
