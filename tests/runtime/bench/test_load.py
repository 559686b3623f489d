import threading

import pytest

from precast.runtime.bench.clients import Trace
from precast.runtime.bench.load import Load, apply_load, summarize_load
from precast.runtime.bench.workload import Query


def test_the_figures_are_what_the_traces_say():
    traces = [
        Trace(0, [1, 1.1, 1.4], 1.5, output_tokens=3),
        Trace(1, [4, 4.2], 4.5, output_tokens=2),
        Trace(2, ended=5, error="x"),
    ]
    result = summarize_load(Load("rate", 1), traces)
    assert (result.failed, result.output_tokens_per_second, result.requests_per_second) == (1, 1, 0.4)
    medians = [result.first_token_ms.p50, result.between_tokens_ms.p50, result.total_ms.p50]
    assert medians == pytest.approx([2000, 200, 2500])
    assert (result.mean_in_flight, result.mean_decoding) == pytest.approx((1, 0.12))


@pytest.mark.parametrize(("load", "together"), [(Load("concurrency", 3), 3), (Load("rate", 1000), 12)])
def test_concurrency_is_held_and_a_rate_waits_for_no_reply(load, together):
    class Client:
        barrier, inside, most = threading.Barrier(together, timeout=60), set(), 0

        def send(self, query, trace):
            self.inside.add(id(trace))
            self.most = max(self.most, len(self.inside))
            self.barrier.wait()
            self.inside.remove(id(trace))

    assert len(apply_load(client := Client(), [Query("a", 1, False)] * 12, load, lambda: None)) == 12
    assert client.most == together
