"""The machine's limits, and the decode rate that they allow: a step reads the weights and its sequences' KV."""

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from precast.runtime.executor.gpu.device import ON_DEVICE, Device
from precast.runtime.executor.native import Library
from precast.runtime.plan.manifest import LayoutInfo
from precast.runtime.system import hardware

PROBE_BYTES = 1 << 30  # well past the caches
PROBE_RUNS = 5
PROBE_ROUNDS = 1 << 24  # of multiplications: in much less time, new threads may still be sharing one core


def measure_bandwidth(library: Library, threads: int) -> float:
    """Bytes a second that this many threads can go on reading."""

    def read(share: Any) -> int:
        library.symbols.precast_read(ctypes.c_void_p(share.ctypes.data), ctypes.c_size_t(share.size))
        return int(share.size)

    memory = np.ones(min(PROBE_BYTES, hardware.available_memory() // 4), np.uint8)
    return _rate(read, np.array_split(memory, threads))


def measure_arithmetic(library: Library, target: str, kind: str, threads: int) -> float | None:
    """Return the products a second of one kind of arithmetic, or None if the target has no instructions for it."""
    if probe := getattr(library.symbols, f"precast_multiply_{target.removeprefix('cpu-')}_{kind}", None):
        probe.restype = ctypes.c_int64
        return _rate(probe, [ctypes.c_int64(PROBE_ROUNDS)] * threads)
    return None


def _rate(work: Callable[[Any], int], shares: Sequence[Any]) -> float:
    """The sum of the rates of threads that each do one share, so that a slow core does not hide a fast one."""

    def own_rate(share: Any) -> float:
        start = time.perf_counter()
        return work(share) / (time.perf_counter() - start)

    with ThreadPoolExecutor(len(shares)) as threads:
        return float(np.median([sum(threads.map(own_rate, shares)) for _ in range(PROBE_RUNS)]))


def measure_gpu_bandwidth(gpu: str) -> float:
    """Bytes a second, read and written together, in a copy within the GPU."""
    with closing(Device(gpu)) as device:
        size, times = min(PROBE_BYTES, device.free_memory() // 4), []
        source, destination = device.allocate(size), device.allocate(size)
        for _ in range(PROBE_RUNS):
            start = time.perf_counter()
            device.copy(destination, source, size, ON_DEVICE)
            device.wait()
            times.append(time.perf_counter() - start)
    return 2 * size / min(times)


def decode_rates(
    result: dict[str, Any], layout: LayoutInfo, page_size: int, bandwidth: float
) -> dict[str, float] | None:
    """Tokens a second for one stream at this load: predicted from bytes, and measured from the median gap."""
    served, gap = result["requests"] - result["failed"], result["between_tokens_ms"]["p50"]
    if not gap:
        return None
    context = (result["prompt_tokens"] + result["output_tokens"] / 2) / served
    size = layout.streamed_bytes + max(result["mean_in_flight"], 1) * context * layout.page_bytes / page_size
    return {"predicted": bandwidth / size, "measured": 1000 / gap}
