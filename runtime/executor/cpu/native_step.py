"""Run all of a step's kernels in one native call (`targets/cpu/calls.c`), on arguments that are laid out once."""

import ctypes
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import tvm_ffi

from precast.runtime.executor.calls import Lengths, Placed, plan_memory
from precast.runtime.executor.native import CPU, Library
from precast.runtime.plan.calls import Span
from precast.runtime.system.memory import reserve

ENTRY = "run_calls"
SYMBOL_PREFIX = "__tvm_ffi_"  # of every symbol that TVM exports
DL_TENSOR_POINTER = 7  # TVM's number for that type of argument
DL_TENSOR = np.dtype(
    [
        ("data", "u8"),
        ("device", "i4", 2),
        ("ndim", "i4"),
        ("type", [("code", "u1"), ("bits", "u1"), ("lanes", "u2")]),
        ("shape", "u8"),
        ("strides", "u8"),  # null: every tensor is contiguous
        ("byte_offset", "u8"),
    ]
)


def has_native_step(library: Library) -> bool:
    """Return whether a library can run a `NativeStep`, as those of earlier releases cannot."""
    return hasattr(library.symbols, SYMBOL_PREFIX + ENTRY)


class NativeStep:
    """Holds the memory for a span's values. `given` has its other arguments, whose memory must outlast it."""

    def __init__(self, span: Span, library: Library, given: Mapping[str, Placed], capacities: Lengths) -> None:
        offsets, size = plan_memory(span, capacities)
        self._memory = reserve((size,), "uint8")
        base = self._memory.ctypes.data
        placed = {name: Placed(base + offsets[name], x.shape, x.dtype) for name, x in span.values.items()} | dict(given)
        numbers: dict[Placed, int] = {}  # layers reuse the same buffers, so there are fewer tensors than arguments
        used = [numbers.setdefault(placed[name], len(numbers)) for call in span.calls for name in call.arguments]

        shapes = list(dict.fromkeys(x.shape for x in numbers))
        self._axes = [axis for shape in shapes for axis in shape]
        self._extents = np.zeros(len(self._axes), np.int64)
        self._lengths: Lengths | None = None  # that `_extents` is for
        shape_at = dict(
            zip(shapes, accumulate((8 * len(x) for x in shapes), initial=_address(self._extents)), strict=False)
        )
        types = {name: _dl_type(name) for name in {x.dtype for x in numbers}}
        tensors = [(x.address, (CPU, 0), len(x.shape), types[x.dtype], shape_at[x.shape], 0, 0) for x in numbers]
        self._tensors = np.array(tensors, DL_TENSOR)

        self._arguments = np.full((len(used), 2), DL_TENSOR_POINTER, np.uint64)
        self._arguments[:, 1] = _address(self._tensors) + DL_TENSOR.itemsize * np.array(used, np.uint64)
        kernels = {x.kernel: getattr(library.symbols, SYMBOL_PREFIX + x.kernel) for x in span.calls}
        counts = [len(call.arguments) for call in span.calls]
        starts = accumulate((self._arguments.strides[0] * count for count in counts), initial=_address(self._arguments))
        addresses = [ctypes.cast(kernels[call.kernel], ctypes.c_void_p).value for call in span.calls]
        self._calls = np.array(list(zip(addresses, starts, counts, strict=False)), np.uint64)
        self._call_list = (_address(self._calls), len(self._calls))
        self._run = library.module.get_function(ENTRY, True)

    def __call__(self, lengths: Lengths) -> None:
        """Call every kernel, for a step of these lengths."""
        if lengths != self._lengths:
            self._extents[:] = [lengths[axis] if isinstance(axis, str) else axis for axis in self._axes]
            self._lengths = lengths
        self._run(*self._call_list)


def _address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def _dl_type(name: str) -> tuple[int, int, int]:
    dtype = tvm_ffi.dtype(name)
    return dtype.type_code, dtype.bits, dtype.lanes
