import numpy as np
import pytest
from oracles import log_softmax

from precast.runtime import EngineError, OptionError, SamplingParams
from precast.runtime.sampling.logprobs import token_logprob
from precast.runtime.sampling.sampler import Sampler

# Spread over several of the sampler's blocks, and out of order.
PROBABILITIES = {900: 0.4, 3: 0.25, 511: 0.15, 512: 0.1, 999: 0.06, 0: 0.04}
LOGITS = np.full(1000, -60, np.float32)
LOGITS[list(PROBABILITIES)] = np.log(list(PROBABILITIES.values())) + 5


def samples(count, prompt=(), logits=LOGITS, **options):
    sampler = Sampler(SamplingParams(**{"seed": 0, **options}), prompt)
    return [sampler.sample(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 6),
        ({"temperature": 0.5}, 6),
        ({"temperature": 2}, 6),
        ({"top_k": 3}, 3),
        ({"top_k": 5000}, 6),
        ({"top_p": 0.85}, 4),
        ({"top_p": 0}, 1),
        ({"min_p": 0.3}, 3),
        ({"top_k": 3, "top_p": 0.8}, 2),
        ({"temperature": 0.5, "top_p": 0.8}, 2),
    ],
)
def test_samples_follow_the_filtered_distribution(options, kept):
    weights = np.array(list(PROBABILITIES.values()))[:kept] ** (1 / options.get("temperature", 1))
    counts = np.bincount(samples(4000, **options), minlength=1000)[list(PROBABILITIES)[:kept]]
    assert counts.sum() == 4000
    np.testing.assert_allclose(counts / 4000, weights / weights.sum(), atol=0.025)


def test_a_draft_token_uses_the_random_number_of_its_position_and_uses_none_up():
    sampler, expected = Sampler(SamplingParams(seed=0), ()), samples(20)
    proposals = [sampler.propose(LOGITS, ahead=ahead) for ahead in range(10)]
    assert proposals == [(token, pytest.approx(PROBABILITIES[token], rel=1e-4)) for token in expected[:10]]
    assert sampler.propose(LOGITS * np.nan, ahead=0) is None
    assert [sampler.sample(LOGITS) for _ in range(20)] == expected


def test_a_seed_fixes_the_samples():
    assert samples(50, seed=-7) == samples(50, seed=-7) != samples(50, seed=8)
    assert samples(50, seed=None) != samples(50, seed=None)


def test_penalties_and_bias_move_the_greedy_choice():
    assert samples(3, temperature=0) == [900] * 3
    assert samples(4, temperature=0, presence_penalty=0.6) == [900, 3, 900, 900]
    assert samples(4, temperature=0, frequency_penalty=0.4) == [900, 900, 3, 900]
    assert samples(2, [900], temperature=0, repetition_penalty=2) == [3, 511]
    assert samples(1, [900], LOGITS - 20, temperature=0, repetition_penalty=2) == [3]
    assert samples(1, temperature=0, logit_bias={900: -100, 512: 1}) == [512]


def test_log_probabilities_are_the_models_own():
    entry, expected = token_logprob(LOGITS, 999, 3), log_softmax(LOGITS)
    assert entry.logprob == pytest.approx(expected[999], abs=1e-6)
    assert list(entry.top) == [900, 3, 511] and entry.top[3] == pytest.approx(expected[3], abs=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(bad):
    with pytest.raises(EngineError, match="NaN"):
        samples(1, logits=np.array([1, bad, 2], np.float32), temperature=0)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": True},
        {"seed": "1"},
        {"stop": [""]},
        {"stop": 5},
        {"logprobs": 21},
        {"logit_bias": {"a": 1}},
        {"ignore_eos": "no"},
    ],
)
def test_a_bad_parameter_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        SamplingParams(**options)
