"""Run steps on a GPU. Every buffer is allocated once, so a decode step can be captured as a graph and replayed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm_ffi
from msgspec.structs import replace

from precast.runtime.executor import native
from precast.runtime.executor.calls import CallRunner, Lengths, Placed
from precast.runtime.executor.gpu import hip
from precast.runtime.executor.gpu.adapters import DeviceAdapters
from precast.runtime.executor.gpu.device import Device, Staging
from precast.runtime.executor.gpu.inputs import DeviceInputs
from precast.runtime.executor.gpu.sampler import Choices, DeviceSampler, Results
from precast.runtime.executor.gpu.sampler_check import check_sampler
from precast.runtime.executor.interface import Activations, QueueingExecutor, Row, Stage
from precast.runtime.executor.self_test import SelfTest
from precast.runtime.executor.step import Step
from precast.runtime.lora.adapter import Adapter
from precast.runtime.plan.cache_costs import GPU_CACHE_SHARE, CacheCosts, default_cache_tokens, state_tensors
from precast.runtime.plan.calls import STATE, WEIGHTS, CallList
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TargetInfo, TensorType
from precast.runtime.plan.memory_needs import gpu_limits
from precast.runtime.system.gpus import is_cuda
from precast.runtime.system.memory import reserve

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)  # batch sizes with graphs


@dataclass(frozen=True)
class _Buffers:
    """The pinned memory of one step. There are two, so that a step can be queued before the last is read."""

    staging: Staging
    results: Results | None
    done: c_void_p  # an event


@dataclass(frozen=True)
class _Queued:
    """The `QueuedStep` of a GPU."""

    is_sampled: bool
    wait: Callable[[], Sequence[Row]]


class GpuExecutor(QueueingExecutor, Stage):
    """Runs one GPU target of a plan, or only some of its `layers`.

    `draft` is the layout of a model to be loaded beside it, with as many pages.
    """

    def __init__(
        self,
        plan: Plan,
        target: TargetInfo,
        layers: range | None = None,
        *,
        cache_tokens: int | None,
        draft: LayoutInfo | None = None,
        is_draft: bool = False,
        cache_bytes: int | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        assert target.needs.gpu
        manifest = plan.manifest
        layout = manifest.layouts[target.layout]
        if adapters and layers is None:  # their kernel is called between the others
            layers = range(len(CallList.of(plan, target).layers))
        span = None if layers is None else CallList.of(plan, target).span(layers)
        weights = span.weights(layout) if span else dict(enumerate(layout.tensors))
        self_test = SelfTest(plan, target, span)
        content = (
            plan.copy_parts(layout.file, [*weights.values(), *self_test.tensors]) if span else plan.pin(layout.file)
        )
        stored = np.frombuffer(content, np.uint8)
        self.vocab_size = manifest.output_size
        self.graphs: dict[tuple[int, bool], Callable[[], None]] = {}  # by batch size, and with adapters or not
        self.device = device = Device(target.needs.gpu)
        with ExitStack() as on_failure:
            on_failure.callback(device.close)
            library, self._launcher = _load_kernels(plan, target, device)
            with self.launching():
                self_test.run(library, stored, device, device.freeing)

            places = {f"{WEIGHTS}.{number}": x for number, x in weights.items()}
            self.placed = dict(zip(places, device.upload_tensors(stored, list(places.values())), strict=True))
            scratch = [] if span else [device.empty(TensorType((size,), "uint8")) for size in target.scratch]
            self.limits = limits = gpu_limits(manifest, target.limits, device.free_memory())
            target = replace(target, limits=limits)
            self._buckets = [size for size in BUCKETS if size <= limits.max_sequences and manifest.state]
            self._inputs = DeviceInputs(device, manifest, limits)
            self.placed |= self._inputs.placed
            self._sampler = None
            if not (span and span.outputs):
                (output,) = manifest.outputs
                self._logits = reserve((limits.max_logits, self.vocab_size), "float32")
                self.placed["logits"] = Placed(device.allocate(self._logits.nbytes), output.shape, output.dtype)
                if "sample" in target.entries and manifest.task == "generate":  # earlier plans sample on the host
                    self._sampler = DeviceSampler(device, library, limits.max_logits, self.vocab_size)
            self.samples = self._sampler is not None
            self._buffers = [self._make_buffers(), self._make_buffers()]
            if self._sampler and self_test:
                self._check_sampler(self._sampler, self_test)
            # A stage's values are placed before the cache takes what is left.
            self.runner = CallRunner(span, library, device, self._inputs.capacities) if span else None
            self._adapters = self._load_adapters(plan, layout, adapters, library, self_test) if adapters else None

            state = span.fields(STATE) if span else range(len(manifest.state))
            self.cache_size = CacheCosts.of(manifest, target, is_draft=is_draft, only=state).fit(
                cache_tokens,
                memory=device.free_memory(),
                draft=draft,
                default_tokens=default_cache_tokens(manifest, target),
                default_share=GPU_CACHE_SHARE,
                limit=cache_bytes,
            )
            types = state_tensors(manifest, layout, self.cache_size, spare=1)
            for number in state:
                self.placed[f"{STATE}.{number}"] = _allocate_pool(device, types[number], number >= len(layout.pages))
            self._inputs.set_padding(self.cache_size)
            self._launch = self.runner.connect(self.placed).run if self.runner else self._whole_step(library, scratch)
            on_failure.pop_all()

    def queue(self, step: Step, activations: Activations | None = None) -> _Queued:
        with self.launching():
            buffers, lengths = self._compute(step, activations)
            choices: Choices = [None] * sum(segment.num_logits for segment in step)
            if self._sampler and buffers.results and choices:
                logits = self._tensor("logits", {"num_logits": len(choices)})
                tokens = self._tensor("tokens", lengths)
                choices = self._sampler.sample(step, logits, tokens, buffers.staging, buffers.results)
        self.device.record(buffers.done)
        return _Queued(all(choices), partial(self._read, buffers, choices))

    def run(self, step: Step, activations: Activations | None = None) -> Sequence[Row]:
        return self.queue(step, activations).wait()

    def forward(self, step: Step, activations: Activations | None = None) -> Activations:
        assert self.runner, "a whole step has no cut"
        with self.launching():
            self._compute(step, activations)
        lengths = {"num_tokens": sum(len(x.tokens) for x in step), "num_logits": sum(x.num_logits for x in step)}
        return self.runner.read(self.runner.span.outputs, lengths)

    def close(self) -> None:
        del self._launch, self._buffers
        self.device.close()

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Send the kernels that this thread calls in the block to the executor's stream."""
        self.device.call("SetDevice", 0)
        if self._launcher:
            self._launcher.attach()
        with tvm_ffi.use_raw_stream(self.device.handle, self.device.stream.value):
            yield

    def prepare(self, step: Step, padded_size: int = 0) -> Lengths:
        """Queue the copy of a step's inputs, through the buffers that the step before last has finished with."""
        self._buffers.reverse()
        self._buffers[0].staging.clear()
        return self._inputs.send(step, padded_size, self._buffers[0].staging)

    def _compute(self, step: Step, activations: Activations | None) -> tuple[_Buffers, Lengths]:
        """Queue all of a step but its sampling."""
        rows = sum(segment.num_logits for segment in step)
        decoding = all(len(segment.tokens) == segment.num_logits for segment in step)
        bucket = next((size for size in self._buckets if size >= rows), 0) if decoding else 0
        lengths = self.prepare(step, bucket)
        if self._sampler and any(segment.tokens[-1] < 0 for segment in step):
            self._sampler.feed(self._tensor("tokens", lengths))
        if self.runner:
            self.runner.write(activations or {}, lengths)
        launch = self._launch
        is_adapted = False
        if self._adapters and (is_adapted := any(segment.adapter for segment in step)):
            self._adapters.send(step, lengths, self._buffers[0].staging)
            launch = self._adapters.run
        if graph := self.graphs.get((bucket, is_adapted)):
            graph()
        else:
            launch(lengths)  # also loads the kernels, which cannot happen during a capture
            if bucket:
                self.graphs[bucket, is_adapted] = self.device.capture(partial(launch, lengths))
        return self._buffers[0], lengths

    def _read(self, buffers: _Buffers, choices: Choices) -> list[Row]:
        """Wait for a step. Logits are copied only for the rows that the device did not choose from."""
        self.device.call("EventSynchronize", buffers.done)
        rows = buffers.results.rows(choices) if buffers.results and any(choices) else [0] * len(choices)
        if whole := [number for number, choice in enumerate(choices) if not choice]:
            address = self.placed["logits"].address + whole[0] * self._logits[0].nbytes
            self.device.download(self._logits[whole[0] : whole[-1] + 1], address)
            self.device.wait()
            return [row if choices[number] else self._logits[number] for number, row in enumerate(rows)]
        return list(rows)

    def _whole_step(self, library: native.Library, scratch: list[Any]) -> Callable[[Lengths], None]:
        """Return a function that queues the library's `step`."""
        vm = library.start_vm()
        own = [name for name in self.placed if "." not in name]
        tuples = [[self._tensor(x, {}) for x in self.placed if x.startswith(f"{name}.")] for name in (STATE, WEIGHTS)]
        state = [tvm_ffi.Array(tensors) for tensors in (*tuples, scratch)]
        return lambda lengths: vm["step"](*(self._tensor(name, lengths) for name in own), *state)

    def _tensor(self, name: str, lengths: Lengths) -> Any:
        placed = self.placed[name]
        return self.device.tensor(placed.address, placed.type(lengths))

    def _make_buffers(self) -> _Buffers:
        device = self.device
        size = self._inputs.staging_bytes + (self._sampler.max_bytes if self._sampler else 0)
        staging = Staging(device, size + 4 * (self.limits.max_tokens + self.limits.max_logits))  # each row's adapter
        results = Results(device, self.limits.max_logits, self.vocab_size) if self._sampler else None
        return _Buffers(staging, results, device.event())

    def _load_adapters(
        self, plan: Plan, layout: LayoutInfo, adapters: Sequence[Adapter], library: native.Library, self_test: SelfTest
    ) -> DeviceAdapters:
        assert self.runner
        loaded = DeviceAdapters(
            plan,
            layout,
            adapters,
            device=self.device,
            library=library,
            runner=self.runner,
            weights=self.placed,
            capacities=self._inputs.capacities,
        )
        with self.launching(), self.device.freeing():
            if self_test and not loaded.is_right():
                raise self_test.refusal("adapt", "gives other products than the host")
        return loaded

    def _check_sampler(self, sampler: DeviceSampler, self_test: SelfTest) -> None:
        with self.launching(), self.device.freeing():
            if fault := check_sampler(self.device, sampler, self._buffers[0].staging, self.vocab_size):
                raise self_test.refusal(*fault)


def _load_kernels(plan: Plan, target: TargetInfo, device: Device) -> tuple[native.Library, hip.HipLauncher | None]:
    """Return the target's library, and the launcher that it needs on ROCm. On CUDA, TVM launches the kernels."""
    if target.needs.gpu and is_cuda(target.needs.gpu):
        native.load_runtime(cuda=True)
        return native.load_target(plan, target), None
    library = native.load_target(plan, target, hip.capture_code_object)
    return library, hip.HipLauncher(device, library.device_code)


def _allocate_pool(device: Device, kind: TensorType, is_recurrent: bool) -> Placed:
    """Return a pool of pages, or of slots whose first is zeros. All else is written before it is read."""
    address = device.allocate(kind.nbytes)
    if is_recurrent:
        device.zero(address, kind.nbytes // kind.shape[0])
    return Placed(address, kind.shape, kind.dtype)
