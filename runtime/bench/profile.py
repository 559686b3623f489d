"""Time each kernel of a step, and hold it against the limit that binds it: bandwidth or arithmetic."""

import ctypes
import os
import random
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from precast.runtime.bench import limit
from precast.runtime.bench.work import KINDS, Work, WorkCounter
from precast.runtime.engine_core import MAX_CACHE_TOKENS, EngineCore, EngineOptions
from precast.runtime.errors import OptionError
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.step import Segment, Step
from precast.runtime.plan.manifest import PAGE_SIZE, Manifest
from precast.runtime.system import hardware

SECONDS_A_STEP, LEAST_RUNS, MOST_RUNS = 1.0, 3, 50


def profile_plan(
    path: str | os.PathLike[str], options: EngineOptions, prompt_tokens: int, levels: Sequence[int]
) -> dict[str, Any]:
    """The last step of a prompt, and then a step of decoding for each number of sequences."""
    room = max(levels) * (prompt_tokens + PAGE_SIZE)
    with closing(EngineCore(path, replace(options, kv_cache_tokens=min(room, MAX_CACHE_TOKENS)))) as core:
        executor, manifest, target = _check(core, prompt_tokens, max(levels)), core.plan.manifest, core.target
        for cache in executor.caches:
            cache.fill(0)  # pages that were never written are all one page to the processor
        bandwidth = limit.measure_bandwidth(executor.library, core.threads)
        limits = {
            kind: limit.measure_arithmetic(executor.library, target.name, kind, core.threads) for kind in KINDS.values()
        }
        counter = WorkCounter(executor, manifest, manifest.layouts[target.layout])
        prompt = (1, min(prompt_tokens, target.limits.max_tokens), prompt_tokens)
        steps = []
        for sequences, tokens, context in [prompt, *((level, 1, prompt_tokens + 1) for level in levels)]:
            step = made_up_step(manifest, sequences, tokens, context)
            calls = _list_calls(executor, counter, step)
            whole, each = _time_calls(executor, step, len(calls))
            shape = {"sequences": sequences, "tokens": tokens, "context": context}
            steps.append({**shape, "ms": 1000 * whole, "kernels": _summarize(calls, each, bandwidth, limits)})
    machine = {"cpu": hardware.cpu_name(), "target": target.name, "threads": core.threads}
    rates = {"bandwidth_gb_per_second": bandwidth / 1e9, "products_per_second": limits}
    return {"model": core.plan.name, "machine": {**machine, **rates}, "steps": steps}


def _check(core: EngineCore, prompt_tokens: int, sequences: int) -> CpuExecutor:
    executor = core.loop.executor
    most = core.target.limits.max_sequences
    if not isinstance(executor, CpuExecutor):
        raise OptionError(f"--profile is for CPUs. For {core.target.name}, use nsys or rocprof.", field="profile")
    remedy = "Lower --concurrency or --prompt-tokens."
    if prompt_tokens >= core.max_context or sequences > most:
        raise OptionError(f"A step holds up to {most} sequences of {core.max_context:,} tokens. {remedy}")
    if sum(cache.nbytes for cache in executor.caches) > hardware.available_memory():
        raise OptionError(f"The keys and values of {core.cache_tokens:,} tokens do not fit in memory. {remedy}")
    return executor


def made_up_step(manifest: Manifest, sequences: int, tokens: int, context: int) -> Step:
    """The last `tokens` of each of some random sequences of `context` tokens, on pages counted from zero."""
    pages = -(-context // manifest.page_size)
    ids = random.Random(0)
    tables = [list(range(first, first + pages)) for first in range(0, sequences * pages, pages)]
    return [Segment(context - tokens, ids.choices(range(manifest.vocab_size), k=tokens), table, 1) for table in tables]


def _list_calls(executor: CpuExecutor, counter: WorkCounter, step: Step) -> list[tuple[str, Work]]:
    calls: list[tuple[str, Work]] = []
    executor.run_watched(step, lambda name, tensors: calls.append((name, counter.count(name, tensors, step))))
    return calls


def _time_calls(executor: CpuExecutor, step: Step, count: int) -> tuple[float, list[float]]:
    """The seconds of the median step of several, and of each kernel in it. Python would be too slow a clock."""
    stamps = np.zeros((count, 2, 2), np.int64)  # [call, before or after, seconds or nanoseconds]
    runs: list[tuple[float, list[float]]] = []
    while len(runs) < LEAST_RUNS or (len(runs) < MOST_RUNS and sum(whole for whole, _ in runs) < SECONDS_A_STEP):
        executor.library.symbols.precast_stamps_start(ctypes.c_void_p(stamps.ctypes.data), ctypes.c_size_t(2 * count))
        start = time.perf_counter()
        executor.run(step)
        runs.append((time.perf_counter() - start, ((stamps[:, 1] - stamps[:, 0]) @ (1, 1e-9)).tolist()))
    return sorted(runs)[len(runs) // 2]


def _summarize(
    calls: list[tuple[str, Work]], seconds: list[float], bandwidth: float, limits: dict[str, float | None]
) -> list[dict[str, Any]]:
    by_name: dict[str, list[tuple[Work, float]]] = {}
    for (name, work), own in zip(calls, seconds, strict=True):
        by_name.setdefault(name, []).append((work, own))
    kernels = []
    for name, timed in by_name.items():
        total, size = sum(own for _, own in timed), sum(work.bytes for work, _ in timed)
        products = [item for work, _ in timed for item in work.products.items()]
        arithmetic = sum(count / rate for kind, count in products if (rate := limits[kind]))
        least, bound = max((size / bandwidth, "bandwidth"), (arithmetic, "arithmetic"))
        kernel = {"name": name, "weights": timed[0][0].weights, "calls": len(timed), "ms": 1000 * total}
        amounts = {"bytes": round(size), "products": sum(count for _, count in products)}
        kernels.append({**kernel, **amounts, "limit": bound if least else None, "share_of_limit": least / total})
    return sorted(kernels, key=lambda kernel: -kernel["ms"])
