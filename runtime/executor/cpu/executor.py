"""Run steps on the CPU, over weights that are mapped from the plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.executor import native
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.executor.interface import Executor, Row, StepInputs
from precast.runtime.executor.step import Step
from precast.runtime.plan.cache_costs import CPU_CACHE_SHARE, CacheCosts, default_cache_tokens, state_tensors
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TargetInfo
from precast.runtime.system import hardware
from precast.runtime.system.memory import reserve


class CpuExecutor(Executor):
    """Runs one CPU target of a plan.

    Plans that take turns should share a `pool`, or one's idle threads spin on the other's cores. `draft` is the layout
    of a model that will be loaded beside it, with as many pages.
    """

    def __init__(
        self,
        plan: Plan,
        target: TargetInfo,
        *,
        cache_tokens: int | None,
        threads: int,
        pool: ThreadPool | None = None,
        draft: LayoutInfo | None = None,
        is_draft: bool = False,
        cache_bytes: int | None = None,
    ) -> None:
        manifest = plan.manifest
        layout = manifest.layouts[target.layout]
        memory = hardware.available_memory()
        stored = plan.pin(layout.file)
        self.library = native.load_target(plan, target)
        self.limits = target.limits
        if target.needs.is_self_tested:
            from precast.runtime.executor.self_test import SelfTest

            SelfTest(plan, target).run_on_cpu(self.library, np.frombuffer(stored, np.uint8), threads)

        self.cache_size = CacheCosts.of(manifest, target, is_draft=is_draft).fit(
            cache_tokens,
            memory=memory - len(stored),
            draft=draft,
            default_tokens=default_cache_tokens(manifest, target),
            default_share=CPU_CACHE_SHARE,
            limit=cache_bytes,
        )
        self.weights = [np.ndarray(tensor.shape, tensor.dtype, stored, tensor.offset) for tensor in layout.tensors]
        self.caches = [reserve(x.shape, x.dtype) for x in state_tensors(manifest, layout, self.cache_size)]
        self._state = [tvm_ffi.Array(list(map(native.share, arrays))) for arrays in (self.caches, self.weights)]
        self._step = self.library.start_vm()["step"]
        self._inputs = StepInputs(manifest, target.limits)
        self._logits = reserve((target.limits.max_logits, manifest.output_size), "float32")
        self._rows = list(self._logits)
        arrays = {**self._inputs.arrays, "logits": self._logits}
        self._tensor = functools.lru_cache(64)(lambda name, length: native.share(arrays[name][:length]))
        self.pool = pool or ThreadPool(self.library, threads)
        self._owns_pool = pool is None

    def run(self, step: Step) -> Sequence[Row]:
        lengths = self._inputs.fill(step)
        rows = lengths["logits"] = lengths["logits_indices"]
        self.pool.attach(self.library)
        self._step(*map(self._tensor, lengths, lengths.values()), *self._state)
        return self._rows[:rows]

    def run_watched(self, step: Step, watch: Callable[[str, list[NDArray[Any]]], None]) -> None:
        """Run a step slowly, showing `watch` each kernel's name and tensors before it runs."""

        def instrument(function: Any, name: str, before: bool, result: Any, *arguments: Any) -> None:
            if before and not name.startswith("vm.builtin"):
                watch(str(name), [np.from_dlpack(x) for x in arguments if isinstance(x, tvm_ffi.Tensor)])

        vm = self.library.start_vm()
        vm["set_instrument"](instrument)
        plain = self._step
        self._step = vm["step"]
        try:
            self.run(step)
        finally:
            self._step = plain

    def close(self) -> None:
        if self._owns_pool:
            self.pool.close()
        del self._step, self._state, self._tensor, self._logits, self._rows, self.weights, self.caches
