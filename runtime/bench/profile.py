"""Time each kernel of a step, and hold it against the roof that binds it: bandwidth or arithmetic."""

import os
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from precast.runtime.bench.results import KernelProfile, Machine, ProfileReport, StepProfile
from precast.runtime.bench.roofline import CpuProbes, measure_gpu_bandwidth
from precast.runtime.bench.timers import CpuTimer, GpuTimer, Run, Timer
from precast.runtime.bench.work import Work, WorkCounter
from precast.runtime.engine_client import MAX_CACHE_TOKENS, EngineOptions
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import OptionError
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.interface import Executor
from precast.runtime.executor.placement import Part, place_layers
from precast.runtime.executor.step import Segment, Step
from precast.runtime.plan.calls import CallList
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import PAGE_SIZE, Manifest, TargetInfo
from precast.runtime.system import hardware

if TYPE_CHECKING:
    from precast.runtime.executor.gpu.executor import GpuExecutor

ROUNDS = 5  # of running a step; the roofs are probed before and after each
SECONDS_A_ROUND = 0.2
MAX_RUNS_A_ROUND = 10


class Roofs(NamedTuple):
    """Measures a device's rates: bytes a second over a working set, and products a second of a kind, if it can."""

    memory_bandwidth: float
    bandwidth: Callable[[float], float]
    arithmetic: Callable[[str], float | None]


def profile_plan(
    path: str | os.PathLike[str], options: EngineOptions, prompt_tokens: int, levels: Sequence[int]
) -> ProfileReport:
    """Profile the last step of a prompt, and then a step of decoding for each number of sequences in `levels`."""
    plan = Plan(path)
    plan.require_task("generate")
    manifest = plan.manifest
    options = replace(options, kv_cache_tokens=min(max(levels) * (prompt_tokens + PAGE_SIZE), MAX_CACHE_TOKENS))
    target = plan.choose_target(options.device)
    threads = options.threads or hardware.usable_cpus()
    with ExitStack() as stack:
        executor: Executor
        if target.needs.gpu:
            bandwidth = measure_gpu_bandwidth(target.needs.gpu)
            roofs = Roofs(bandwidth, lambda _: bandwidth, lambda _: None)
            executor = on_gpu = stack.enter_context(closing(_load_on_gpu(plan, target, options)))
            _require_room(executor, manifest, options, prompt_tokens, max(levels))
            timer: Timer = GpuTimer(on_gpu)
        else:
            core = stack.enter_context(closing(EngineCore(plan, options)))
            executor = core.loop.executor
            assert isinstance(executor, CpuExecutor)
            _require_room(executor, manifest, options, prompt_tokens, max(levels))
            timer = CpuTimer(executor, manifest)
            probes = CpuProbes(executor.library, target.name, threads)
            roofs = Roofs(probes.bandwidth(), probes.bandwidth, probes.arithmetic)
        counter = WorkCounter(timer.weights, timer.state, manifest, manifest.layouts[target.layout])
        steps = [made_up_step(manifest, 1, min(prompt_tokens, executor.limits.max_tokens), prompt_tokens)]
        steps += [made_up_step(manifest, level, 1, prompt_tokens + 1) for level in levels]
        profiles = [_profile_step(timer, counter, roofs, step) for step in steps]
    machine = Machine(hardware.cpu_name(), target.name, threads, roofs.memory_bandwidth / 1e9)
    return ProfileReport(plan.name, machine, profiles)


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


def _load_on_gpu(plan: Plan, target: TargetInfo, options: EngineOptions) -> "GpuExecutor":
    """Load every layer, as a range, so that each kernel is called by itself."""
    from precast.runtime.executor.gpu.executor import GpuExecutor

    if place_layers(plan, target, options.gpu_layers, cache_tokens=options.kv_cache_tokens) != [Part(target)]:
        raise OptionError(
            "--profile times a step that is whole on one device. Use a GPU that holds every layer, or --gpu-layers 0.",
            field="profile",
        )
    layers = range(len(CallList.of(plan, target).layers))
    return GpuExecutor(plan, target, layers, cache_tokens=options.kv_cache_tokens)


def _require_room(
    executor: Executor, manifest: Manifest, options: EngineOptions, prompt_tokens: int, sequences: int
) -> None:
    """Raise if an executor cannot run steps of this size."""
    max_sequences = executor.limits.max_sequences
    max_context = options.max_context or manifest.max_context
    remedy = "Lower --concurrency or --prompt-tokens."
    if prompt_tokens >= max_context or sequences > max_sequences:
        raise OptionError(f"A step holds up to {max_sequences} sequences of {max_context:,} tokens. {remedy}")
    size = executor.cache_size
    is_short = any(pages < size.pages for pages in size.window_pages.values()) or 0 < size.slots < sequences
    if isinstance(executor, CpuExecutor):
        is_short |= sum(x.nbytes for x in executor.caches[: len(manifest.caches)]) > hardware.available_memory()
    if is_short:
        tokens = size.pages * manifest.page_size
        raise OptionError(f"The keys and values of {tokens:,} tokens do not fit in memory. {remedy}")


def _profile_step(timer: Timer, counter: WorkCounter, roofs: Roofs, step: Step) -> StepProfile:
    calls: list[tuple[str, Work]] = []
    timer.watch(step, lambda name, tensors: calls.append((name, counter.count(name, tensors, step))))
    working_set = sum(work.bytes for _, work in calls)
    kinds = sorted({kind for _, work in calls for kind in work.products})

    bandwidth = roofs.memory_bandwidth
    arithmetic: dict[str, float] = {}
    runs: list[Run] = []
    for round_number in range(ROUNDS + 1):
        if round_number:
            runs += _time_runs(timer, step, len(calls))
        bandwidth = max(bandwidth, roofs.bandwidth(working_set))
        for kind in kinds:
            if rate := roofs.arithmetic(kind):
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


def _time_runs(timer: Timer, step: Step, num_calls: int) -> list[Run]:
    """Run a step for one round."""
    runs: list[Run] = []
    while len(runs) < MAX_RUNS_A_ROUND and sum(run.seconds for run in runs) < SECONDS_A_ROUND:
        runs.append(timer.time(step, num_calls))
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
