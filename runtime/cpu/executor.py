"""Run steps on the CPU, over weights that are mapped from the plan and never copied."""

from collections.abc import Sequence

import numpy as np
import tvm_ffi

from precast.runtime import hardware, native
from precast.runtime.cpu.threads import ThreadPool
from precast.runtime.executor import Executor, Row, StepInputs, count_pages
from precast.runtime.manifest import TargetInfo, TensorType
from precast.runtime.plan import Plan
from precast.runtime.scheduler import Chunk

DEFAULT_CACHE_TOKENS = 32768


class CpuExecutor(Executor):
    """See `Executor`. Plans that take turns should share a `pool`, or one's idle threads spin on the other's cores."""

    def __init__(
        self, plan: Plan, target: TargetInfo, *, cache_tokens: int | None, threads: int, pool: ThreadPool | None = None
    ) -> None:
        manifest, layout = plan.manifest, plan.manifest.layouts[target.layout]
        stored = plan.map(layout.file)
        self.library = native.load_target(plan, target)
        self.machine = self.library.start_machine()
        self._step = self.machine["step"]

        spare, enough = hardware.available_memory() - len(stored), max(DEFAULT_CACHE_TOKENS, manifest.max_context)
        self.num_pages = count_pages(manifest, layout, cache_tokens, spare // 2, enough)
        tensors = [tensor for weight in layout.weights for tensor in weight.tensors]
        self.weights = [np.ndarray(tensor.shape, tensor.dtype, stored, tensor.offset) for tensor in tensors]
        self.caches = [native.reserve(TensorType((self.num_pages, *page.shape), page.dtype)) for page in layout.pages]
        self._state = [tvm_ffi.Array(list(map(native.share, arrays))) for arrays in (self.caches, self.weights)]
        self._inputs = StepInputs(manifest)
        self._logits = native.reserve(TensorType((manifest.max_step_tokens, manifest.vocabulary), "float32"))
        self.pool, self._owns_pool = pool or ThreadPool(self.library, threads), pool is None

    def step(self, chunks: Sequence[Chunk]) -> Sequence[Row]:
        inputs = self._inputs.fill(chunks)
        logits = self._logits[: inputs[-1].size]
        self.pool.attach(self.library)
        self._step(*map(native.share, (*inputs, logits)), *self._state)
        return list(logits)

    def close(self) -> None:
        if self._owns_pool:
            self.pool.close()
        del self.machine, self._step, self._state, self._logits, self.weights, self.caches
