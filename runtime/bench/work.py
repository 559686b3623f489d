"""Work out what a kernel must read and multiply, from the tensors that it is called with."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast.runtime.executor.step import Step
from precast.runtime.plan.manifest import AttentionState, LayoutInfo, Manifest, WeightRecord


@dataclass
class Work:
    """The weights and cached keys and values that are read, and the products made of them."""

    weights: str = ""  # for display
    bytes: float = 0
    products: Counter[str] = field(default_factory=Counter)  # by kind


class Tensor(NamedTuple):
    """One argument of a kernel, on any device."""

    address: int
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


class WorkCounter:
    """Counts a kernel's work, knowing the tensors of the weights and the state by their addresses."""

    def __init__(self, weights: Sequence[int], state: Sequence[int], manifest: Manifest, layout: LayoutInfo) -> None:
        owners = [weight for weight in layout.weights for _ in weight.tensors]
        self._weights = dict(zip(weights, owners, strict=True))
        self._caches = {
            address: (info, page.nbytes / manifest.page_size)
            for address, info, page in zip(state, manifest.caches, layout.pages, strict=False)
        }
        slots = zip(state[len(layout.pages) :], manifest.recurrent_states, strict=True)
        self._slot_bytes = {address: x.nbytes for address, x in slots}

    def count(self, kernel: str, arguments: Sequence[Tensor], step: Step) -> Work:
        """Return the work of one call. Its first argument is its input, and a MoE's second is the routing weights."""
        addresses = [x.address for x in arguments]
        kind = kernel.partition("_")[0]
        matrices = [x for x in dict.fromkeys(self._weights.get(address) for address in addresses) if x and x.packed]
        if kind == "attend":
            cache = next(self._caches[address] for address in addresses if address in self._caches)
            return _attention_work(*cache, arguments[0].shape, step)
        if kind == "linear" and arguments[0].shape[0]:
            return _matrix_work(matrices, 1, arguments[0].shape[0])
        if kind == "experts":
            routed = arguments[1].read() != 0  # [tokens, experts]
            return _matrix_work(matrices, routed.any(axis=0).mean(), routed.sum() / routed.shape[1])
        return Work(bytes=len(step) * sum(self._slot_bytes.get(address, 0) for address in addresses))


def _matrix_work(matrices: Sequence[WeightRecord], share_read: float, rows: float) -> Work:
    work = Work(", ".join(f"{x.format} {x.shape[0]}x{x.shape[1]}" for x in matrices))
    for matrix in matrices:
        work.bytes += float(share_read) * sum(tensor.nbytes for tensor in matrix.tensors)
        kind = f"int{matrix.dot_bits}" if matrix.dot_bits else "float"  # as `probes.c` names its loops
        work.products[kind] += round(rows * math.prod(matrix.shape))
    return work


def _attention_work(cache: AttentionState, token_bytes: float, queries: tuple[int, ...], step: Step) -> Work:
    """Count attention's work. A layer that shares a cache has queries only for the rows of the logits."""
    work = Work()
    rows, query_size = queries
    every_token = rows == sum(len(segment.tokens) for segment in step)
    for segment in (segment for segment in step if every_token or segment.num_logits):
        seen = np.arange(segment.start if every_token else segment.stop - segment.num_logits, segment.stop) + 1
        seen = seen if cache.window is None else np.minimum(seen, cache.window + 1)
        work.bytes += token_bytes * int(seen[0] + len(seen) - 1)
        for kind in ("float", "float") if cache.dtype == "float16" else ("int8", "int4"):  # keys', then values'
            work.products[kind] += query_size * int(seen.sum())
    return work
