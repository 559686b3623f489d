"""What runs a step, whatever the device, and the int32 inputs that `step` takes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from precast.runtime import native
from precast.runtime.errors import OptionError
from precast.runtime.manifest import LayoutInfo, Manifest, TensorType
from precast.runtime.scheduler import Chunk

Row = NDArray[np.float32] | int
"""A position's logits or, for a request that does not need them, maybe just its best token."""


class Executor(Protocol):
    """One loaded target, with its weights and its pool of KV pages. One thread at a time calls it."""

    num_pages: int

    def step(self, chunks: Sequence[Chunk]) -> Sequence[Row]:
        """Compute the chunks' tokens, and return the rows that they want, in order. The next step overwrites them."""

    def close(self) -> None:
        """End any threads and give back the memory."""


def count_pages(
    manifest: Manifest,
    layout: LayoutInfo,
    tokens: int | None,
    *,
    memory: int,
    draft: LayoutInfo | None,
    default_tokens: int,
    default_share: float,
) -> int:
    """Return the pages for `tokens`, or by default for as many of `default_tokens` as fit in a share of `memory`.

    A `draft` will be loaded into the same memory, with as many pages.
    """
    if draft:
        memory -= sum(tensor.nbytes for weight in draft.weights for tensor in weight.tensors)
    most = max(memory // (layout.page_bytes + (draft.page_bytes if draft else 0)), 1)
    pages = -(-(tokens or default_tokens) // manifest.page_size)
    if tokens and pages > most:
        raise OptionError(
            f"A KV cache of {tokens:,} tokens takes {pages * layout.page_bytes / 2**30:,.1f} GiB, and the free memory "
            f"holds {most * manifest.page_size:,}. Lower --kv-cache-tokens to that, or compile with --kv-dtype int8.",
            field="kv_cache_tokens",
        )
    return pages if tokens else max(min(pages, int(most * default_share)), 1)


class StepInputs:
    """Tokens, positions, table starts, page tables and wanted rows, at fixed places in one block of memory."""

    def __init__(self, manifest: Manifest) -> None:
        tokens, self._page_size = manifest.max_step_tokens, manifest.page_size
        tables = tokens * -(-manifest.max_context // manifest.page_size)
        self.memory = native.reserve(TensorType((4 * tokens + tables,), "int32"))
        *short, page_tables = np.split(self.memory, [tokens * i for i in range(1, 5)])  # the long one comes last
        self.arrays = [*short[:3], page_tables, short[3]]
        self.offsets = [array.ctypes.data - self.memory.ctypes.data for array in self.arrays]

    def fill(self, chunks: Sequence[Chunk], *, padding: int = 0, spare_page: int = 0) -> list[int]:
        """How much of each array is used. `padding` adds sequences of one token, which write to `spare_page`."""
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        page_tables: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            end = len(tokens) + chunk.stop - chunk.start
            tokens += chunk.request.tokens[chunk.start : chunk.stop]
            positions += range(chunk.start, chunk.stop)
            table_starts += [len(page_tables)] * (chunk.stop - chunk.start)
            page_tables += chunk.request.pages[: -(-chunk.stop // self._page_size)]
            wanted += range(end - chunk.num_wanted, end)
        wanted += range(len(tokens), len(tokens) + padding)
        table_starts += range(len(page_tables), len(page_tables) + padding)
        lists = (
            tokens + [0] * padding,
            positions + [0] * padding,
            table_starts,
            page_tables + [spare_page] * padding,
            wanted,
        )
        for array, values in zip(self.arrays, lists, strict=True):
            array[: len(values)] = values
        return [len(values) for values in lists]

    def used_memory(self, lengths: list[int]) -> NDArray[np.int32]:
        """The start of `memory` that holds all of a step."""
        return self.memory[: self.offsets[3] // 4 + lengths[3]]
