"""Sample a token in NumPy, after temperature, top-k, top-p and min-p. A CPU plan has a kernel that does the same."""

from collections.abc import Callable

import numpy as np

from precast.runtime.sampling.logits import Logits, relative_weights

SampleToken = Callable[[Logits, float, int, float, float, float], int]
"""Takes logits, temperature, top-k (or 0), top-p, min-p and a uniform random number, and returns a token. If the
largest logit is not finite, it returns the number of logits."""

CDF_BLOCK = 256


def sample_token(logits: Logits, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
    """Sample as `SampleToken` says. Weights are relative to the best token's, so each filter is a minimum weight."""
    if not np.isfinite(peak := logits[logits.argmax()]):
        return len(logits)
    weights = relative_weights(logits, peak, temperature)
    if floor := max(_min_weight(weights, top_k, top_p), min_p):
        kept = np.flatnonzero(weights >= floor)
        return int(kept[_inverse_cdf(weights[kept], uniform)])
    return _inverse_cdf(weights, uniform)


def _min_weight(weights: Logits, top_k: int, top_p: float) -> float:
    floor = 0.0
    if top_k:
        floor = float(np.partition(weights, -top_k)[-top_k])
        weights = weights[weights >= floor]
    if top_p < 1:
        total = float(weights.sum())
        # All tokens below this weight together hold less than the share that is dropped, so they need no sorting.
        descending = np.sort(weights[weights >= min((1 - top_p) * total / len(weights), 1)])[::-1]
        last = np.searchsorted(descending.cumsum(dtype=np.float64), top_p * total)
        floor = float(descending[min(int(last), len(descending) - 1)])
    return floor


def _inverse_cdf(weights: Logits, uniform: float) -> int:
    """Return the index at which the running sum passes `uniform` of the total, by block first since cumsum is slow."""
    starts = np.arange(0, len(weights), CDF_BLOCK)
    ends = np.add.reduceat(weights, starts).cumsum(dtype=np.float64)
    block = int(np.searchsorted(ends, uniform * ends[-1], side="right"))
    before = ends[block - 1] if block else 0.0
    inside = weights[starts[block] : starts[block] + CDF_BLOCK].cumsum(dtype=np.float64)
    share = min((uniform * ends[-1] - before) / (ends[block] - before), 1 - 1e-12)
    return int(starts[block] + np.searchsorted(inside, share * inside[-1], side="right"))
