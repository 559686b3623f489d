"""The memory that a plan's pools take, and the pools that fit in a given memory."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from precast.runtime.errors import OptionError
from precast.runtime.plan.cache_size import MARGIN_PAGES, SNAPSHOTS_PER_SEQUENCE, CacheSize
from precast.runtime.plan.manifest import LayoutInfo, Manifest, RecurrentState, TargetInfo, TensorType

CPU_CACHE_TOKENS = 32768
CPU_CACHE_SHARE = 0.5  # of the memory that the weights leave
GPU_CACHE_TOKENS = 1 << 24  # the host keeps a list of the pages, even of those that take no memory
GPU_CACHE_SHARE = 0.85  # the rest is for graphs, the driver and other programs
MAX_DRAFT_SEQUENCES = 16  # that a draft model's slots are sized for: drafting does not pay in a larger batch


@dataclass(frozen=True)
class CacheCosts:
    """The bytes of one entry of each pool, over all of its layers."""

    page_bytes: int
    window_page_bytes: Mapping[int, int]
    slot_bytes: int
    page_size: int
    max_tokens: int  # in a step
    max_sequences: int

    @classmethod
    def of(
        cls, manifest: Manifest, target: TargetInfo, *, is_draft: bool = False, only: Collection[int] | None = None
    ) -> "CacheCosts":
        """Describe a plan's pools. A draft model has one of pages, since it borrows the model's page tables.

        A range of layers has `only` some entries of the manifest's `state`.
        """
        layout = manifest.layouts[target.layout]
        windows = Counter(dict.fromkeys(() if is_draft else manifest.windows, 0))
        page_bytes = 0
        slot_bytes = 0
        for number in range(len(manifest.state)) if only is None else only:
            if isinstance(state := manifest.state[number], RecurrentState):
                slot_bytes += state.nbytes
            elif state.window is not None and state.window in windows:
                windows[state.window] += layout.pages[number].nbytes
            else:
                page_bytes += layout.pages[number].nbytes
        sequences = MAX_DRAFT_SEQUENCES if is_draft else target.limits.max_sequences
        return cls(page_bytes, windows, slot_bytes, manifest.page_size, target.limits.max_tokens, sequences)

    def size(self, pages: int, sequences: int) -> CacheSize:
        """Return pools for this many sequences that have `pages` between them."""
        windows = {window: min(pages, sequences * self._most_pages(window)) for window in self.window_page_bytes}
        return CacheSize(pages, windows, sequences * (1 + SNAPSHOTS_PER_SEQUENCE) if self.slot_bytes else 0)

    def kv_bytes(self, size: CacheSize) -> int:
        """Return the bytes of all the pages."""
        in_windows = sum(pages * self.window_page_bytes[window] for window, pages in size.window_pages.items())
        return size.pages * self.page_bytes + in_windows

    def nbytes(self, pages: int, sequences: int) -> int:
        """Return the bytes of the pools that `size` gives."""
        size = self.size(pages, sequences)
        return self.kv_bytes(size) + (1 + size.slots) * self.slot_bytes

    def fit(
        self,
        tokens: int | None,
        *,
        memory: int,
        draft: LayoutInfo | None,
        default_tokens: int,
        default_share: float,
        limit: int | None = None,
    ) -> CacheSize:
        """Return pools for `tokens`, or by default for as many of `default_tokens` as fit in a share of `memory`.

        A `draft` will be loaded into the same memory, with as many pages. The pools take at most `limit` bytes.
        """
        most = math.inf if limit is None else limit
        costs = self
        if draft:
            memory -= sum(tensor.nbytes for weight in draft.weights for tensor in weight.tensors)
            costs = replace(self, page_bytes=self.page_bytes + draft.page_bytes)
        pages = -(-(tokens or default_tokens) // self.page_size)
        if tokens:
            costs._require_room(tokens, memory)
            least = costs.nbytes(pages, 1)
            budget = min(least + default_share * max(memory - least, 0), most)
        else:
            budget = min(default_share * memory, most)
            # Where memory is short, the pools that grow with the sequences get up to half of it.
            sequences = costs._most_sequences(pages, costs.nbytes(pages, 0) + budget / 2)
            pages = _largest(pages, lambda count: costs.nbytes(count, min(sequences, count)), budget)
        return self.size(pages, costs._most_sequences(pages, budget))

    def _most_pages(self, window: int) -> int:
        """Return the most pages that a sequence holds: its window and a step's tokens, with both ends mid-page."""
        return -(-(window + self.max_tokens) // self.page_size) + MARGIN_PAGES + 1

    def _most_sequences(self, pages: int, budget: float) -> int:
        return _largest(min(pages, self.max_sequences), lambda count: self.nbytes(pages, count), budget)

    def _require_room(self, tokens: int, memory: int) -> None:
        pages = -(-tokens // self.page_size)
        if (fitting := _largest(pages, lambda count: self.nbytes(count, 1), memory)) < pages:
            raise OptionError(
                f"A KV cache of {tokens:,} tokens takes {self.nbytes(pages, 1) / 2**30:,.1f} GiB, and the free memory "
                f"holds {fitting * self.page_size:,}. Lower --kv-cache-tokens to that, "
                "or compile with --kv-dtype int8.",
                field="kv_cache_tokens",
            )


def default_cache_tokens(manifest: Manifest, target: TargetInfo) -> int:
    """Return the tokens that a KV cache gets room for, if none are asked for and memory allows."""
    if target.needs.gpu:
        return min(target.limits.max_sequences * manifest.max_context, GPU_CACHE_TOKENS)
    return max(CPU_CACHE_TOKENS, manifest.max_context)


def state_tensors(manifest: Manifest, layout: LayoutInfo, size: CacheSize, spare: int = 0) -> list[TensorType]:
    """Return the types of the state that `step` takes, with `spare` more entries at the end of each pool."""
    caches = zip(manifest.caches, layout.pages, strict=True)
    pages = [TensorType((size.num_pages(cache.window) + spare, *x.shape), x.dtype) for cache, x in caches]
    return pages + [TensorType((1 + size.slots + spare, *x.shape), x.dtype) for x in manifest.recurrent_states]


def _largest(most: int, cost: Callable[[int], int], budget: float) -> int:
    """Return the largest count up to `most` whose cost is within the budget, or 1 if none is."""
    return max(bisect_right(range(1, most + 1), budget, key=cost), 1)
