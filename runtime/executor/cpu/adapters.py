"""Hand a step's adapters to a CPU library. The structures are those of `targets/cpu/adapters.c`."""

import ctypes
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_float, c_int32, c_void_p

from precast.runtime.executor.native import Library
from precast.runtime.executor.step import Step
from precast.runtime.lora.adapter import Adapter
from precast.runtime.lora.packing import LANES, TILE_ROWS, TILE_SIZE, pack_adapters, tile_rows
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import TargetInfo
from precast.runtime.system.memory import reserve


class _Call(ctypes.Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("norm", c_void_p),
        ("entries", c_void_p),
        ("inputs", c_int32),
        ("matrices", c_int32),
        ("blocks", c_int32),
        ("epsilon", c_float),
    )


class _Rows(ctypes.Structure):
    _fields_ = (("tiles", c_void_p), ("num_tiles", c_int32), ("count", c_int32))


class _Adapters(ctypes.Structure):
    _fields_ = (
        ("codes", c_void_p),
        ("scales", c_void_p),
        ("shrunk", c_void_p),
        ("calls", c_void_p),
        ("num_calls", c_int32),
        ("tokens", _Rows),
        ("logits", _Rows),
        ("current", c_void_p * 3),
    )


class CpuAdapters:
    """Holds the adapters' factors for the matrices among `weights`, which has each tensor's address by its place."""

    def __init__(
        self, plan: Plan, target: TargetInfo, library: Library, adapters: Sequence[Adapter], weights: Mapping[int, int]
    ) -> None:
        self._attach = library.symbols.precast_adapters_attach
        self._packed = packed = pack_adapters(plan, plan.manifest.layouts[target.layout], adapters, weights)
        self._calls = (_Call * len(packed.calls))()
        for number, call in enumerate(packed.calls):
            norm = None if call.norm is None else weights[call.norm]
            entries = packed.entries[call.first_entry :].ctypes.data
            sizes = call.matmul.inputs, len(call.matmul.matrices), call.blocks
            self._calls[number] = _Call(weights[call.tensor], norm, entries, *sizes, call.matmul.epsilon)
        blocks = max((len(call.matmul.matrices) * call.blocks for call in packed.calls), default=0)
        self._shrunk = reserve((target.limits.max_tokens, blocks, TILE_ROWS, LANES), "float32")
        arrays = (x.ctypes.data for x in (packed.codes, packed.scales, self._shrunk))
        self._shared = _Adapters(*arrays, ctypes.addressof(self._calls), len(self._calls))

    @contextmanager
    def applying(self, step: Step) -> Iterator[None]:
        """Have the matmuls that this thread calls within the block apply the adapters that a step's segments name."""
        kept = []
        for name, counts in (("tokens", [len(x.tokens) for x in step]), ("logits", [x.num_logits for x in step])):
            kept.append(tiles := array("i", tile_rows(zip((x.adapter for x in step), counts, strict=True))))
            setattr(self._shared, name, _Rows(tiles.buffer_info()[0], len(tiles) // TILE_SIZE, sum(counts)))
        self._attach(ctypes.byref(self._shared) if kept[0] else None)
        try:
            yield
        finally:
            self._attach(None)
