"""Run a whole benchmark: warm up, then each level of load in turn."""

import datetime
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from precast.runtime.bench import limit
from precast.runtime.bench.clients import Client, PlanClient, Trace
from precast.runtime.bench.load import Load, apply_load, summarize_load
from precast.runtime.bench.workload import Query
from precast.runtime.engine_core import EngineCore
from precast.runtime.executor import native
from precast.runtime.progress_bar import progress_bar
from precast.runtime.system import hardware


def run_benchmark(
    client: Client, queries: Iterator[Query], loads: Sequence[Load], *, requests: int | None, warmup: int
) -> dict[str, Any]:
    """The report. A failure in the warm-up is raised, since every later request would meet it too."""
    for query in itertools.islice(queries, warmup):
        client.send(query, Trace(0))
    results = []
    for load in loads:
        count = requests or max(8, math.ceil(load.level * (3 if load.kind == "concurrency" else 20)))
        with progress_bar(f"{load.kind.capitalize()} {load.level:g}", count, keep=False) as bar:
            results.append(
                summarize_load(load, apply_load(client, list(itertools.islice(queries, count)), load, bar.update))
            )
    date = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    return {
        "model": client.name,
        "date": date,
        "load": loads[0].kind,
        "results": results,
        "notes": sorted(client.notes),
    }


def benchmark_plan(
    core: EngineCore, queries: Iterator[Query], loads: Sequence[Load], *, requests: int | None, warmup: int
) -> dict[str, Any]:
    """The same, with what the machine's bandwidth predicts."""
    manifest, gpu = core.plan.manifest, core.target.needs.gpu
    if gpu:
        bandwidth = limit.measure_gpu_bandwidth(gpu)
    else:
        bandwidth = limit.measure_bandwidth(native.load_target(core.plan, core.target), core.threads)
    report = run_benchmark(PlanClient(core), queries, loads, requests=requests, warmup=warmup)
    for result in report["results"]:
        result["decode"] = limit.decode_rates(
            result, manifest.layouts[core.target.layout], manifest.page_size, bandwidth
        )
    machine = {"cpu": hardware.cpu_name(), "target": core.target.name, "threads": core.threads}
    return {**report, "machine": {**machine, "bandwidth_gb_per_second": bandwidth / 1e9}}
