"""Apply one level of load, and sum up what came back."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from precast.runtime.bench.clients import Client, Trace
from precast.runtime.bench.workload import Query
from precast.runtime.errors import PrecastError

PERCENTILES = (50, 95, 99)
LATENCIES = {
    "first_token_ms": "Time to first token",
    "between_tokens_ms": "Time between tokens",
    "total_ms": "Total time",
}


@dataclass(frozen=True)
class Load:
    """A fixed number of clients, each waiting for its reply; or a Poisson rate of arrivals that wait for nothing."""

    kind: str  # "concurrency" or "rate"
    level: float


def apply_load(client: Client, queries: Sequence[Query], load: Load, on_done: Callable[[], object]) -> list[Trace]:
    """Send every query, each from a thread of its own."""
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

    traces, threads, due, gaps = [], [], time.perf_counter(), random.Random(0)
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


def summarize_load(load: Load, traces: Sequence[Trace]) -> dict[str, Any]:
    """Failed queries take up time but add no tokens and no latencies."""
    good = [trace for trace in traces if trace.error is None]
    seconds = max(trace.ended for trace in traces) - min(trace.due for trace in traces)
    samples = (
        [trace.arrivals[0] - trace.due for trace in good if trace.arrivals],
        [later - earlier for trace in good for earlier, later in pairwise(trace.arrivals)],
        [trace.ended - trace.due for trace in good],
    )
    counts = {
        name: sum(getattr(trace, name) for trace in good)
        for name in ("prompt_tokens", "cached_tokens", "output_tokens")
    }
    return {
        "load": load.level,
        "requests": len(traces),
        "failed": len(traces) - len(good),
        "first_error": next((trace.error for trace in traces if trace.error), None),
        "seconds": seconds,
        **counts,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": counts["output_tokens"] / seconds,
        "mean_in_flight": sum(samples[2]) / seconds,
        **{name: _percentiles(values) for name, values in zip(LATENCIES, samples, strict=True)},
    }


def _percentiles(seconds: list[float]) -> dict[str, float | None]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) if seconds else None for rank in PERCENTILES}
