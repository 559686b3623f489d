"""Learn what a step of each size costs, from the steps that run.

The logarithm of a step's time is taken as a pace plus a curve over its tokens. The pace wanders, as contexts grow or
the machine gets busy, and is the same for the model and its draft. A Kalman filter tells the two apart, and lets one
timed size inform its neighbours.
"""

import math

import numpy as np

KNOTS = np.array([*range(1, 9), 12, 16, 24, 32, 64, 128, 256])  # the curves are straight between these, in logarithms
KNEE = 5  # before any timing, this many tokens are thought to cost as much as reading the weights
# These four are standard deviations of logarithms.
CURVE_PRIOR_STD = 0.2  # for each doubling of the tokens
DRAFT_PRIOR_STD = 0.3  # of the draft model's level
MEASUREMENT_STD = 0.15
PACE_DRIFT_STD = 0.02  # in a step
FORGETTING = 1 / 150  # how far the curves fall back to their prior in a step, so that no size is shunned for ever
OUTLIER_STDS = 2.5
STEADY_STEPS = 8  # of a run of one size, only one step in this many is looked at

MODEL, DRAFT = 0, 1  # which of the two ran a step


class StepCosts:
    """Estimates a step's cost, in no particular unit.

    The filter's state is the pace, then the model's curve at each knot, then the draft model's. `draft_size` is the
    prior for the draft model's cost over the model's.
    """

    def __init__(self, max_tokens: int, draft_size: float) -> None:
        log_tokens = np.log(np.arange(max_tokens + 1).clip(1))
        columns = [np.interp(log_tokens, np.log(KNOTS), one_hot) for one_hot in np.eye(len(KNOTS))]
        self._interpolation = np.stack(columns, axis=1)  # [tokens, knots]
        curve = np.log(KNEE + KNOTS)
        self._prior = np.concatenate([[0], curve, curve + math.log(draft_size)])
        walk = CURVE_PRIOR_STD**2 * np.log2(np.minimum.outer(KNOTS, KNOTS))  # a random walk's covariance
        self._prior_covariance = np.zeros((len(self._prior),) * 2)
        self._prior_covariance[1:, 1:] = np.block([[walk, walk], [walk, 1.5 * walk + DRAFT_PRIOR_STD**2]])
        self._state = self._prior.copy()
        self._covariance = self._prior_covariance.copy()
        self._covariance[0, 0] = 1e4  # nothing is known of the pace
        self._last_tokens = 0
        self._skipped_steps = 0
        self._last_outlier = 0.0  # the last residual, if it was an outlier
        self._tables = self._tabulate()

    def __call__(self, tokens: int, runner: int = MODEL) -> float:
        """Return the cost of so many tokens, in as few steps as they fit."""
        table = self._tables[runner]
        return table[tokens] if tokens < len(table) else table[-1] * tokens / (len(table) - 1)

    def record(self, tokens: int, seconds: float, runner: int = MODEL) -> None:
        """Update the estimates with the time that a step took."""
        if runner == MODEL:
            steady = tokens == self._last_tokens
            self._last_tokens = tokens
            self._skipped_steps += 1
            if steady and self._skipped_steps < STEADY_STEPS and not self._last_outlier:
                return
            self._predict()
        observation = np.zeros(len(self._state))
        observation[0] = 1
        observation[1:].reshape(2, -1)[runner] = self._interpolation[min(tokens, len(self._interpolation) - 1)]
        residual = math.log(max(seconds, 1e-9)) - float(observation @ self._state)
        noise = MEASUREMENT_STD**2
        is_outlier = residual**2 > OUTLIER_STDS**2 * (observation @ self._covariance @ observation + noise)
        if is_outlier and residual * self._last_outlier > 0:  # twice running: the pace has jumped
            self._covariance[0, 0] += residual**2
        elif is_outlier:  # probably a stall
            noise = residual**2
        self._last_outlier = residual if is_outlier else 0.0
        cross_covariance = self._covariance @ observation
        gain = cross_covariance / (observation @ cross_covariance + noise)
        self._state += gain * residual
        self._covariance -= np.outer(gain, cross_covariance)
        self._tables = self._tabulate()

    def _predict(self) -> None:
        """Let the pace drift and the curves fall back to their prior, over the steps since the last update."""
        steps = self._skipped_steps
        self._skipped_steps = 0
        kept = np.full(len(self._state), 1 - FORGETTING * steps)
        kept[0] = 1
        self._state = self._prior + kept * (self._state - self._prior)
        self._covariance = np.outer(kept, kept) * self._covariance + (1 - kept[1] ** 2) * self._prior_covariance
        self._covariance[0, 0] += PACE_DRIFT_STD**2 * steps

    def _tabulate(self) -> list[list[float]]:
        """Return the costs as [runner, tokens], never falling as the tokens grow."""
        costs = np.exp(self._state[1:].reshape(2, -1) @ self._interpolation.T)
        tables: list[list[float]] = np.maximum.accumulate(costs, axis=1).tolist()
        return tables
