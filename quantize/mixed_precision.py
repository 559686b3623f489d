"""Choose the smallest mix of formats that meets a budget of KL divergence.

Sensitivities put every possible widening of a weight in order of loss saved for each bit spent. They only predict, so
how far to go down that list is decided by scoring whole models.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from precast.quantize.formats import MIXED_PRECISION, Format
from precast.quantize.graph import WeightSite

Formats = dict[WeightSite, Format]  # a weight that is left out keeps its float type

NARROW, WIDE = MIXED_PRECISION
WIDE_LOSS = 1 / 50  # as a share of the narrow format's, with the quantized activations that both bring
CLOSE_ENOUGH = 0.96  # of the budget; the rest would buy under 1% of the size


@dataclass(frozen=True)
class _Widening:
    site: WeightSite
    format: Format | None  # None is the weight's own float type
    loss_saved: float
    bits_spent: float


def choose_mix(
    sensitivity: Mapping[WeightSite, float], budget: float, score: Callable[[Formats], float], trials: int
) -> Formats:
    """Return the smallest mix scored that meets the budget, or the best one scored if even the widest misses it."""
    steps = _widenings(sensitivity)
    predicted = np.append(np.cumsum([x.loss_saved for x in reversed(steps)])[::-1], 0)  # after each count of steps

    def mix(count: int) -> Formats:
        formats = dict.fromkeys(sensitivity, NARROW) | {step.site: step.format for step in steps[:count]}
        return {site: format for site, format in formats.items() if format is not None}

    scores: dict[int, float] = {}
    missed, met = -1, len(steps) + 1  # the counts between these two are still open
    while met - missed > 1:
        if met in scores and (len(scores) >= trials or scores[met] >= CLOSE_ENOUGH * budget):
            break
        known = sorted((float(predicted[count]), scores[count]) for count in (missed, met) if count in scores)
        # Past the planned trials nothing has met the budget yet, so aim ever further below it.
        aim = budget * (1 + CLOSE_ENOUGH) / 2 / 4 ** max(len(scores) + 1 - trials, 0)
        count = int(np.clip(np.argmax(predicted <= _prediction_for(aim, known)), missed + 1, met - 1))
        scores[count] = score(mix(count))
        if scores[count] <= budget:
            met = count
        else:
            missed = count
    return mix(met if met in scores else min(scores, key=scores.__getitem__))


def _widenings(sensitivity: Mapping[WeightSite, float]) -> list[_Widening]:
    """Return both widenings of every weight, with the most loss saved for each bit first."""
    steps = []
    for site, loss in sensitivity.items():
        size = math.prod(site.shape)
        to_wide = WIDE.bits_per_weight - NARROW.bits_per_weight
        to_float = site.tensor.dtype.bitwidth - WIDE.bits_per_weight
        steps.append(_Widening(site, WIDE, loss * (1 - WIDE_LOSS), to_wide * size))
        steps.append(_Widening(site, None, loss * WIDE_LOSS, to_float * size))
    return sorted(steps, key=lambda step: -step.loss_saved / step.bits_spent)


def _prediction_for(score: float, known: list[tuple[float, float]]) -> float:
    """Return the predicted loss at which to expect `score`, from up to two (predicted, scored) pairs around it."""
    if not known:
        return score
    (x0, y0), (x1, y1) = [(0.0, 0.0), *known][-2:]
    return max(x0 + (score - y0) * (x1 - x0) / (y1 - y0), 0) if y1 > y0 else math.inf
