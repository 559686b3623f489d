"""The interface that every device's executor has, and the inputs that `step` takes."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from precast.runtime.executor.step import Step
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.manifest import ALIGNMENT, Manifest, table_starts_name
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.system.memory import reserve

Row = NDArray[np.float32] | int
"""A position's logits or, for a request that does not need them, maybe just its best token."""


class Executor(Protocol):
    """One loaded target, with its weights and its pools of pages and slots. One thread at a time calls it."""

    cache_size: CacheSize

    def run(self, step: Step) -> Sequence[Row]:
        """Compute a step, and return the rows that its segments ask for, in order. The next step overwrites them."""

    def close(self) -> None:
        """End any threads and give back the memory."""


class StepInputs:
    """The int32 arrays that a plan's `step` takes, at fixed places in one block of memory."""

    def __init__(self, manifest: Manifest, limits: StepLimits) -> None:
        self._window_inputs = list(map(table_starts_name, manifest.windows))
        table_entries = -(-manifest.max_context // manifest.page_size)
        for window in manifest.windows:  # its pages, and the most padding that `_append_window_tables` adds
            table_entries += (window + limits.max_tokens) // manifest.page_size + 2 + limits.max_sequences
        capacities = {
            "num_tokens": limits.max_tokens,
            "num_logits": limits.max_logits,
            "num_table_entries": limits.max_sequences * table_entries,
        }
        sizes = {x.name: capacities[str(x.shape[0])] for x in manifest.inputs}
        offsets = {}
        end = 0
        for name in sorted(sizes, key=lambda name: name == "page_tables"):  # last, since most of it goes unused
            offsets[name] = end
            end += sizes[name] + -sizes[name] % (ALIGNMENT // 4)
        self.memory = reserve((end,), "int32")
        self.arrays = {name: self.memory[offsets[name] :][:size] for name, size in sizes.items()}  # in `step`'s order
        self._views = {name: x.data for name, x in self.arrays.items()}  # quicker than NumPy to fill
        self.byte_offsets = {name: 4 * offset for name, offset in offsets.items()}

    def fill(self, step: Step) -> dict[str, int]:
        """Write a step into the arrays, and return how much of each it uses."""
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        page_tables = array("i")
        logits_indices: list[int] = []
        for start, new_tokens, page_table, num_logits, *_ in step:
            tokens += new_tokens
            positions += range(start, start + len(new_tokens))
            table_starts += [len(page_tables)] * len(new_tokens)
            page_tables.extend(page_table)
            logits_indices += range(len(tokens) - num_logits, len(tokens))
        lists: dict[str, Sequence[int]] = {
            "tokens": tokens,
            "positions": positions,
            "table_starts": table_starts,
            "page_tables": page_tables,
            "logits_indices": logits_indices,
        }
        for i, name in enumerate(self._window_inputs):
            lists[name] = _append_window_tables(step, i, page_tables) if step[0].window_tables else table_starts
        if "state_reads" in self.arrays:
            lists["state_reads"], lists["state_writes"] = _state_slots(step, len(tokens))
        if "lengths" in self.arrays:
            lists["lengths"], lists["token_types"] = _whole_texts(step)
        lengths = {}
        for name, view in self._views.items():
            lengths[name] = length = len(lists[name])
            view[:length] = array("i", lists[name])
        return lengths

    def used_memory(self, lengths: dict[str, int]) -> NDArray[np.int32]:
        """Return the start of `memory`, as far as it holds a step."""
        return self.memory[: self.byte_offsets["page_tables"] // 4 + lengths["page_tables"]]


def _append_window_tables(step: Step, window: int, page_tables: "array[int]") -> list[int]:
    """Append the pages that each segment sees through a window, and return where each token's table starts.

    A table starts where its sequence's first page would be, which may be before the array: no kernel looks behind the
    window. Kernels also tell sequences apart by these starts, so padding keeps them distinct.
    """
    starts: list[int] = []
    taken = set()
    for segment in step:
        first, pages = segment.window_tables[window]
        while (start := len(page_tables) - first) in taken:
            page_tables.append(0)
        taken.add(start)
        starts += [start] * len(segment.tokens)
        page_tables.extend(pages)
    return starts


def _whole_texts(step: Step) -> tuple[list[int], list[int]]:
    """Return the length of each token's text and each token's type, for a plan whose segments are whole texts."""
    lengths: list[int] = []
    types: list[int] = []
    for segment in step:
        lengths += [len(segment.tokens)] * len(segment.tokens)
        types += segment.token_types or [0] * len(segment.tokens)
    return lengths, types


def _state_slots(step: Step, num_tokens: int) -> tuple[list[int], list[int]]:
    """Return the slot that each token reads its recurrent state from, and the one that it writes. -1 is none."""
    reads = [-1] * num_tokens
    writes = [-1] * num_tokens
    row = 0
    for segment in step:
        assert segment.state_writes, "a segment's last token stores its state"
        reads[row] = segment.state_read
        for position, slot in segment.state_writes.items():
            writes[row + position - 1 - segment.start] = slot
        row += len(segment.tokens)
    return reads, writes
