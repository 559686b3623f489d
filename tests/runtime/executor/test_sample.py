"""The sampling kernel, and NumPy's sampling for plans that have none, against sorting in float64."""

import ctypes
import gc

import numpy as np
import pytest

from precast.runtime import Engine, SamplingParams
from precast.runtime.executor.sample import load_sample_kernel
from precast.runtime.plan.folder import Plan
from precast.runtime.sampling.categorical import sample_token

LONGEST = 6001


@pytest.fixture(params=["kernel", "numpy"])
def sample(request, tiny_plan):
    if request.param == "numpy":
        return sample_token
    plan = Plan(tiny_plan())
    plan.manifest = plan.manifest.__replace__(vocab_size=LONGEST)
    return load_sample_kernel(plan, plan.choose_target())


def textbook_sample(logits, temperature, top_k, top_p, min_p, uniform):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    descending = np.sort(weights)[::-1]
    sums = descending[descending >= descending[top_k - 1]].cumsum()
    floor = descending[np.searchsorted(sums, top_p * sums[-1])]
    kept = np.flatnonzero(weights >= max(floor, min_p))
    return kept[np.searchsorted(weights[kept].cumsum(), uniform * weights[kept].sum(), side="right")]


def random_rows(rng):
    """Of awkward lengths and alignments, some masked as by a grammar, some with ties."""
    for number, length in enumerate([32, 33, 255, 256, 257, 512, LONGEST, LONGEST] * 20):
        row = (rng.gumbel(size=length + 1) * rng.uniform(0.1, 4) + rng.uniform(-100, 100)).astype(np.float32)[1:]
        if number % 3 == 0:
            row[rng.permutation(length)[: length - rng.integers(1, length)]] = -np.inf
        yield row.round() if number % 5 == 0 else row


@pytest.mark.parametrize(
    "settings",
    [
        (1.0, 0, 1.0, 0.0),
        (0.8, 0, 0.9, 0.0),
        (5.0, 0, 0.987, 0.0),
        (1e-5, 0, 0.9, 0.0),
        (1.0, 0, 0.0, 0.0),
        (0.7, 20, 0.83, 0.0),
        (1.5, 31, 1.0, 0.0),
        (1.0, 1, 1.0, 0.0),
        (1.0, 0, 1.0, 1.0),
        (2.0, 25, 0.93, 0.05),
    ],
)
def test_the_token_is_the_one_that_sorting_gives(sample, settings):
    rng = np.random.default_rng(0)
    for row in random_rows(rng):
        uniform = rng.random()
        assert sample(row, *settings, uniform) == textbook_sample(row, *settings, uniform)


def test_a_masked_token_is_never_sampled_even_at_the_ends_of_the_range(sample):
    row = np.full(1000, -np.inf, np.float32)
    row[[300, 600]] = 1
    assert [sample(row, 1.0, 0, 1.0, 0.0, uniform) for uniform in (0.0, np.nextafter(1, 0).item())] == [300, 600]


def test_a_row_whose_largest_is_not_a_number_is_marked(sample):
    for bad in (np.nan, np.inf):
        for place in range(70):
            row = np.zeros(70, np.float32)
            row[place] = bad
            assert sample(row, 1.0, 0, 0.9, 0.0, 0.5) == 70
    assert sample(np.full(70, -np.inf, np.float32), 1.0, 0, 0.9, 0.0, 0.5) == 70


def test_a_seed_gives_the_same_reply_with_the_kernel_and_without(tiny_plan):
    params = SamplingParams(max_tokens=100, seed=2, top_k=50, top_p=0.9, repetition_penalty=1.2, ignore_eos=True)
    with Engine(tiny_plan(), prefix_cache=False) as engine:
        assert engine._core.sample_kernel
        with_kernel = engine.generate("Once", params)
        engine._core.sample_kernel = None
        assert engine.generate("Once", params) == with_kernel


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated_bytes():
    gc.collect()
    info = ctypes.CDLL(None).mallinfo2
    info.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_heaps, _, _ = info().counts
    return mapped + in_heaps


def test_steps_and_samples_give_back_their_memory(tiny_plan):
    params = [SamplingParams(max_tokens=300, top_p=0.9, seed=seed, ignore_eos=True) for seed in range(8)]
    with Engine(tiny_plan(), prefix_cache=False) as engine:
        used = []
        for _ in range(2):
            engine.generate([[1]] * len(params), params)
            engine.generate([[1]], params[0])
            used.append(allocated_bytes())
    assert used[1] - used[0] < 500_000  # a kernel's smallest leak, 4 KiB a call, would be 11 MB
