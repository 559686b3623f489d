"""Run a plan's `step` function over its weights and a pool of KV pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime import native
from precast.runtime.errors import PlanError
from precast.runtime.manifest import TargetInfo, TensorType
from precast.runtime.plan import Plan
from precast.runtime.scheduler import Chunk
from precast.runtime.threads import ThreadPool

CPU, POOLED_ALLOCATOR = 1, 2  # as TVM numbers them


class Executor:
    """One loaded target. It is not thread-safe: one thread at a time calls `step`."""

    def __init__(self, plan: Plan, target: TargetInfo, *, num_pages: int, threads: int) -> None:
        manifest = plan.manifest
        if manifest.tvm_abi != native.TVM_ABI:
            raise PlanError(
                f"{plan.path} was built for TVM {manifest.tvm_abi}, and this Precast runs on {native.TVM_ABI}. "
                "Compile it again."
            )
        layout = manifest.layouts[target.layout]
        stored = plan.map(layout.file)
        library = native.load_library(plan.descriptor(target.library), manifest.files[target.library].xxh3)
        machine = library.module["vm_load_executable"]()
        machine["vm_initialization"](CPU, 0, POOLED_ALLOCATOR)
        self._machine, self._step, self._page_size = machine, machine["step"], manifest.page_size

        tensors = [tensor for weight in layout.weights for tensor in weight.tensors]
        weights = [np.ndarray(tensor.shape, tensor.dtype, stored, tensor.offset) for tensor in tensors]
        caches = [native.reserve(TensorType((num_pages, *page.shape), page.dtype)) for page in layout.pages]
        self._state = [tvm_ffi.Array([native.share(array) for array in arrays]) for arrays in (caches, weights)]

        tokens, longest_table = manifest.max_step_tokens, -(-manifest.max_context // manifest.page_size)
        lengths = (tokens, tokens, tokens, tokens * longest_table, tokens)
        self._inputs = [native.reserve(TensorType((length,), "int32")) for length in lengths]
        self._logits = native.reserve(TensorType((tokens, manifest.vocabulary), "float32"))
        self.pool = ThreadPool(library, threads)

    def step(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Compute the chunks' tokens, and return the logits that they want, in order. The next step overwrites them."""
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        page_tables: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            end = len(tokens) + chunk.stop - chunk.start
            tokens += chunk.request.tokens[chunk.start : chunk.stop]
            positions += range(chunk.start, chunk.stop)
            table_starts += [len(page_tables)] * (chunk.stop - chunk.start)
            page_tables += chunk.request.pages[: -(-chunk.stop // self._page_size)]
            wanted += range(end - chunk.num_wanted, end)
        inputs = map(_fill, self._inputs, (tokens, positions, table_starts, page_tables, wanted))
        self.pool.attach()
        logits = self._logits[: len(wanted)]
        self._step(*inputs, native.share(logits), *self._state)
        return logits

    def close(self) -> None:
        """End the threads and give back the memory."""
        self.pool.close()
        del self._machine, self._step, self._state, self._logits


def _fill(buffer: NDArray[np.int32], values: list[int]) -> Any:
    used = buffer[: len(values)]
    used[:] = values
    return native.share(used)
