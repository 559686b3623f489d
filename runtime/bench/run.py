"""Run a whole benchmark: warm up, then each level of load in turn."""

import datetime
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from precast.runtime.bench import roofline
from precast.runtime.bench.clients import Client, PlanClient, Trace
from precast.runtime.bench.load import Load, apply_load, summarize_load
from precast.runtime.bench.results import DecodeRates, LoadReport, LoadResult, Machine
from precast.runtime.bench.workload import Query
from precast.runtime.engine_core import EngineCore
from precast.runtime.executor import native
from precast.runtime.progress_bar import progress_bar
from precast.runtime.system import hardware

# How many requests a level gets by default.
MIN_REQUESTS = 8
REQUESTS_A_CLIENT = 3
SECONDS_OF_ARRIVALS = 20


def benchmark_server(
    client: Client, queries: Iterator[Query], loads: Sequence[Load], *, requests: int | None, warmup: int
) -> LoadReport:
    """Measure each level of load, after `warmup` requests that are not counted."""
    _warm_up(client, queries, warmup)
    return _report(client, loads, [_measure(client, queries, load, requests) for load in loads], None)


def benchmark_plan(
    core: EngineCore, queries: Iterator[Query], loads: Sequence[Load], *, requests: int | None, warmup: int
) -> LoadReport:
    """Measure each level of load in this process, beside the decode rate that the machine's bandwidth predicts."""
    manifest = core.plan.manifest
    layout = manifest.layouts[core.target.layout]
    client = PlanClient(core)
    if core.loop.speculator:
        client.notes.add("With speculation a step gives several tokens, so no decode rate is predicted.")
    if is_split := len(core.parts) > 1:
        client.notes.add("The layers are split between two memories, so no decode rate is predicted.")
    _warm_up(client, queries, warmup)
    memory_bandwidth, probe = _bandwidth_probe(core, layout.streamed_bytes)
    results = []
    before = probe()
    for load in loads:
        result = _measure(client, queries, load, requests)
        after = probe()
        if (gap_ms := result.between_tokens_ms.p50) and not (core.loop.speculator or is_split):
            predicted = roofline.predict_decode_rate(result, manifest, layout, max(memory_bandwidth, before, after))
            result = replace(result, decode=DecodeRates(predicted, measured=1000 / gap_ms))
        results.append(result)
        before = after
    machine = Machine(hardware.cpu_name(), core.target_names, core.threads, memory_bandwidth / 1e9)
    return _report(client, loads, results, machine)


def _bandwidth_probe(core: EngineCore, working_set: float) -> tuple[float, Callable[[], float]]:
    """Return the bandwidth of the device's memory, and a function that measures it now for a working set."""
    if gpu := core.target.needs.gpu:
        bandwidth = roofline.measure_gpu_bandwidth(gpu)
        return bandwidth, lambda: bandwidth
    probes = roofline.CpuProbes(native.load_target(core.plan, core.target), core.target.name, core.threads)
    return probes.bandwidth(), partial(probes.bandwidth, working_set)


def _warm_up(client: Client, queries: Iterator[Query], count: int) -> None:
    """Send queries one by one. A failure is raised, since every later request would meet it too."""
    for query in itertools.islice(queries, count):
        client.send(query, Trace(0))


def _measure(client: Client, queries: Iterator[Query], load: Load, requests: int | None) -> LoadResult:
    per_level = REQUESTS_A_CLIENT if load.kind == "concurrency" else SECONDS_OF_ARRIVALS
    count = requests or max(MIN_REQUESTS, math.ceil(load.level * per_level))
    with progress_bar(f"{load.kind.capitalize()} {load.level:g}", count, keep=False) as bar:
        return summarize_load(load, apply_load(client, list(itertools.islice(queries, count)), load, bar.update))


def _report(client: Client, loads: Sequence[Load], results: list[LoadResult], machine: Machine | None) -> LoadReport:
    date = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    return LoadReport(client.name, date, loads[0].kind, results, sorted(client.notes), machine)
