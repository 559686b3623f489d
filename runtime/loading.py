"""Put a plan, and any draft, on their devices, under a loop that runs them."""

from contextlib import ExitStack

from precast.runtime.core.hybrid import make_cache_manager
from precast.runtime.core.loop import StepLoop
from precast.runtime.core.packing import PackingScheduler
from precast.runtime.core.scheduler import Scheduler
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.interface import Executor
from precast.runtime.executor.native import load_target
from precast.runtime.executor.sharing import SharedCores
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TargetInfo

Loadable = tuple[Plan, TargetInfo]

CPU_PACKED_TOKENS = 512  # in an encoder's step: enough for full speed, and the longest that other requests wait


def start_loop(
    model: Loadable,
    draft: Loadable | None,
    *,
    threads: int,
    cache_tokens: int | None,
    prefix_cache: bool,
    ngram: bool,
    cores: SharedCores | None = None,
    cache_bytes: int | None = None,
) -> StepLoop:
    """The loop owns all that is loaded."""
    manifest = model[0].manifest
    with ExitStack() as on_failure:
        executor = _load(model, cache_tokens, threads, cores, room_for=draft, cache_bytes=cache_bytes)
        on_failure.callback(executor.close)
        cache = make_cache_manager(
            executor.cache_size,
            page_size=manifest.page_size,
            step_tokens=model[1].limits.max_tokens,
            prefix_cache=prefix_cache,
        )
        limits = model[1].limits
        packed = limits.max_tokens if model[1].needs.gpu else CPU_PACKED_TOKENS
        scheduler = Scheduler(cache, limits) if manifest.state else PackingScheduler(cache, limits, packed)
        speculator = None
        if ngram or draft:
            from precast.runtime.speculation.draft import DraftModel
            from precast.runtime.speculation.speculator import Speculator

            drafter = None
            if draft:
                smaller = _load(draft, executor.cache_size.pages * manifest.page_size, threads, cores, beside=executor)
                size = _layout(draft).streamed_bytes / _layout(model).streamed_bytes
                drafter = DraftModel(
                    smaller,
                    draft[0].manifest,
                    draft[1].limits,
                    scheduler,
                    model_vocab_size=manifest.vocab_size,
                    relative_size=size,
                )
            warm_up = 1 if model[1].needs.gpu else 0  # a GPU's first step also loads its kernels
            speculator = Speculator(scheduler, ngram=ngram, draft=drafter, warm_up_steps=warm_up)
        on_failure.pop_all()
    return StepLoop(scheduler, executor, speculator, cores.turn if cores else None)


def _load(
    loadable: Loadable,
    cache_tokens: int | None,
    threads: int,
    cores: SharedCores | None,
    *,
    cache_bytes: int | None = None,
    room_for: Loadable | None = None,
    beside: Executor | None = None,
) -> Executor:
    plan, target = loadable
    draft = _layout(room_for) if room_for and bool(room_for[1].needs.gpu) == bool(target.needs.gpu) else None
    if target.needs.gpu:
        from precast.runtime.executor.gpu.executor import GpuExecutor

        return GpuExecutor(
            plan, target, cache_tokens=cache_tokens, cache_bytes=cache_bytes, draft=draft, is_draft=beside is not None
        )
    pool = beside.pool if isinstance(beside, CpuExecutor) else None
    if cores:
        pool = cores.pool(load_target(plan, target), threads)
    return CpuExecutor(
        plan,
        target,
        cache_tokens=cache_tokens,
        cache_bytes=cache_bytes,
        threads=threads,
        pool=pool,
        draft=draft,
        is_draft=beside is not None,
    )


def _layout(loadable: Loadable) -> LayoutInfo:
    plan, target = loadable
    return plan.manifest.layouts[target.layout]
