"""The interface that every device's executor has, and the inputs that `step` takes."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from precast.runtime.executor.step import Step
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.manifest import ALIGNMENT, Manifest, table_starts_name
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.results import TokenLogprob
from precast.runtime.system.memory import reserve

Row = NDArray[np.float32] | int | TokenLogprob
"""A position's logits or, from a device that samples, the token that it chose."""

Activations = Mapping[str, NDArray[np.float32]]
"""What crosses a cut between layers: [tokens, features] for each value, by a name that every target shares."""


class Executor(Protocol):
    """One loaded target, with its weights and its pools of pages and slots. One thread at a time calls it."""

    cache_size: CacheSize
    limits: StepLimits

    def run(self, step: Step) -> Sequence[Row]:
        """Compute a step, and return the rows that its segments ask for, in order. The next step overwrites them."""

    def close(self) -> None:
        """End any threads and give back the memory."""


class QueuedStep(Protocol):
    """A step that a device has been given, and may not have run yet."""

    @property
    def is_sampled(self) -> bool:
        """Whether the device chooses a token for every row. Only then may a step that follows from it be queued."""

    def wait(self) -> Sequence[Row]:
        """Wait for the step, and return what `run` would."""


@runtime_checkable
class QueueingExecutor(Executor, Protocol):
    """An executor whose device runs one step while the host prepares the next."""

    samples: bool  # whether the device chooses tokens, as it does unless the plan is old or generates none
    vocab_size: int

    def queue(self, step: Step) -> QueuedStep:
        """Start a step. On one device, every step but the one before it must have been waited for."""


@runtime_checkable
class PipelinedExecutor(QueueingExecutor, Protocol):
    """An executor whose stages work at once. A step for each may be queued, and they are waited for in order."""

    num_stages: int


class Stage(Executor, Protocol):
    """An executor for a range of layers. The first stage reads tokens, and each other the activations before it."""

    def forward(self, step: Step, activations: Activations | None = None) -> Activations:
        """Compute these layers of a step, and return what the next stage needs."""

    def run(self, step: Step, activations: Activations | None = None) -> Sequence[Row]:
        """Compute the last layers of a step, and return its rows."""


class StepInputs:
    """The int32 arrays that a plan's `step` takes, at fixed places in one block of memory."""

    def __init__(self, manifest: Manifest, limits: StepLimits) -> None:
        self._window_inputs = list(map(table_starts_name, manifest.windows))
        table_entries = -(-manifest.max_context // manifest.page_size)
        for window in manifest.windows:  # its pages, and the most padding that `_append_window_tables` adds
            table_entries += (window + limits.max_tokens) // manifest.page_size + 2 + limits.max_sequences
        self._lengths = {x.name: str(x.shape[0]) for x in manifest.inputs}
        self.capacities = {
            "num_tokens": limits.max_tokens,
            "num_logits": limits.max_logits,
            "num_table_entries": limits.max_sequences * table_entries,
        }
        sizes = {name: self.capacities[length] for name, length in self._lengths.items()}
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

    def named_lengths(self, used: Mapping[str, int]) -> dict[str, int]:
        """Return `num_tokens` and `num_logits` of the step that `fill` gave this for. Page tables are passed whole."""
        named = {self._lengths[name]: length for name, length in used.items()}
        return named | {"num_table_entries": self.capacities["num_table_entries"]}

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
