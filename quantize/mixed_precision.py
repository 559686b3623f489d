"""Choose a mix of formats: the one that loses least within a size, or the smallest within a KL divergence.

From the narrowest formats, every widening is put in order of loss saved for each byte spent. A size says where that
list ends. Sensitivities only predict, so where it meets a divergence is decided by scoring whole models.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from precast.quantize.formats import NEAR_LOSSLESS, ROTATED_FORMATS, Format
from precast.quantize.graph import WeightSite, makes_values
from precast.quantize.rtn import quantize_rtn
from precast.quantize.smoothing import share_inputs

Choice = Format | None  # None is the weight's own float type
Mix = dict[str, Format]  # by a weight's name. One that is left out keeps its float type

CHOICES: tuple[Choice, ...] = (*ROTATED_FORMATS, None)
CLOSE_ENOUGH = 0.96  # of the budget; the rest would buy under 1% of the size


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of a weights file: for each weight, by name, in each of `CHOICES`, and for all else."""

    by_weight: Mapping[str, Mapping[Choice, int]]
    fixed: int

    @property
    def least(self) -> int:
        return self.fixed + sum(min(own.values()) for own in self.by_weight.values())


@dataclass(frozen=True)
class _Widening:
    names: tuple[str, ...]
    format: Choice
    loss_saved: float
    bytes_spent: int


@dataclass(frozen=True)
class Mixes:
    """Ever wider mixes. Each is the one before it with one more widening."""

    narrowest: Mapping[str, Choice]
    widenings: Sequence[_Widening]
    losses: Sequence[float]  # as predicted, for each mix

    def __len__(self) -> int:
        return len(self.losses)

    def __getitem__(self, number: int) -> Mix:
        widened = {name: x.format for x in self.widenings[: range(len(self))[number]] for name in x.names}
        return {name: format for name, format in {**self.narrowest, **widened}.items() if format}


def tie_siblings(sites: Iterable[WeightSite]) -> list[tuple[str, ...]]:
    """Return the names of the weights that get one format, since each combination of siblings' is another kernel."""
    tied = defaultdict(list)
    for number, siblings in enumerate(share_inputs(sites)):
        for site in siblings:
            tied[number, site.shape, makes_values(site)].append(site.name)
    return list(map(tuple, tied.values()))


def list_mixes(
    ties: Iterable[tuple[str, ...]], sensitivity: Mapping[str, float], sizes: WeightSizes, most_bytes: float
) -> Mixes:
    """Return the mixes from the least size up to `most_bytes`, which must be at least that."""
    narrowest: dict[str, Choice] = {}
    candidates: list[_Widening] = []
    loss = 0.0
    for names in ties:
        own = {choice: sum(sizes.by_weight[name][choice] for name in names) for choice in CHOICES}
        first = min(reversed(CHOICES), key=own.__getitem__)
        narrowest |= dict.fromkeys(names, first)
        total = sum(sensitivity[name] for name in names)
        loss += total * relative_error(first)
        candidates += _widenings(names, total, own, first)
    room = most_bytes - sizes.least
    widenings = []
    losses = [loss]
    stuck = set()  # a weight's later widenings start from the one that did not fit
    for widening in sorted(candidates, key=lambda x: -x.loss_saved / x.bytes_spent):
        if widening.names in stuck or widening.bytes_spent > room:
            stuck.add(widening.names)
        else:
            room -= widening.bytes_spent
            widenings.append(widening)
            losses.append(max(losses[-1] - widening.loss_saved, 0))
    return Mixes(narrowest, widenings, losses)


def smallest_within(mixes: Mixes, budget: float, score: Callable[[Mix], float], trials: int) -> Mix:
    """Return the smallest mix scored that meets the budget, or the best one scored if even the widest misses it."""
    scores: dict[int, float] = {}
    missed, met = -1, len(mixes)  # the mixes between these two are still open
    while met - missed > 1:
        if met in scores and (len(scores) >= trials or scores[met] >= CLOSE_ENOUGH * budget):
            break
        known = sorted((mixes.losses[number], scores[number]) for number in (missed, met) if number in scores)
        # Past the planned trials nothing has met the budget yet, so aim ever further below it.
        aim = budget * (1 + CLOSE_ENOUGH) / 2 / 4 ** max(len(scores) + 1 - trials, 0)
        allowed = _prediction_for(aim, known)
        number = min(max(sum(loss > allowed for loss in mixes.losses), missed + 1), met - 1)
        scores[number] = score(mixes[number])
        if scores[number] <= budget:
            met = number
        else:
            missed = number
    return mixes[met if met in scores else min(scores, key=scores.__getitem__)]


def relative_error(choice: Choice) -> float:
    """Return the squared error of a product, as a share of its square. Activations lose what int8 weights do."""
    return _weight_error(choice) + _weight_error(NEAR_LOSSLESS) if choice else 0


@functools.cache
def _weight_error(format: Format) -> float:
    matrix = np.random.RandomState(0).normal(size=(32, 2048)).astype(np.float32)  # as rotation leaves any weights
    with ThreadPoolExecutor(1) as workers:
        weight = quantize_rtn(matrix, format, np.ones((1, matrix.shape[1]), np.float16), workers)
    return float(np.square(weight.dequantize() - matrix).mean())


def _widenings(
    names: tuple[str, ...], sensitivity: float, sizes: Mapping[Choice, int], current: Choice
) -> Iterator[_Widening]:
    """Yield the steps up to float, each the one that saves the most for a byte. So none saves more than the last."""
    while wider := CHOICES[CHOICES.index(current) + 1 :]:
        saved = {x: relative_error(current) - relative_error(x) for x in wider}
        spent = {x: sizes[x] - sizes[current] for x in wider}
        rates = {x: saved[x] / spent[x] for x in wider}
        current = max(rates, key=rates.__getitem__)
        yield _Widening(names, current, sensitivity * saved[current], spent[current])


def _prediction_for(score: float, known: list[tuple[float, float]]) -> float:
    """Return the predicted loss at which to expect `score`, from up to two (predicted, scored) pairs around it."""
    if not known:
        return score
    (x0, y0), (x1, y1) = [(0.0, 0.0), *known][-2:]
    return max(x0 + (score - y0) * (x1 - x0) / (y1 - y0), 0) if y1 > y0 else math.inf
