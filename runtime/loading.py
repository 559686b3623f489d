"""Put a plan, and any draft, on their devices, under a loop that runs them."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from precast.runtime.core.hybrid import make_cache_manager
from precast.runtime.core.loop import StepLoop
from precast.runtime.core.packing import PackingScheduler
from precast.runtime.core.scheduler import Scheduler
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.executor.interface import Executor, Stage
from precast.runtime.executor.native import load_target
from precast.runtime.executor.placement import Part
from precast.runtime.executor.sharing import SharedCores
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TargetInfo

if TYPE_CHECKING:
    from precast.runtime.executor.gpu.executor import GpuExecutor
    from precast.runtime.executor.pipeline import Upstream
    from precast.runtime.lora.adapter import Adapter

Loadable = tuple[Plan, TargetInfo]

CPU_PACKED_TOKENS = 256  # in an encoder's step: enough for full speed, and the longest that other requests wait


def start_loop(
    plan: Plan,
    parts: Sequence[Part],
    draft: Loadable | None,
    *,
    threads: int,
    cache_tokens: int | None,
    prefix_cache: bool,
    ngram: bool,
    cores: SharedCores | None = None,
    cache_bytes: int | None = None,
    adapters: Sequence["Adapter"] = (),
    upstream: "Upstream | None" = None,
) -> StepLoop:
    """The loop owns all that is loaded."""
    manifest = plan.manifest
    target = parts[0].target
    loader = Loader(threads, cores, adapters)
    with ExitStack() as on_failure:
        executor = loader.load_model(plan, parts, cache_tokens, cache_bytes, draft, upstream)
        on_failure.callback(executor.close)
        limits = executor.limits
        cache = make_cache_manager(
            executor.cache_size, page_size=manifest.page_size, step_tokens=limits.max_tokens, prefix_cache=prefix_cache
        )
        packed = limits.max_tokens if target.needs.gpu else CPU_PACKED_TOKENS
        scheduler = Scheduler(cache, limits) if manifest.state else PackingScheduler(cache, limits, packed)
        speculator = None
        if ngram or draft:
            from precast.runtime.speculation.draft import DraftModel
            from precast.runtime.speculation.speculator import Speculator

            drafter = None
            if draft:
                smaller = loader.load_whole(*draft, executor.cache_size.pages * manifest.page_size, is_draft=True)
                drafter = DraftModel(
                    smaller,
                    draft[0].manifest,
                    smaller.limits,
                    scheduler,
                    model_vocab_size=manifest.vocab_size,
                    relative_size=_layout(draft).streamed_bytes / _layout((plan, target)).streamed_bytes,
                )
            warm_up = 1 if target.needs.gpu else 0  # a GPU's first step also loads its kernels
            speculator = Speculator(scheduler, ngram=ngram, draft=drafter, warm_up_steps=warm_up)
        on_failure.pop_all()
    return StepLoop(scheduler, executor, speculator, cores.turn if cores else None)


class Loader:
    """Makes one engine's executors. Those on the CPU all use the threads of the first, or of the shared `cores`."""

    def __init__(self, threads: int, cores: SharedCores | None, adapters: Sequence["Adapter"]) -> None:
        self._adapters = adapters  # of the model, and never of its draft
        self._threads = threads
        self._cores = cores
        self._pool: ThreadPool | None = None

    def load_model(
        self,
        plan: Plan,
        parts: Sequence[Part],
        tokens: int | None,
        cache_bytes: int | None,
        draft: Loadable | None,
        upstream: "Upstream | None",
    ) -> Executor:
        """Load a model, leaving room for a draft: whole, after an upstream, or split between the GPU and the CPU."""
        first = parts[0]
        if first.layers is None:
            return self.load_whole(
                plan, first.target, tokens, cache_bytes=cache_bytes, draft=_beside(draft, first.target)
            )
        from precast.runtime.executor.pipeline import Pipeline, RemotePipeline

        with ExitStack() as on_failure:
            stages = [on_failure.enter_context(closing(self.load_stage(plan, first, tokens, cache_bytes, draft)))]
            stages += [self.load_stage(plan, part, tokens, None, draft) for part in parts[1:]]
            on_failure.pop_all()
        return RemotePipeline(upstream, stages[0], plan.manifest.vocab_size) if upstream else Pipeline(stages)

    def load_stage(
        self, plan: Plan, part: Part, tokens: int | None, cache_bytes: int | None, draft: Loadable | None = None
    ) -> Stage:
        """Load a range of a plan's layers."""
        target, layers = part
        assert layers
        beside = _beside(draft, target)
        if target.needs.gpu:
            return _gpu_executor()(
                plan,
                target,
                layers,
                cache_tokens=tokens,
                cache_bytes=cache_bytes,
                draft=beside,
                adapters=self._adapters,
            )
        from precast.runtime.executor.cpu.stage import CpuStage

        stage = CpuStage(
            plan,
            target,
            layers,
            cache_tokens=tokens,
            cache_bytes=cache_bytes,
            threads=self._threads,
            pool=self._shared_pool(plan, target),
            draft=beside,
            adapters=self._adapters,
        )
        self._pool = stage.pool
        return stage

    def load_whole(
        self,
        plan: Plan,
        target: TargetInfo,
        tokens: int | None,
        *,
        cache_bytes: int | None = None,
        draft: LayoutInfo | None = None,
        is_draft: bool = False,
    ) -> Executor:
        """Load all of a plan's layers on one target."""
        adapters = () if is_draft else self._adapters
        if target.needs.gpu:
            return _gpu_executor()(
                plan,
                target,
                cache_tokens=tokens,
                cache_bytes=cache_bytes,
                draft=draft,
                is_draft=is_draft,
                adapters=adapters,
            )
        executor = CpuExecutor(
            plan,
            target,
            cache_tokens=tokens,
            cache_bytes=cache_bytes,
            threads=self._threads,
            pool=self._shared_pool(plan, target),
            draft=draft,
            is_draft=is_draft,
            adapters=adapters,
        )
        self._pool = executor.pool
        return executor

    def _shared_pool(self, plan: Plan, target: TargetInfo) -> ThreadPool | None:
        return self._cores.pool(load_target(plan, target), self._threads) if self._cores else self._pool


def _gpu_executor() -> type["GpuExecutor"]:
    """Import the GPU's executor only for a plan that runs there."""
    from precast.runtime.executor.gpu.executor import GpuExecutor

    return GpuExecutor


def _beside(draft: Loadable | None, target: TargetInfo) -> LayoutInfo | None:
    """Return the draft's layout, if it will be in the same memory as `target`."""
    return _layout(draft) if draft and bool(draft[1].needs.gpu) == bool(target.needs.gpu) else None


def _layout(loadable: Loadable) -> LayoutInfo:
    plan, target = loadable
    return plan.manifest.layouts[target.layout]
