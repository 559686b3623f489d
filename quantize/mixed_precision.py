"""Choose the smallest mix of formats that meets a budget of KL divergence.

Sensitivities put every possible widening of a weight in order of loss saved for each bit spent. They only predict, so
how far to go down that list is settled by scoring whole models. fp8 is never chosen: it is int8's size, and coarser.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from precast.quantize.formats import GROUP
from precast.quantize.graph import Weight

Formats = dict[Weight, str]  # a weight that is left out keeps its float type

INT4_BITS, INT8_BITS = 4 + 20 / GROUP, 8 + 16 / GROUP
INT8_LOSS = 1 / 50  # of int4's, with the rounding of activations that both bring
CLOSE_ENOUGH = 0.96  # of the budget; the rest would buy under 1% of the size


def choose_mix(
    sensitivity: Mapping[Weight, float], budget: float, score: Callable[[Formats], float], trials: int
) -> Formats:
    """The smallest mix scored that meets the budget, or the best one scored if even the widest misses it."""
    steps = _widenings(sensitivity)
    predicted = np.append(np.cumsum([saved for _, _, saved in reversed(steps)])[::-1], 0)  # after each count of steps

    def mix(count: int) -> Formats:
        formats = dict.fromkeys(sensitivity, "int4") | {weight: format for weight, format, _ in steps[:count]}
        return {weight: format for weight, format in formats.items() if format != "none"}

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
        missed, met = (missed, count) if scores[count] <= budget else (count, met)
    return mix(met if met in scores else min(scores, key=scores.__getitem__))


def _widenings(sensitivity: Mapping[Weight, float]) -> list[tuple[Weight, str, float]]:
    """Each with the format that it leads to and the loss that it saves, best value first."""
    steps = []
    for weight, loss in sensitivity.items():
        tensor = weight.initializer.const_value
        assert tensor is not None
        for format, saved, bits in (
            ("int8", loss * (1 - INT8_LOSS), INT8_BITS - INT4_BITS),
            ("none", loss * INT8_LOSS, tensor.dtype.bitwidth - INT8_BITS),
        ):
            steps.append((saved / (bits * math.prod(tensor.shape.numpy())), (weight, format, saved)))
    return [step for _, step in sorted(steps, key=lambda step: -step[0])]


def _prediction_for(score: float, known: list[tuple[float, float]]) -> float:
    """The predicted loss at which to expect `score`, from up to two (predicted, scored) pairs around it."""
    if not known:
        return score
    (x0, y0), (x1, y1) = [(0.0, 0.0), *known][-2:]
    return max(x0 + (score - y0) * (x1 - x0) / (y1 - y0), 0) if y1 > y0 else math.inf
