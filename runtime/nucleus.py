"""A top-p draw without the exponential of every logit, which would be most of its cost.

The many unlikely tokens matter only through their total weight, which moves the edge of the nucleus a little. So that
total is only bounded, and the draw stands if it is the same wherever in those bounds the edge lies.
"""

import math

import numpy as np
from numpy.typing import NDArray

TEMPERATURES = (0.2, 2)  # for which `rough_weights` is as good as it says
ROUGH_LOW, ROUGH_HIGH = 0.99, 1.075  # a rough weight over the true one
LEAST_EXPONENT = -85  # of a normal float32
SUM_ERROR = 1e-5
HEAD_SHARES = (3e-4, 1e-5)  # a token is weighed exactly if it holds this much of the weight that top-p drops

_UNITS = 1024  # to a logit, in a float32 near `_PIVOT`, whose bits then count them
_PIVOT = 1.5 * 2**23 / _UNITS
_PIVOT_BITS, _ONE_BITS = np.array([_PIVOT, 1], np.float32).view(np.uint32).tolist()


def rough_weights(logits: NDArray[np.float32], peak: float, temperature: float) -> NDArray[np.float32]:
    """exp((logits - peak) / temperature) in two passes: a float's bits are nearly linear in its logarithm."""
    slope = round(2**23 / math.log(2) / temperature / _UNITS)
    offset = (_ONE_BITS - _PIVOT_BITS * slope) % 2**32 / slope / _UNITS  # so that the peak's product wraps round to 1.0
    bits = (logits + np.float32(_PIVOT + offset - peak)).view(np.uint32)
    bits *= np.uint32(slope)
    return bits.view(np.float32)


def draw_from_nucleus(
    logits: NDArray[np.float32], peak: float, temperature: float, top_p: float, uniform: float
) -> int | None:
    """The token that the whole calculation would draw, or None if only that can tell."""
    if not TEMPERATURES[0] <= temperature <= TEMPERATURES[1] or abs(peak) > _PIVOT / 8:
        return None
    if logits[logits.argmin()] < (lowest := peak + LEAST_EXPONENT * temperature):
        logits = np.maximum(logits, np.float32(lowest))
    rough = rough_weights(logits, peak, temperature)
    rough_total = float(np.einsum("i->", rough))  # faster than `sum`
    for share in HEAD_SHARES:
        (head,) = (rough > min(share * (1 - top_p) * rough_total, 0.5)).nonzero()
        weights = np.exp((logits[head] - np.float32(peak)) / np.float32(temperature))
        descending = np.sort(weights)[::-1]
        sums = np.add.accumulate(descending, dtype=np.float64)
        tail, error = rough_total - float(np.add.reduce(rough[head])), SUM_ERROR * rough_total
        least, most = float(sums[-1]) + tail / ROUGH_HIGH - error, float(sums[-1]) + tail / ROUGH_LOW + error
        first, last = sums.searchsorted((top_p * least, top_p * most)).tolist()
        if last >= len(head) or descending[last] == descending[-1]:  # the nucleus may reach beyond the head
            continue
        if (index := _settled_draw(weights, descending[first], descending[last], uniform)) is not None:
            return int(head[index])
    return None


def _settled_draw(weights: NDArray[np.float32], high: np.float32, low: np.float32, uniform: float) -> int | None:
    """The index drawn from among the weights that reach a floor, if it is the same for all from `low` to `high`."""
    (kept,) = (weights >= low).nonzero()
    weights = weights[kept]
    widest = np.add.accumulate(weights, dtype=np.float64)
    index = int(widest.searchsorted(point := uniform * float(widest[-1]), "right"))
    if low < high:
        doubtful = weights * (weights < high)
        before, after = float(np.add.reduce(doubtful[:index])), float(np.add.reduce(doubtful[index:]))
        end = float(widest[index])
        start = end - float(weights[index])
        if doubtful[index] or point + (1 - uniform) * before >= end or point - uniform * after < start:
            return None
    return int(kept[index])
