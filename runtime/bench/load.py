"""Apply one level of load, and sum up what came back."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from precast.runtime.bench.clients import Client, Trace
from precast.runtime.bench.results import LoadKind, LoadResult, Percentiles
from precast.runtime.bench.workload import Query
from precast.runtime.errors import PrecastError


@dataclass(frozen=True)
class Load:
    """A fixed number of clients, each waiting for its reply; or a Poisson rate of arrivals that wait for nothing."""

    kind: LoadKind
    level: float


def apply_load(client: Client, queries: Sequence[Query], load: Load, on_done: Callable[[], object]) -> list[Trace]:
    """Send every query, each from a thread of its own, and return their traces once all have ended."""
    slots = threading.Semaphore(int(load.level) if load.kind == "concurrency" else len(queries))

    def send(query: Query, trace: Trace) -> None:
        try:
            client.send(query, trace)
        except PrecastError as error:
            trace.error = str(error)
        finally:
            trace.ended = time.perf_counter()
            slots.release()
            on_done()

    traces = []
    threads = []
    gaps = random.Random(0)
    due = time.perf_counter()
    for query in queries:
        slots.acquire()
        if load.kind == "rate":
            time.sleep(max(due - time.perf_counter(), 0))
            traces.append(Trace(due))
            due += gaps.expovariate(load.level)
        else:
            traces.append(Trace(time.perf_counter()))
        threads.append(threading.Thread(target=send, args=(query, traces[-1]), daemon=True))
        threads[-1].start()
    for thread in threads:
        thread.join()
    return traces


def summarize_load(load: Load, traces: Sequence[Trace]) -> LoadResult:
    """Return the throughput and latencies of the traces from one level of load."""
    served = [trace for trace in traces if trace.error is None]
    streams = [trace for trace in served if trace.arrivals]
    seconds = max(trace.ended for trace in traces) - min(trace.due for trace in traces)
    gaps = [later - earlier for trace in streams for earlier, later in pairwise(trace.arrivals)]
    totals = [trace.ended - trace.due for trace in served]
    output_tokens = sum(trace.output_tokens for trace in served)
    return LoadResult(
        load=load.level,
        requests=len(traces),
        failed=len(traces) - len(served),
        first_error=next((trace.error for trace in traces if trace.error), None),
        seconds=seconds,
        prompt_tokens=sum(trace.prompt_tokens for trace in served),
        cached_tokens=sum(trace.cached_tokens for trace in served),
        output_tokens=output_tokens,
        requests_per_second=len(served) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        mean_in_flight=sum(totals) / seconds,
        mean_decoding=sum(gaps) / seconds,
        first_token_ms=_percentiles([trace.arrivals[0] - trace.due for trace in streams]),
        between_tokens_ms=_percentiles(gaps),
        total_ms=_percentiles(totals),
    )


def _percentiles(seconds: list[float]) -> Percentiles:
    if not seconds:
        return Percentiles(None, None, None)
    return Percentiles(*(1000 * np.percentile(seconds, (50, 95, 99))).tolist())
