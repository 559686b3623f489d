"""Time each kernel of a step, and hold it against the roof that binds it: bandwidth or arithmetic."""

import ctypes
import os
import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from precast.runtime.bench.results import KernelProfile, Machine, ProfileReport, StepProfile
from precast.runtime.bench.roofline import CpuProbes
from precast.runtime.bench.work import Work, WorkCounter
from precast.runtime.engine_core import MAX_CACHE_TOKENS, EngineCore, EngineOptions
from precast.runtime.errors import OptionError
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.step import Segment, Step
from precast.runtime.plan.manifest import PAGE_SIZE, Manifest
from precast.runtime.system import hardware

ROUNDS = 5  # of running a step; the roofs are probed before and after each
SECONDS_A_ROUND = 0.2
MAX_RUNS_A_ROUND = 10


class _Run(NamedTuple):
    seconds: float
    call_seconds: list[float]


def profile_plan(
    path: str | os.PathLike[str], options: EngineOptions, prompt_tokens: int, levels: Sequence[int]
) -> ProfileReport:
    """Profile the last step of a prompt, and then a step of decoding for each number of sequences in `levels`."""
    room = max(levels) * (prompt_tokens + PAGE_SIZE)
    with closing(EngineCore(path, replace(options, kv_cache_tokens=min(room, MAX_CACHE_TOKENS)))) as core:
        core.plan.require_task("generate")
        executor = _require_cpu_executor(core, prompt_tokens, max(levels))
        manifest = core.plan.manifest
        target = core.target
        for cache in executor.caches[: len(manifest.caches)]:
            cache.fill(0)  # pages that were never written are all one page to the processor
        counter = WorkCounter(executor, manifest, manifest.layouts[target.layout])
        probes = CpuProbes(executor.library, target.name, core.threads)
        bandwidth = probes.bandwidth()
        steps = [made_up_step(manifest, 1, min(prompt_tokens, target.limits.max_tokens), prompt_tokens)]
        steps += [made_up_step(manifest, level, 1, prompt_tokens + 1) for level in levels]
        profiles = [_profile_step(executor, counter, probes, step, bandwidth) for step in steps]
    return ProfileReport(
        core.plan.name, Machine(hardware.cpu_name(), target.name, core.threads, bandwidth / 1e9), profiles
    )


def made_up_step(manifest: Manifest, sequences: int, tokens: int, context: int) -> Step:
    """Return the last `tokens` of each of some random sequences of `context` tokens, on pages counted from zero."""
    pages = -(-context // manifest.page_size)
    ids = random.Random(0)
    tables = [list(range(first, first + pages)) for first in range(0, sequences * pages, pages)]
    return [
        Segment(
            context - tokens,
            ids.choices(range(manifest.vocab_size), k=tokens),
            table,
            1,
            state_read=slot,
            state_writes={context: slot},
        )
        for slot, table in enumerate(tables, 1)
    ]


def _require_cpu_executor(core: EngineCore, prompt_tokens: int, sequences: int) -> CpuExecutor:
    """Return the engine's executor, or raise if it cannot profile steps of this size."""
    executor = core.loop.executor
    max_sequences = core.target.limits.max_sequences
    if not isinstance(executor, CpuExecutor):
        raise OptionError(f"--profile is for CPUs. For {core.target.name}, use nsys or rocprof.", field="profile")
    remedy = "Lower --concurrency or --prompt-tokens."
    if prompt_tokens >= core.max_context or sequences > max_sequences:
        raise OptionError(f"A step holds up to {max_sequences} sequences of {core.max_context:,} tokens. {remedy}")
    size = executor.cache_size
    kv_bytes = sum(cache.nbytes for cache in executor.caches[: len(core.plan.manifest.caches)])
    is_short = any(pages < size.pages for pages in size.window_pages.values()) or 0 < size.slots < sequences
    if is_short or kv_bytes > hardware.available_memory():
        raise OptionError(f"The keys and values of {core.cache_tokens:,} tokens do not fit in memory. {remedy}")
    return executor


def _profile_step(
    executor: CpuExecutor, counter: WorkCounter, probes: CpuProbes, step: Step, memory_bandwidth: float
) -> StepProfile:
    calls: list[tuple[str, Work]] = []
    executor.run_watched(step, lambda name, tensors: calls.append((name, counter.count(name, tensors, step))))
    working_set = sum(work.bytes for _, work in calls)
    kinds = sorted({kind for _, work in calls for kind in work.products})

    bandwidth = memory_bandwidth
    arithmetic: dict[str, float] = {}
    runs: list[_Run] = []
    for round_number in range(ROUNDS + 1):
        if round_number:
            runs += _time_runs(executor, step, len(calls))
        bandwidth = max(bandwidth, probes.bandwidth(working_set))
        for kind in kinds:
            if rate := probes.arithmetic(kind):
                arithmetic[kind] = max(rate, arithmetic.get(kind, 0))

    median = sorted(runs)[len(runs) // 2]
    by_name: dict[str, list[tuple[Work, float]]] = defaultdict(list)
    for (name, work), seconds in zip(calls, median.call_seconds, strict=True):
        by_name[name].append((work, seconds))
    kernels = [profile_kernel(name, timed, bandwidth, arithmetic) for name, timed in by_name.items()]
    ms = 1000 * median.seconds
    return StepProfile(
        sequences=len(step),
        tokens=len(step[0].tokens),
        context=step[0].stop,
        ms=ms,
        share_of_roofline=sum(kernel.ms * kernel.share_of_roofline for kernel in kernels) / ms,
        bandwidth_gb_per_second=bandwidth / 1e9,
        products_per_second=arithmetic,
        kernels=sorted(kernels, key=lambda kernel: -kernel.ms),
    )


def _time_runs(executor: CpuExecutor, step: Step, num_calls: int) -> list[_Run]:
    """Run a step for one round. The kernels read the clock themselves, since Python would be too slow."""
    stamps = np.zeros((num_calls, 2, 2), np.int64)  # [call, before or after, seconds or nanoseconds]
    start_stamps = executor.library.symbols.precast_stamps_start
    runs: list[_Run] = []
    while len(runs) < MAX_RUNS_A_ROUND and sum(run.seconds for run in runs) < SECONDS_A_ROUND:
        start_stamps(ctypes.c_void_p(stamps.ctypes.data), ctypes.c_size_t(2 * num_calls))
        start = time.perf_counter()
        executor.run(step)
        runs.append(_Run(time.perf_counter() - start, ((stamps[:, 1] - stamps[:, 0]) @ (1, 1e-9)).tolist()))
    return runs


def profile_kernel(
    name: str, calls: Sequence[tuple[Work, float]], bandwidth: float, arithmetic: Mapping[str, float]
) -> KernelProfile:
    """Sum up the work and seconds of a kernel's calls, against roofs in bytes and in products a second."""
    seconds = sum(own for _, own in calls)
    size = sum(work.bytes for work, _ in calls)
    products = [item for work, _ in calls for item in work.products.items()]
    read_seconds = size / bandwidth
    multiply_seconds = sum(count / arithmetic[kind] for kind, count in products if kind in arithmetic)
    bound: Literal["bandwidth", "arithmetic"] = "bandwidth" if read_seconds >= multiply_seconds else "arithmetic"
    roofline_seconds = max(read_seconds, multiply_seconds)
    return KernelProfile(
        name=name,
        weights=calls[0][0].weights,
        calls=len(calls),
        ms=1000 * seconds,
        bytes=round(size),
        products=sum(count for _, count in products),
        bound=bound if roofline_seconds else None,
        share_of_roofline=roofline_seconds / seconds,
    )
