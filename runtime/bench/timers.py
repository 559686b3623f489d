"""Look at a step's kernel calls and time them, on a CPU or on a GPU."""

import ctypes
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bench.work import Tensor
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.step import Step
from precast.runtime.plan.calls import STATE, WEIGHTS
from precast.runtime.plan.manifest import Manifest

if TYPE_CHECKING:
    from precast.runtime.executor.gpu.executor import GpuExecutor

Watcher = Callable[[str, list[Tensor]], None]
"""Is shown a kernel's name and tensors, before it runs."""

MAX_HEAD_START = 32  # runs of a step that keep a GPU busy while the timed one is queued


class Run(NamedTuple):
    """The times of one step."""

    seconds: float
    call_seconds: list[float]


class Timer(Protocol):
    """Runs steps on an executor whose pages hold zeros."""

    weights: list[int]  # the address of each tensor, in the order that `step` takes them
    state: list[int]

    def watch(self, step: Step, watcher: Watcher) -> None:
        """Run a step slowly, showing each of its calls."""

    def time(self, step: Step, num_calls: int) -> Run:
        """Run a step once."""


class CpuTimer(Timer):
    """The kernels read the clock themselves, since Python would be too slow."""

    def __init__(self, executor: CpuExecutor, manifest: Manifest) -> None:
        self._executor = executor
        self.weights = [x.ctypes.data for x in executor.weights]
        self.state = [x.ctypes.data for x in executor.caches]
        for cache in executor.caches[: len(manifest.caches)]:
            cache.fill(0)  # pages that were never written are all one page to the processor

    def watch(self, step: Step, watcher: Watcher) -> None:
        self._executor.run_watched(
            step, lambda name, arrays: watcher(name, [Tensor(x.ctypes.data, x.shape, x.copy) for x in arrays])
        )

    def time(self, step: Step, num_calls: int) -> Run:
        stamps = np.zeros((num_calls, 2, 2), np.int64)  # [call, before or after, seconds or nanoseconds]
        start_stamps = self._executor.library.symbols.precast_stamps_start
        start_stamps(ctypes.c_void_p(stamps.ctypes.data), ctypes.c_size_t(2 * num_calls))
        start = time.perf_counter()
        self._executor.run(step)
        return Run(time.perf_counter() - start, ((stamps[:, 1] - stamps[:, 0]) @ (1, 1e-9)).tolist())


class GpuTimer(Timer):
    """Puts an event between the calls. Its executor is for a range of all the layers, and so calls each by itself."""

    def __init__(self, executor: "GpuExecutor") -> None:
        assert executor.runner
        self._executor = executor
        self._runner = executor.runner
        self._device = device = executor.device
        self._events = [device.event(timed=True) for _ in range(1 + len(self._runner.span.calls))]
        self._head_start = 1
        self.weights = [x.address for name, x in executor.placed.items() if name.startswith(f"{WEIGHTS}.")]
        pools = [x for name, x in executor.placed.items() if name.startswith(f"{STATE}.")]
        self.state = [x.address for x in pools]
        for pool in pools:
            device.zero(pool.address, pool.type({}).nbytes)

    def watch(self, step: Step, watcher: Watcher) -> None:
        runner = self._runner
        with self._executor.launching():
            lengths = self._executor.prepare(step)

            def read(name: str) -> NDArray[Any]:
                return runner.read((name,), lengths)[name]

            for call, (kernel, tensors) in zip(runner.span.calls, runner.bind(lengths), strict=True):
                places = [(name, runner.placed[name]) for name in call.arguments]
                watcher(
                    call.kernel,
                    [Tensor(x.address, x.type(lengths).shape, partial(read, name)) for name, x in places],
                )
                kernel(*tensors)
            self._device.wait()
        self.time(step, len(runner.span.calls))  # which finds the head start that this step needs

    def time(self, step: Step, num_calls: int) -> Run:
        device = self._device
        with self._executor.launching(), device.freeing():
            lengths = self._executor.prepare(step)
            replay = device.capture(partial(self._runner.run, lengths))
            # Python launches more slowly than short kernels run, and the gaps would count as their time.
            device.record(began := device.event(timed=True))
            for _ in range(self._head_start):
                replay()
            start = time.perf_counter()
            device.record(self._events[0])
            for (kernel, tensors), event in zip(self._runner.bind(lengths), self._events[1:], strict=True):
                kernel(*tensors)
                device.record(event)
            launch_seconds = time.perf_counter() - start
            device.wait()
            replay_seconds = device.seconds_between(began, self._events[0]) / self._head_start
        self._head_start = min(math.ceil(2 * launch_seconds / replay_seconds), MAX_HEAD_START)
        call_seconds = list(map(device.seconds_between, self._events[:-1], self._events[1:]))
        return Run(sum(call_seconds), call_seconds)
