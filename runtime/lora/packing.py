"""Lay adapters out for the kernels (`adapters` in `targets/cpu` and `gpu`), and group a step's rows by their adapter.

A line is 16 codes, one for each lane of a vector, so that no sum crosses lanes. Each matrix of each adapter has:

    A         [rank / 16, input, 16 ranks]       the rank filled with zeros
    B         [output / 16, rank, 16 outputs]    straight after A; the outputs filled to whole panels
    scales    [rank], filled likewise
    an entry  its rank, which is 0 if it is not adapted; its first line; its first scale; and its first divisor, or 0

A matrix whose kernel goes on to scale each output has those scales as divisors, so that B's product ends up unscaled.
They follow all the others in `scales`, filled with ones to whole panels.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from precast.runtime.lora.adapter import Adapter, Factors
from precast.runtime.lora.fit import factors_by_key, module_key
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo
from precast.runtime.plan.modules import Matmul, ModuleRows, read_matmuls
from precast.runtime.system.memory import map_huge

LANES = 16
PANEL = 32
TILE_ROWS = 4  # that share one reading of an adapter's factors
TILE_SIZE = 2 + TILE_ROWS
ENTRY_SIZE = 4


@dataclass(frozen=True)
class AdaptedCall:
    """A matmul that some adapter has factors for. Tensors go by their places in the weights of `step`."""

    matmul: Matmul
    tensor: int  # the first of its first matrix, by which the call is known
    norm: int | None
    first_entry: int  # of its [adapter, matrix]
    blocks: int  # of 16 ranks, in the widest of those


@dataclass(frozen=True)
class PackedAdapters:
    """All that a device needs of some adapters."""

    calls: Sequence[AdaptedCall]
    codes: NDArray[np.int16]  # [lines, 16]
    scales: NDArray[np.float32]
    entries: NDArray[np.int32]  # [entries, ENTRY_SIZE]


def pack_adapters(plan: Plan, layout: LayoutInfo, adapters: Sequence[Adapter], held: Container[int]) -> PackedAdapters:
    """Pack the factors of the matmuls whose tensors a device holds. The adapters must fit the plan."""
    first_tensors = list(accumulate((len(weight.tensors) for weight in layout.weights), initial=0))
    by_key = list(map(factors_by_key, adapters))
    calls = []
    parts: list[tuple[Factors, ModuleRows] | None] = []
    for matmul in read_matmuls(plan):
        own = [
            (factors[module_key(rows.name)], rows) if rows and module_key(rows.name) in factors else None
            for factors in by_key
            for rows in matmul.modules
        ]
        tensor = first_tensors[matmul.matrices[0]]
        if any(own) and tensor in held:
            norm = None if matmul.norm is None else first_tensors[matmul.norm]
            blocks = max(_count_blocks(factors) for factors, _ in filter(None, own))
            calls.append(AdaptedCall(matmul, tensor, norm, len(parts), blocks))
            parts += own
    lines = list(accumulate((_count_lines(*part) if part else 0 for part in parts), initial=0))
    ranks = list(accumulate((_count_blocks(part[0]) * LANES if part else 0 for part in parts), initial=0))
    codes: NDArray[np.int16] = np.ndarray((lines[-1], LANES), np.int16, map_huge(max(lines[-1], 1) * 2 * LANES))
    scales = np.zeros(ranks[-1], np.float32)
    divisors = _read_divisors(plan, layout, {rows.output_scales for _, rows in filter(None, parts)})
    starts = dict(zip(divisors, accumulate(map(len, divisors.values()), initial=len(scales)), strict=False))
    entries = np.zeros((len(parts), ENTRY_SIZE), np.int32)
    for number, part in enumerate(parts):
        if part:
            rank = len(part[0].scales)
            entries[number] = rank, lines[number], ranks[number], starts.get(part[1].output_scales or "", 0)
            codes[lines[number] : lines[number + 1]] = _as_lines(*part)
            scales[ranks[number] :][:rank] = part[0].scales
    return PackedAdapters(calls, codes, np.concatenate([scales, *divisors.values()]), entries)


def tile_rows(segments: Iterable[tuple[int, int]]) -> list[int]:
    """Group the rows of some segments, each an adapter's number from 1 (or 0 for none) and a count of rows.

    Return tiles end to end. Each is its adapter's index, its count, and its rows, with the last repeated to fill it.
    """
    by_adapter: dict[int, list[int]] = {}
    start = 0
    for adapter, count in segments:
        if adapter:
            by_adapter.setdefault(adapter - 1, []).extend(range(start, start + count))
        start += count
    tiles = []
    for adapter, rows in by_adapter.items():
        for first in range(0, len(rows), TILE_ROWS):
            own = rows[first : first + TILE_ROWS]
            tiles += [adapter, len(own), *own, *own[-1:] * (TILE_ROWS - len(own))]
    return tiles


def _read_divisors(plan: Plan, layout: LayoutInfo, names: Container[str | None]) -> dict[str, NDArray[np.float32]]:
    tensors = {name: weight.tensors[0] for weight in layout.weights for name in weight.initializers if name in names}
    stored = plan.map(layout.file) if tensors else b""
    return {
        name: np.pad(
            np.frombuffer(stored, np.float32, x.shape[0], x.offset), (0, -x.shape[0] % PANEL), constant_values=1
        )
        for name, x in tensors.items()
    }


def _count_blocks(factors: Factors) -> int:
    return -(-len(factors.scales) // LANES)


def _count_lines(factors: Factors, rows: ModuleRows) -> int:
    rank, inputs = map(int, factors.a.shape)
    return _count_blocks(factors) * inputs + (rows.count + -rows.count % PANEL) // LANES * rank


def _as_lines(factors: Factors, rows: ModuleRows) -> NDArray[np.int16]:
    rank, inputs = factors.a.shape
    a = np.pad(factors.a, ((0, -rank % LANES), (0, 0))).reshape(-1, LANES, inputs).swapaxes(1, 2)
    kept = [factors.b[:, start:stop] for start, stop in rows.runs]
    b = np.hstack([*kept, np.zeros((rank, -rows.count % PANEL), np.int16)]).reshape(rank, -1, LANES).swapaxes(0, 1)
    return np.concatenate([a.reshape(-1, LANES), b.reshape(-1, LANES)])
