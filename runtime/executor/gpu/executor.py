"""Run steps on a GPU. Every buffer is allocated once, so a decode step can be captured as a graph and replayed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.executor import native
from precast.runtime.executor.gpu import hip
from precast.runtime.executor.gpu.device import Device
from precast.runtime.executor.interface import Executor, Row, StepInputs
from precast.runtime.executor.step import Segment, Step
from precast.runtime.plan.cache_costs import GPU_CACHE_SHARE, CacheCosts, default_cache_tokens, state_tensors
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TargetInfo, TensorType
from precast.runtime.system.gpus import is_cuda
from precast.runtime.system.memory import reserve

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)  # the batch sizes that have graphs
NAN_ROW = np.full(1, np.nan, np.float32)


class GpuExecutor(Executor):
    """Runs one GPU target of a plan. `draft` is the layout of a model to be loaded beside it, with as many pages."""

    def __init__(
        self,
        plan: Plan,
        target: TargetInfo,
        *,
        cache_tokens: int | None,
        draft: LayoutInfo | None = None,
        is_draft: bool = False,
        cache_bytes: int | None = None,
    ) -> None:
        assert target.needs.gpu
        manifest = plan.manifest
        layout = manifest.layouts[target.layout]
        limits = target.limits
        stored = np.frombuffer(plan.pin(layout.file), np.uint8)
        self._vocab_size = manifest.output_size
        self._buckets = [size for size in BUCKETS if size <= limits.max_sequences]
        self._inputs = StepInputs(manifest, limits)
        self._logits = reserve((limits.max_logits, manifest.output_size), "float32")
        self._best = reserve((limits.max_logits,), "int32")
        self.graphs: dict[int, Callable[[], None]] = {}
        self.device = device = Device(target.needs.gpu)
        try:
            library, self._launcher = _load_kernels(plan, target, device)
            self._vm = library.start_vm()
            weights = _upload_weights(device, layout, stored)
            scratch = [device.empty(TensorType((size,), "uint8")) for size in target.scratch]
            self._input_address = device.allocate(self._inputs.memory.nbytes)
            self._logits_address = device.allocate(self._logits.nbytes)
            self._best_address = device.allocate(self._best.nbytes)
            self.cache_size = CacheCosts.of(manifest, target, is_draft=is_draft).fit(
                cache_tokens,
                memory=device.free_memory(),
                draft=draft,
                default_tokens=default_cache_tokens(manifest, target),
                default_share=GPU_CACHE_SHARE,
                limit=cache_bytes,
            )
            types = state_tensors(manifest, layout, self.cache_size, spare=1)
            caches = [device.empty(kind) for kind in types[: len(layout.pages)]]
            caches += [_allocate_slots(device, kind) for kind in types[len(layout.pages) :]]
            self._padding = _padding(self.cache_size)
            self._state = [tvm_ffi.Array(arrays) for arrays in (caches, weights, scratch)]
        except BaseException:
            device.close()
            raise

    def run(self, step: Step) -> Sequence[Row]:
        device = self.device
        rows = sum(segment.num_logits for segment in step)
        decoding = all(len(segment.tokens) == segment.num_logits for segment in step)
        bucket = next((size for size in self._buckets if size >= rows), None) if decoding else None
        padding = [self._padding] * (bucket - rows if bucket else 0)
        lengths = self._inputs.fill([*step, *padding])
        if not rows:  # a grid cannot be empty
            self._inputs.arrays["logits_indices"][0] = 0
            lengths["logits_indices"] = 1
        device.call("SetDevice", 0)
        device.upload(self._input_address, self._inputs.used_memory(lengths))
        if bucket in self.graphs:
            self.graphs[bucket]()
        else:
            self._launch(lengths)  # also loads the kernels, which cannot happen during a capture
            if bucket:
                self.graphs[bucket] = device.capture(partial(self._launch, lengths))
        return self._results(step)

    def _launch(self, lengths: dict[str, int]) -> None:
        device = self.device
        inputs = self._inputs
        lengths = {**lengths, "page_tables": inputs.arrays["page_tables"].size}  # a graph is replayed for any tables
        arguments = [
            device.tensor(self._input_address + inputs.byte_offsets[name], TensorType((length,), "int32"))
            for name, length in lengths.items()
        ]
        rows = lengths["logits_indices"]
        logits = device.tensor(self._logits_address, TensorType((rows, self._vocab_size), "float32"))
        if self._launcher:
            self._launcher.attach()
        with tvm_ffi.use_raw_stream(device.handle, device.stream.value):
            self._vm["step"](*arguments, logits, *self._state)
            self._vm["select"](logits, device.tensor(self._best_address, TensorType((rows,), "int32")))

    def _results(self, step: Step) -> list[Row]:
        """Copy logits from the device only for sequences that need more than the best token."""
        needed = [segment.needs_logits for segment in step for _ in range(segment.num_logits)]
        if any(needed):
            first = needed.index(True)
            end = len(needed) - needed[::-1].index(True)
            self.device.download(self._logits[first:end], self._logits_address + first * self._logits[0].nbytes)
        self.device.download(self._best[: max(len(needed), 1)], self._best_address)
        self.device.wait()
        rows: list[Row] = [self._logits[row] if whole else int(self._best[row]) for row, whole in enumerate(needed)]
        # `select` marks a row that is not all numbers. The sampler is left to refuse it, as it would on the CPU.
        return [NAN_ROW if isinstance(row, int) and row == self._vocab_size else row for row in rows]

    def close(self) -> None:
        del self._vm, self._state
        self.device.close()


def _load_kernels(plan: Plan, target: TargetInfo, device: Device) -> tuple[native.Library, hip.HipLauncher | None]:
    """Return the target's library, and the launcher that it needs on ROCm. On CUDA, TVM launches the kernels."""
    if target.needs.gpu and is_cuda(target.needs.gpu):
        native.load_runtime(cuda=True)
        return native.load_target(plan, target), None
    library = native.load_target(plan, target, hip.capture_code_object)
    return library, hip.HipLauncher(device, library.device_code)


def _allocate_slots(device: Device, kind: TensorType) -> Any:
    """Return a pool of recurrent state whose slot 0 is zeros. The others are written before they are read."""
    address = device.allocate(kind.nbytes)
    zeros = np.zeros(kind.shape[1:], kind.dtype)
    device.upload(address, zeros)
    device.wait()
    return device.tensor(address, kind)


def _padding(size: CacheSize) -> Segment:
    """Return the segment that fills a step up to a graph's size. It writes only the spare entry of each pool."""
    windows = [(0, [pages]) for pages in size.window_pages.values()]
    return Segment(0, [0], [size.pages], 1, window_tables=windows, state_writes={1: size.slots + 1})


def _upload_weights(device: Device, layout: LayoutInfo, stored: NDArray[np.uint8]) -> list[Any]:
    """Copy a weights file to the device, and return its tensors in the order that `step` takes them."""
    base = device.allocate(stored.nbytes)
    device.upload(base, stored)
    device.wait()
    return [device.tensor(base + tensor.offset, tensor) for weight in layout.weights for tensor in weight.tensors]
