"""Run a part of a step by calling its kernels one by one, on any device."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from precast.runtime.executor.native import Library
from precast.runtime.plan.calls import Span
from precast.runtime.plan.manifest import Argument, TensorType

Lengths = Mapping[str, int]
"""The sizes that differ from step to step, by name: `num_tokens`, `num_logits` and so on."""

BoundCall = tuple[Any, list[Any]]
"""A library's function, and the tensors to call it with."""

BUFFER_ALIGNMENT = 256


class Memory(Protocol):
    """A device's memory, by address. Copies are queued, and are done only after `wait`."""

    def allocate(self, size: int) -> int:
        """Return the address of `size` bytes."""

    def hold(self, array: NDArray[Any]) -> int:
        """Return an address at which the device can read a contiguous array, for as long as the array lasts."""

    def tensor(self, address: int, kind: TensorType) -> Any:
        """Return a TVM tensor over the memory at an address."""

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Copy a contiguous array to an address."""

    def download(self, array: NDArray[Any], address: int) -> None:
        """Copy from an address into a contiguous array."""

    def wait(self) -> None:
        """Block until all that is queued has run."""


class Placed(NamedTuple):
    """A tensor in a device's memory. A length that differs from step to step is a name."""

    address: int
    shape: tuple[int | str, ...]
    dtype: str

    def type(self, lengths: Lengths) -> TensorType:
        """Return the tensor's type in a step of these lengths."""
        return _resolve(self, lengths)


class CallRunner:
    """Holds the memory for a span's values, and calls its kernels once `connect` has placed their other arguments."""

    def __init__(self, span: Span, library: Library, memory: Memory, capacities: Lengths) -> None:
        self.span = span
        self._memory = memory
        offsets, size = plan_memory(span, capacities)
        base = memory.allocate(size)
        self.placed = {name: Placed(base + offsets[name], x.shape, x.dtype) for name, x in span.values.items()}
        self._kernels = {name: library.module.get_function(name, True) for name in {x.kernel for x in span.calls}}

    def connect(self, given: Mapping[str, Placed]) -> Self:
        """Say where the step's inputs and outputs, the weights and the state are."""
        self.placed |= given
        memory = self._memory
        numbers: dict[Placed, int] = {}  # layers reuse the same buffers, so there are far fewer tensors than arguments
        calls = [
            (self._kernels[x.kernel], [numbers.setdefault(self.placed[name], len(numbers)) for name in x.arguments])
            for x in self.span.calls
        ]

        @functools.lru_cache(64)
        def bind(*lengths: tuple[str, int]) -> list[BoundCall]:
            sizes = dict(lengths)
            tensors = [memory.tensor(x.address, x.type(sizes)) for x in numbers]
            return [(kernel, [tensors[number] for number in arguments]) for kernel, arguments in calls]

        self._bind = bind
        return self

    def bind(self, lengths: Lengths) -> list[BoundCall]:
        """Return the calls for a step of these lengths."""
        return self._bind(*lengths.items())

    def run(self, lengths: Lengths) -> None:
        """Call every kernel."""
        for kernel, tensors in self.bind(lengths):
            kernel(*tensors)

    def write(self, arrays: Mapping[str, NDArray[Any]], lengths: Lengths) -> None:
        """Set the span's inputs. Rows that only pad the step are zeros."""
        padded = []
        for name in self.span.inputs:
            kind = self.placed[name].type(lengths)
            padded.append(rows := np.zeros(kind.shape, kind.dtype))
            rows[: len(arrays[name])] = arrays[name]
            self._memory.upload(self.placed[name].address, rows)
        if padded:
            self._memory.wait()

    def read(self, names: tuple[str, ...], lengths: Lengths) -> dict[str, NDArray[Any]]:
        """Wait for the calls, and return copies of some tensors."""
        arrays = {}
        for name in names:
            kind = self.placed[name].type(lengths)
            arrays[name] = np.empty(kind.shape, kind.dtype)
            self._memory.download(arrays[name], self.placed[name].address)
        self._memory.wait()
        return arrays


def plan_memory(span: Span, capacities: Lengths) -> tuple[dict[str, int], int]:
    """Return each value's offset in one block, and the block's size. A value takes the buffer of one that is dead."""
    last_use = {name: i for i, call in enumerate(span.calls) for name in call.arguments}
    last_use |= dict.fromkeys(span.outputs, len(span.calls))
    births = dict.fromkeys(span.inputs, -1)
    for i, call in enumerate(span.calls):
        births |= {name: i for name in call.outputs if name in span.values and name not in births}
    offsets = {}
    buffers: dict[tuple[int, int], int] = {}  # the last call that uses each, by its size and offset
    end = 0
    for name, birth in births.items():
        size = math.ceil(_resolve(span.values[name], capacities).nbytes / BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
        buffer = min((x for x, busy in buffers.items() if busy < birth and x[0] >= size), default=(size, end))
        end = max(end, sum(buffer))
        buffers[buffer] = last_use[name]
        offsets[name] = buffer[1]
    return offsets, end


def _resolve(tensor: Argument | Placed, lengths: Lengths) -> TensorType:
    return TensorType(tuple(lengths[x] if isinstance(x, str) else x for x in tensor.shape), tensor.dtype)
