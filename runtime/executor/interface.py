"""The interface that every device's executor has, the size of its KV cache, and the inputs that `step` takes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import OptionError
from precast.runtime.executor.step import Step
from precast.runtime.plan.manifest import ALIGNMENT, LayoutInfo, Manifest
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.system.memory import reserve

Row = NDArray[np.float32] | int
"""A position's logits or, for a request that does not need them, maybe just its best token."""


class Executor(Protocol):
    """One loaded target, with its weights and its pool of KV pages. One thread at a time calls it."""

    num_pages: int

    def run(self, step: Step) -> Sequence[Row]:
        """Compute a step, and return the rows that its segments ask for, in order. The next step overwrites them."""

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
    max_pages = max(memory // (layout.page_bytes + (draft.page_bytes if draft else 0)), 1)
    pages = -(-(tokens or default_tokens) // manifest.page_size)
    if tokens and pages > max_pages:
        raise OptionError(
            f"A KV cache of {tokens:,} tokens takes {pages * layout.page_bytes / 2**30:,.1f} GiB, and the free memory "
            f"holds {max_pages * manifest.page_size:,}. Lower --kv-cache-tokens to that, "
            "or compile with --kv-dtype int8.",
            field="kv_cache_tokens",
        )
    return pages if tokens else max(min(pages, int(max_pages * default_share)), 1)


class StepInputs:
    """The int32 arrays that a plan's `step` takes, at fixed places in one block of memory."""

    def __init__(self, manifest: Manifest, limits: StepLimits) -> None:
        capacities = {
            "num_tokens": limits.max_tokens,
            "num_logits": limits.max_logits,
            "num_table_entries": limits.max_sequences * -(-manifest.max_context // manifest.page_size),
        }
        sizes = {x.name: capacities[str(x.shape[0])] for x in manifest.inputs}
        offsets = {}
        end = 0
        for name in sorted(sizes, key=lambda name: name == "page_tables"):  # last, since most of it goes unused
            offsets[name] = end
            end += sizes[name] + -sizes[name] % (ALIGNMENT // 4)
        self.memory = reserve((end,), "int32")
        self.arrays = {name: self.memory[offsets[name] :][:size] for name, size in sizes.items()}  # in `step`'s order
        self.byte_offsets = {name: 4 * offset for name, offset in offsets.items()}

    def fill(self, step: Step) -> dict[str, int]:
        """Write a step into the arrays, and return how much of each it uses."""
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        page_tables: list[int] = []
        logits_indices: list[int] = []
        for start, new_tokens, page_table, num_logits, _ in step:
            tokens += new_tokens
            positions += range(start, start + len(new_tokens))
            table_starts += [len(page_tables)] * len(new_tokens)
            page_tables += page_table
            logits_indices += range(len(tokens) - num_logits, len(tokens))
        lists = {
            "tokens": tokens,
            "positions": positions,
            "table_starts": table_starts,
            "page_tables": page_tables,
            "logits_indices": logits_indices,
        }
        lengths = {}
        for name, array in self.arrays.items():
            lengths[name] = length = len(lists[name])
            array[:length] = lists[name]
        return lengths

    def used_memory(self, lengths: dict[str, int]) -> NDArray[np.int32]:
        """Return the start of `memory`, as far as it holds a step."""
        return self.memory[: self.byte_offsets["page_tables"] // 4 + lengths["page_tables"]]
