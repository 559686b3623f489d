from collections import Counter
from types import SimpleNamespace

import pytest

from precast.runtime.bench.clients import Trace
from precast.runtime.bench.load import Load, summarize_load
from precast.runtime.bench.profile import profile_kernel
from precast.runtime.bench.roofline import ThreadProbe, predict_decode_rate, roof
from precast.runtime.bench.work import Work
from precast.runtime.plan.manifest import AttentionState, TensorType

SLOW = [ThreadProbe(10, 1, 0, 1), ThreadProbe(10, 1, 0, 1)]
FAST = [ThreadProbe(10, 1, 0, 1), ThreadProbe(20, 1, 0, 1)]
PREEMPTED = [ThreadProbe(10, 0.5, 0, 1), ThreadProbe(5, 0.25, 0, 1)]
ONE_AFTER_THE_OTHER = [ThreadProbe(25, 1, 0, 1), ThreadProbe(25, 1, 1, 2)]


def test_a_roof_is_the_best_probe_and_not_the_median():
    assert roof([SLOW, FAST, SLOW]) == 30


def test_time_without_a_core_does_not_lower_a_roof():
    assert roof([PREEMPTED]) == 40


def test_threads_that_took_turns_count_only_if_none_ran_together():
    assert roof([SLOW, ONE_AFTER_THE_OTHER, PREEMPTED]) == 20
    assert roof([ONE_AFTER_THE_OTHER, PREEMPTED]) == 50


@pytest.mark.parametrize(("bandwidth", "bound", "share"), [(100, "bandwidth", 0.5), (1000, "arithmetic", 0.25)])
def test_a_kernel_is_held_against_the_roof_that_allows_it_less(bandwidth, bound, share):
    work = Work(bytes=100, products=Counter(float=500))
    kernel = profile_kernel("linear_0", [(work, 1.0), (work, 3.0)], bandwidth, {"float": 1000})
    assert (kernel.bound, kernel.share_of_roofline) == (bound, share)


@pytest.mark.parametrize(
    ("window", "streams", "queued", "kv_bytes"),
    [(None, 1, 0, 2000), (None, 4, 0, 8000), (9, 4, 0, 4400), (500, 1, 0, 2000), (None, 1, 3, 2000)],
)
def test_a_prediction_counts_the_kv_that_decoding_streams_can_see(window, streams, queued, kv_bytes):
    """Two layers keep 10 bytes a token, and the mean context is 100."""
    caches = [AttentionState("int8", 1, 5, own) for own in (None, window)]
    manifest = SimpleNamespace(page_size=16, caches=caches, recurrent_states=[])
    layout = SimpleNamespace(streamed_bytes=6000, pages=[TensorType((2, 16, 5), "int8")] * 2)
    counts = {"prompt_tokens": 90, "output_tokens": 20}
    traces = [Trace(0, [0, 1], 1, **counts)] * streams + [Trace(0, [1], 1, **counts)] * queued
    result = summarize_load(Load("concurrency", len(traces)), traces)
    assert predict_decode_rate(result, manifest, layout, 1e6) == pytest.approx(1e6 / (6000 + kv_bytes))
