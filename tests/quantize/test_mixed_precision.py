import itertools
import math

import numpy as np
import pytest

from precast.quantize.formats import ROTATED_INT3
from precast.quantize.mixed_precision import CHOICES, WeightSizes, list_mixes, relative_error, smallest_within


def model(seed, count):
    """Return ties, sensitivities and sizes. Narrow rows are filled to whole blocks, so float may be the smaller."""
    random = np.random.RandomState(seed)
    names = [f"w{i}" for i in range(count)]
    by_weight = {}
    for name in names:
        weights, filled = random.randint(100, 300), random.choice([1, 1, 1, 2.5])
        by_weight[name] = {x: int(weights * (x.bits_per_weight * filled if x else 16)) for x in CHOICES}
    sensitivity = dict(zip(names, random.lognormal(-3, 1.5, count), strict=True))
    return [tuple(names[:2]), *zip(names[2:])], sensitivity, WeightSizes(by_weight, 77)


def size_of(mix, sizes):
    return sizes.fixed + sum(own[mix.get(name)] for name, own in sizes.by_weight.items())


def loss_of(mix, sensitivity):
    return sum(sensitivity[name] * relative_error(format) for name, format in mix.items())


def test_each_bit_leaves_about_a_quarter_of_the_error():
    errors = [relative_error(choice) for choice in CHOICES]
    assert errors == sorted(errors, reverse=True) and errors[-1] == 0
    assert 3 < errors[0] / errors[1] < 5 and 3 < errors[1] / errors[2] < 5


@pytest.mark.parametrize("seed", range(20))
def test_a_mix_never_exceeds_its_size_and_leaves_little_of_it(seed):
    ties, sensitivity, sizes = model(seed, 40)
    most = sizes.least * (1 + seed / 20)
    mixes = list_mixes(ties, sensitivity, sizes, most)
    assert size_of(mixes[0], sizes) == sizes.least and most - 2500 < size_of(mixes[-1], sizes) <= most
    assert mixes[-1].get("w0") == mixes[-1].get("w1")
    assert mixes.losses[-1] == pytest.approx(loss_of(mixes[-1], sensitivity))


@pytest.mark.parametrize("seed", range(3))
def test_no_other_mix_is_smaller_and_loses_less(seed):
    ties, sensitivity, sizes = model(seed, 5)
    others = [
        {name: x for names, x in zip(ties, choices, strict=True) for name in names if x}
        for choices in itertools.product(CHOICES, repeat=len(ties))
    ]
    scored = [(size_of(mix, sizes), loss_of(mix, sensitivity)) for mix in others]
    for mix in list_mixes(ties, sensitivity, sizes, math.inf):
        size = size_of(mix, sizes)
        assert loss_of(mix, sensitivity) == pytest.approx(min(loss for own, loss in scored if own <= size))


def search(budget, floor=0.0, room=math.inf):
    """Return the mix, its score and the count of trials, where true losses are three times the predicted ones."""
    ties, sensitivity, sizes = model(0, 40)
    scores = []

    def score(mix):
        assert size_of(mix, sizes) <= sizes.least * room
        scores.append(floor + 3 * loss_of(mix, sensitivity))
        return scores[-1]

    chosen = smallest_within(list_mixes(ties, sensitivity, sizes, sizes.least * room), budget, score, trials=5)
    return chosen, score(chosen), len(scores) - 1


def test_the_mix_is_widened_until_it_meets_the_budget_and_no_more():
    for budget in (0.05, 0.01, 0.001):
        mix, reached, trials = search(budget)
        assert 0.85 * budget < reached <= budget and trials <= 5
    assert len(mix) < 30 and set(search(5)[0].values()) == {ROTATED_INT3}


def test_a_budget_that_cannot_be_met_gives_the_best_mix():
    mix, reached, trials = search(0.001, floor=0.002)
    assert mix == {} and reached == 0.002 and trials <= 8
    mix, reached, trials = search(0.001, room=1.2)
    assert reached > 0.001 and trials == 1
