"""The GPU's sampler against the host's, in the emulator."""

import platform

import emulated
import gpu_steps
import numpy as np
import pytest
import tiny
from tvm import relax

from precast.runtime import SamplingParams
from precast.runtime.sampling.logprobs import token_logprob
from precast.runtime.sampling.sampler import Sampler
from precast.targets.registry import TARGETS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")

VOCAB_SIZE = 9001  # the most threads, several loads in flight, and a ragged end
FILTERS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 5.0, "top_p": 0.987},
    {"temperature": 1e-5, "top_p": 0.9},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.83},
    {"temperature": 1.5, "top_k": 31},
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 1.0, "top_k": 10**12},
    {"temperature": 1.0, "min_p": 1.0},
    {"temperature": 2.0, "top_k": 25, "top_p": 0.93, "min_p": 0.05},
]


@pytest.fixture(scope="module")
def sampling_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampler")
    with emulated.standing_in(folder / "emulated.so"):
        target = TARGETS["cuda-sm90"]
    builder = relax.BlockBuilder()
    for name, kernel in target.entry_kernels(VOCAB_SIZE).items():
        builder.add_func(kernel, name)
    with builder.function("step", [], pure=False):
        builder.emit_func_output(relax.Tuple([]))
    target.build(builder.get(), folder / "sampler.so")
    return folder / "sampler.so"


def random_row(rng, number):
    """A row with its sampler and mask. Some have ties, some penalties, and some only a few tokens allowed."""
    row = (rng.gumbel(size=VOCAB_SIZE) * rng.uniform(0.5, 4) + rng.uniform(-30, 30)).astype(np.float32)
    row = row.round() if number % 5 == 0 else row
    likely = np.argsort(-row)[:12].tolist()
    options = {**FILTERS[number % len(FILTERS)], "seed": number, "logprobs": [None, 0, 1, 20][rng.integers(4)]}
    if rng.random() < 0.5:
        bias = {token: float(rng.uniform(-2, 4)) for token in [*likely[::2], 0, VOCAB_SIZE - 1]}
        options |= {"repetition_penalty": 1.1, "presence_penalty": -0.5, "frequency_penalty": 0.25, "logit_bias": bias}
    sampler = Sampler(params := SamplingParams(**options), [*likely[:5], *rng.integers(0, VOCAB_SIZE, 700).tolist()])
    for token in rng.choice(likely[3:9], 7).tolist():
        sampler.accept(token)
    allowed = rng.random(VOCAB_SIZE) < rng.choice([0.002, 0.5]) if rng.random() < 0.4 else None
    return row, sampler, allowed, params.logprobs


def test_the_device_chooses_the_hosts_token_from_the_same_random_number(drivers, sampling_library):
    rng = np.random.default_rng(0)
    cases = [random_row(rng, number) for number in range(120)]
    logits = np.stack([row for row, *_ in cases])
    samplings = [sampler.describe(0, allowed, alternatives) for _, sampler, allowed, alternatives in cases]
    for row, bad in ((-1, np.nan), (-2, np.inf)):
        logits[row, np.flatnonzero(cases[row][2] if cases[row][2] is not None else [0, 1])[0]] = bad
    logits[-3] = -np.inf
    found = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.sample_rows, sampling_library, logits, samplings)
    assert all(np.isnan(row).all() for row in found[-3:])
    for (row, sampler, allowed, alternatives), own in zip(cases, found[:-3], strict=False):
        token = sampler.sample(row, allowed)
        if alternatives is None:
            assert own == token
        else:
            expected = token_logprob(row, token, alternatives)
            assert (own.token_id, own.logprob) == (token, pytest.approx(expected.logprob, abs=1e-4))
            assert list(own.top.values()) == pytest.approx(list(expected.top.values()), abs=1e-4)
            assert list(own.top) == np.argsort(-row, kind="stable")[:alternatives].tolist()


def seeded(**options):
    return SamplingParams(**{"max_tokens": 6, "seed": 1, "ignore_eos": True, "temperature": 1.0, **options})


PROMPTS = [tiny.TOKENS[:3], tiny.TOKENS[5:18], tiny.TOKENS[9:10]]
PENALIZED = seeded(max_tokens=10, top_k=2, repetition_penalty=1.02, frequency_penalty=2, logit_bias={7: 9.0, 8: 8.0})
BATCHES = {
    "sampled": (PROMPTS, [seeded(top_p=0.9), seeded(top_k=5, logprobs=0), seeded(min_p=0.1, seed=2)]),
    "penalized": (PROMPTS[:1], [PENALIZED]),
    "stopping": (PROMPTS[:1], [seeded(max_tokens=9, min_tokens=3, stop_token_ids=[7], logit_bias={7: 99.0})]),
    "grammar": (PROMPTS[:1], [seeded(regex="[a-f]{3}[0-9]{2}", logprobs=3)]),
}


@pytest.fixture(scope="module")
def three_ways(drivers, emulated_int4):
    found = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.three_ways, emulated_int4, list(BATCHES.values()))
    return dict(zip(BATCHES, found, strict=True))


@pytest.mark.parametrize("name", BATCHES)
def test_overlapped_steps_serial_steps_and_the_hosts_sampler_give_the_same_tokens(name, three_ways):
    overlapped, serial, on_host, counts = three_ways[name]
    assert overlapped == serial and [x.token_ids for x in overlapped] == [x.token_ids for x in on_host]
    for own, expected in zip(overlapped, on_host, strict=True):
        assert [x.logprob for x in own.logprobs or ()] == pytest.approx(
            [x.logprob for x in expected.logprobs or ()], abs=1e-5
        )
        assert [list(x.top) for x in own.logprobs or ()] == [list(x.top) for x in expected.logprobs or ()]
    assert counts["overlapped"] == {"sampled": 5, "penalized": 9, "stopping": 4, "grammar": 0}[name]


def test_a_sampled_step_returns_16_bytes_a_row_and_copies_only_pinned_memory(three_ways):
    *_, counts = three_ways["sampled"]
    assert counts["bytes_to_host"] == 16 * len(PROMPTS) * 6
    assert not any(counts.get("pageable_copies") for *_, counts in three_ways.values())


def test_speculation_samples_on_the_device_and_changes_no_reply(drivers, emulated_int4):
    each = [seeded(top_p=0.9, min_tokens=2), PENALIZED]
    plain, drafted, accepted = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_steps.speculated, emulated_int4, PROMPTS[::2], each
    )
    assert [x.token_ids for x in drafted] == [x.token_ids for x in plain] and accepted >= 4


def test_the_emulator_notices_a_missing_wait(drivers, emulated_int4):
    waited, not_waited = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.tokens_without_the_wait, emulated_int4)
    assert 0 <= waited[0] < 259 and not_waited == [-1]
