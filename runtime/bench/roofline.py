"""Measure the machine's roofline, and predict from it how fast a stream can decode.

A roof is the most that the machine can do, so it is the best of many short probes: noise only ever slows one. Callers
probe between their own measurements, since a shared machine changes pace within seconds.
"""

import ctypes
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from precast.runtime.bench.results import LoadResult
from precast.runtime.executor.gpu.device import ON_DEVICE, Device
from precast.runtime.executor.native import Library
from precast.runtime.plan.manifest import LayoutInfo, Manifest
from precast.runtime.system import hardware

PAST_CACHES_BYTES = 1 << 30
MIN_READ_BYTES = 1 << 19  # in one call; with less, Python's share of the time would lower the roof
MAX_READ_BYTES = 1 << 25
MULTIPLY_ROUNDS = 1 << 18  # in one call, which is under a millisecond
PROBE_SECONDS = 0.008
PROBES = 5  # in one measurement
MIN_OVERLAP = 0.8  # of a probe's span, for which each thread must have a core if they are to count as running together

Task = Callable[[], int]
"""Does a little work without the GIL, and returns how much."""


class ThreadProbe(NamedTuple):
    """One thread's part in one probe. `start` and `end` are from `time.perf_counter`."""

    work: int
    cpu_seconds: float
    start: float
    end: float


class CpuProbes:
    """Times the loops of `targets/cpu/probes.c`, which every CPU plan carries, on a number of threads."""

    def __init__(self, library: Library, target: str, threads: int) -> None:
        self._symbols = library.symbols
        self._target = target
        self._threads = threads
        size = min(PAST_CACHES_BYTES, hardware.available_memory() // 4)
        self._memory = np.ones(max(size, threads * MIN_READ_BYTES), np.uint8)

    def bandwidth(self, working_set: float = PAST_CACHES_BYTES) -> float:
        """Return the bytes a second at which a working set of this size can be read over and over.

        Caches keep part of a set that is several times their size, so a small model reads faster than memory allows.
        """
        size = min(max(int(working_set), self._threads * MIN_READ_BYTES), self._memory.size)
        shares = np.array_split(self._memory[:size], self._threads)
        return _best_rate([self._reader(share) for share in shares])

    def arithmetic(self, kind: str) -> float | None:
        """Return the products a second of one kind of arithmetic, or None if the target has no probe for it."""
        probe = getattr(self._symbols, f"precast_multiply_{self._target.removeprefix('cpu-')}_{kind}", None)
        if probe is None:
            return None
        probe.restype = ctypes.c_int64
        return _best_rate([partial(probe, ctypes.c_int64(MULTIPLY_ROUNDS))] * self._threads)

    def _reader(self, share: np.ndarray) -> Task:
        """Return a task that reads the next piece of `share` at each call, round and round."""
        pieces = np.array_split(share, -(-share.size // MAX_READ_BYTES))
        arguments = itertools.cycle([(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.size)) for x in pieces])

        def read() -> int:
            address, size = next(arguments)
            self._symbols.precast_read(address, size)
            return size.value

        return read


def _best_rate(tasks: Sequence[Task]) -> float:
    """Return the most work a second that threads do together, each repeating one task."""
    barrier = threading.Barrier(len(tasks))

    def repeat(task: Task) -> ThreadProbe:
        barrier.wait()
        start = time.perf_counter()
        cpu_start = time.thread_time()
        work = task()
        while (end := time.perf_counter()) < start + PROBE_SECONDS:
            work += task()
        return ThreadProbe(work, time.thread_time() - cpu_start, start, end)

    with ThreadPoolExecutor(len(tasks), "precast-probe") as threads:
        return roof([list(threads.map(repeat, tasks)) for _ in range(PROBES)])


def roof(probes: Sequence[Sequence[ThreadProbe]]) -> float:
    """Return the best probe's work a second, as the sum of its threads' rates while each had a core.

    Wall time would not do: on a busy machine every probe is preempted, and many of a kernel's short calls are not.
    Threads that took turns did not compete for memory, so their sum is too high, and counts only for want of better.
    """

    def ran_together(threads: Sequence[ThreadProbe]) -> bool:
        span = max(thread.end for thread in threads) - min(thread.start for thread in threads)
        return all(thread.cpu_seconds >= MIN_OVERLAP * span for thread in threads)

    best = list(filter(ran_together, probes)) or probes
    return max(sum(thread.work / thread.cpu_seconds for thread in threads) for threads in best)


def measure_gpu_bandwidth(gpu: str) -> float:
    """Return the bytes a second, read and written together, of the fastest of several copies within the GPU."""
    times = []
    with closing(Device(gpu)) as device:
        size = min(PAST_CACHES_BYTES, device.free_memory() // 4)
        source = device.allocate(size)
        destination = device.allocate(size)
        for _ in range(PROBES):
            start = time.perf_counter()
            device.copy(destination, source, size, ON_DEVICE)
            device.wait()
            times.append(time.perf_counter() - start)
    return 2 * size / min(times)


def predict_decode_rate(result: LoadResult, manifest: Manifest, layout: LayoutInfo, bandwidth: float) -> float:
    """Return one stream's tokens a second at this load, if a step took only the time to read its weights and KV."""
    context = (result.prompt_tokens + result.output_tokens / 2) / (result.requests - result.failed)
    kv_bytes = float(sum(state.nbytes for state in manifest.recurrent_states))
    for layer, page in zip(manifest.caches, layout.pages, strict=True):
        visible = context if layer.window is None else min(context, layer.window + 1)
        kv_bytes += visible * page.nbytes / manifest.page_size
    return bandwidth / (layout.streamed_bytes + max(result.mean_decoding, 1) * kv_bytes)
