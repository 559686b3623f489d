"""Run steps on the CPU, over weights that are mapped from the plan."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.executor import native
from precast.runtime.executor.calls import Lengths, Placed
from precast.runtime.executor.cpu.native_step import NativeStep, has_native_step
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.executor.interface import Executor, Row, StepInputs
from precast.runtime.executor.step import Step
from precast.runtime.plan.cache_costs import CPU_CACHE_SHARE, CacheCosts, default_cache_tokens, state_tensors
from precast.runtime.plan.calls import STATE, WEIGHTS, CallList
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TargetInfo
from precast.runtime.system import hardware
from precast.runtime.system.memory import reserve

if TYPE_CHECKING:
    from precast.runtime.lora.adapter import Adapter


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
        adapters: Sequence["Adapter"] = (),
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
            memory=memory - len(stored) - sum(x.nbytes for x in adapters),
            draft=draft,
            default_tokens=default_cache_tokens(manifest, target),
            default_share=CPU_CACHE_SHARE,
            limit=cache_bytes,
        )
        self.weights = [np.ndarray(tensor.shape, tensor.dtype, stored, tensor.offset) for tensor in layout.tensors]
        self.caches = [reserve(x.shape, x.dtype) for x in state_tensors(manifest, layout, self.cache_size)]
        self._inputs = StepInputs(manifest, target.limits)
        self._logits = reserve((target.limits.max_logits, manifest.output_size), "float32")
        self._rows = list(self._logits)
        self._arguments = (*manifest.inputs, *manifest.outputs)
        self._arrays = [*self._inputs.arrays.values(), self._logits]
        self._step: Callable[[Lengths], None]
        if target.calls and has_native_step(self.library):
            self._step = self._native_step(CallList.of(plan, target))
        else:
            self._step = self._vm_step(self.library.start_vm())
        self._adapters = None
        if adapters:
            from precast.runtime.executor.cpu.adapters import CpuAdapters

            addresses = {number: x.ctypes.data for number, x in enumerate(self.weights)}
            self._adapters = CpuAdapters(plan, target, self.library, adapters, addresses)
        self.pool = pool or ThreadPool(self.library, threads)
        self._owns_pool = pool is None

    def run(self, step: Step) -> Sequence[Row]:
        lengths = self._inputs.named_lengths(self._inputs.fill(step))
        self.pool.attach(self.library)
        with self._adapters.applying(step) if self._adapters else nullcontext():
            self._step(lengths)
        return self._rows[: lengths["num_logits"]]

    def run_watched(self, step: Step, watch: Callable[[str, list[NDArray[Any]]], None]) -> None:
        """Run a step slowly, showing `watch` each kernel's name and tensors before it runs."""

        def instrument(function: Any, name: str, before: bool, result: Any, *arguments: Any) -> None:
            if before and not name.startswith("vm.builtin"):
                watch(str(name), [np.from_dlpack(x) for x in arguments if isinstance(x, tvm_ffi.Tensor)])

        vm = self.library.start_vm()
        vm["set_instrument"](instrument)
        plain = self._step
        self._step = self._vm_step(vm)
        try:
            self.run(step)
        finally:
            self._step = plain

    def close(self) -> None:
        if self._owns_pool:
            self.pool.close()
        del self._step, self._arrays, self._logits, self._rows, self.weights, self.caches, self._adapters

    def _native_step(self, calls: CallList) -> NativeStep:
        arguments = zip(self._arguments, self._arrays, strict=True)
        given = {x.name: Placed(array.ctypes.data, x.shape, x.dtype) for x, array in arguments}
        for name, arrays in ((STATE, self.caches), (WEIGHTS, self.weights)):
            given |= {f"{name}.{i}": Placed(x.ctypes.data, x.shape, x.dtype.name) for i, x in enumerate(arrays)}
        span = calls.select(range(len(calls.operations)), outputs=())
        return NativeStep(span, self.library, given, self._inputs.capacities)

    def _vm_step(self, vm: Any) -> Callable[[Lengths], None]:
        """Return a function that runs the library's own `step` in TVM's virtual machine."""
        step = vm["step"]
        state = [tvm_ffi.Array(list(map(native.share, arrays))) for arrays in (self.caches, self.weights)]
        arrays = self._arrays
        axes = [str(x.shape[0]) for x in self._arguments]
        tensor = functools.lru_cache(64)(lambda number, length: native.share(arrays[number][:length]))
        return lambda lengths: step(*(tensor(i, lengths[axis]) for i, axis in enumerate(axes)), *state)
