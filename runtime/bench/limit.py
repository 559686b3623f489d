"""The decode rate that memory bandwidth allows: every step reads the weights and the running sequences' KV."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from precast.runtime import hardware
from precast.runtime.gpu.device import ON_DEVICE, Device
from precast.runtime.manifest import LayoutInfo

PROBE_BYTES = 1 << 30  # well past the caches
PROBE_RUNS = 5


def measure_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads can read, at best."""
    size = min(PROBE_BYTES, hardware.available_memory() // 4)
    shares = np.array_split(np.ones(size // 4, np.int32), threads)
    times = []
    with ThreadPoolExecutor(threads) as readers:
        for _ in range(PROBE_RUNS):
            start = time.perf_counter()
            list(readers.map(np.max, shares))
            times.append(time.perf_counter() - start)
    return size / min(times)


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
    weights = sum(tensor.nbytes for weight in layout.weights if weight.streamed for tensor in weight.tensors)
    context = (result["prompt_tokens"] + result["output_tokens"] / 2) / served
    cached = max(result["mean_in_flight"], 1) * context * layout.page_bytes / page_size
    return {"predicted": bandwidth / (weights + cached), "measured": 1000 / gap}
