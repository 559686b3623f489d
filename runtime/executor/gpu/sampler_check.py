"""The part of a GPU's self-test that compares its sampler with the host's."""

import numpy as np

from precast.runtime.executor.gpu.device import Device, Staging
from precast.runtime.executor.gpu.sampler import DeviceSampler, Results
from precast.runtime.executor.step import Segment, token_of_row
from precast.runtime.params import SamplingParams
from precast.runtime.plan.manifest import TensorType
from precast.runtime.results import TokenLogprob
from precast.runtime.sampling.logprobs import token_logprob
from precast.runtime.sampling.sampler import Sampler

ALTERNATIVES = 2
LOGPROB_TOLERANCE = 1e-3

# Each keeps few tokens, so that rounding cannot carry a random number from one token to the next.
CASES = (
    SamplingParams(temperature=0),
    SamplingParams(temperature=0, repetition_penalty=1.5, logit_bias={1: 4.0}),
    SamplingParams(temperature=2, top_k=12, seed=1),
    SamplingParams(temperature=1.5, top_k=30, top_p=0.7, seed=2),
    SamplingParams(temperature=0.7, min_p=0.1, seed=3),
)


def check_sampler(device: Device, sampler: DeviceSampler, staging: Staging, vocab_size: int) -> tuple[str, str] | None:
    """Return a kernel that is wrong and its fault, or None if both `sample` and `feed` are right."""
    random = np.random.RandomState(0)
    logits = 3 * random.standard_normal((len(CASES), vocab_size)).astype(np.float32)
    allowed = np.arange(vocab_size) % 3 != 2
    samplers = [Sampler(params, [int(row.argmax())]) for params, row in zip(CASES, logits, strict=True)]
    step = [Segment(0, [0], (), 1, samplings=[own.describe(0, allowed, ALTERNATIVES)]) for own in samplers]
    tokens = np.array([token_of_row(row) for row in range(len(CASES))], np.int32)
    tokens_address = device.hold(tokens)
    on_device = device.tensor(tokens_address, TensorType(tokens.shape, "int32"))
    results = Results(device, len(CASES), vocab_size)
    rows = device.tensor(device.hold(logits), TensorType(logits.shape, "float32"))
    choices = sampler.sample(step, rows, on_device, staging, results)
    sampler.feed(on_device)
    device.download(tokens, tokens_address)
    device.wait()
    for own, row, found, fed in zip(samplers, logits, results.rows(choices), tokens, strict=True):
        expected = token_logprob(row, own.sample(row, allowed), ALTERNATIVES)
        if not isinstance(found, TokenLogprob) or (found.token_id, *found.top) != (expected.token_id, *expected.top):
            return "sample", "chooses other tokens than the host"
        if not abs(found.logprob - expected.logprob) < LOGPROB_TOLERANCE:
            return "sample", "gives another log-probability than the host"
        if fed != expected.token_id:
            return "feed", "passes on the wrong token"
    return None
