"""Run a range of a model's layers on the CPU, holding only their weights and their state."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from precast.runtime.executor import native
from precast.runtime.executor.calls import CallRunner, Lengths, Placed
from precast.runtime.executor.cpu.adapters import CpuAdapters
from precast.runtime.executor.cpu.memory import HostMemory
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.executor.interface import Activations, Row, Stage, StepInputs
from precast.runtime.executor.self_test import SelfTest
from precast.runtime.executor.step import Step
from precast.runtime.lora.adapter import Adapter
from precast.runtime.plan.cache_costs import CPU_CACHE_SHARE, CacheCosts, default_cache_tokens, state_tensors
from precast.runtime.plan.calls import STATE, WEIGHTS, CallList
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TargetInfo
from precast.runtime.system import hardware
from precast.runtime.system.memory import reserve


class CpuStage(Stage):
    """Takes `CpuExecutor`'s options, and calls the kernels that its step calls, so the results have the same bits."""

    def __init__(
        self,
        plan: Plan,
        target: TargetInfo,
        layers: range,
        *,
        cache_tokens: int | None,
        threads: int,
        pool: ThreadPool | None = None,
        draft: LayoutInfo | None = None,
        cache_bytes: int | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        manifest = plan.manifest
        layout = manifest.layouts[target.layout]
        span = CallList.of(plan, target).span(layers)
        weights = span.weights(layout)
        self.limits = target.limits
        self.cache_size = CacheCosts.of(manifest, target, only=span.fields(STATE)).fit(
            cache_tokens,
            memory=hardware.available_memory() - sum(x.nbytes for x in weights.values()),
            draft=draft,
            default_tokens=default_cache_tokens(manifest, target),
            default_share=CPU_CACHE_SHARE,
            limit=cache_bytes,
        )
        self_test = SelfTest(plan, target, span)
        self._stored = np.frombuffer(plan.copy_parts(layout.file, [*weights.values(), *self_test.tensors]), np.uint8)
        self._library = native.load_target(plan, target)
        self._inputs = StepInputs(manifest, target.limits)
        (output,) = manifest.outputs
        self._logits = reserve((target.limits.max_logits, manifest.output_size), output.dtype)

        memory = HostMemory()
        given = {x.name: Placed(self._inputs.arrays[x.name].ctypes.data, x.shape, x.dtype) for x in manifest.inputs}
        given[output.name] = Placed(self._logits.ctypes.data, output.shape, output.dtype)
        for number, x in weights.items():
            given[f"{WEIGHTS}.{number}"] = Placed(self._stored.ctypes.data + x.offset, x.shape, x.dtype)
        state = state_tensors(manifest, layout, self.cache_size)
        for number in span.fields(STATE):
            kind = state[number]
            given[f"{STATE}.{number}"] = Placed(memory.allocate(kind.nbytes), kind.shape, kind.dtype)
        self._runner = CallRunner(span, self._library, memory, self._inputs.capacities).connect(given)
        addresses = {number: given[f"{WEIGHTS}.{number}"].address for number in weights}
        self._adapters = CpuAdapters(plan, target, self._library, adapters, addresses) if adapters else None
        self_test.run_on_cpu(self._library, self._stored, threads)
        self.pool = pool or ThreadPool(self._library, threads)
        self._owns_pool = pool is None

    def forward(self, step: Step, activations: Activations | None = None) -> Activations:
        return self._runner.read(self._runner.span.outputs, self._compute(step, activations))

    def run(self, step: Step, activations: Activations | None = None) -> Sequence[Row]:
        return list(self._logits[: self._compute(step, activations)["num_logits"]])

    def close(self) -> None:
        if self._owns_pool:
            self.pool.close()
        del self._runner, self._logits, self._stored, self._adapters

    def _compute(self, step: Step, activations: Activations | None) -> Lengths:
        lengths = self._inputs.named_lengths(self._inputs.fill(step))
        self._runner.write(activations or {}, lengths)
        self.pool.attach(self._library)
        with self._adapters.applying(step) if self._adapters else nullcontext():
            self._runner.run(lengths)
        return lengths
