"""Keep each running sequence's page tables on the GPU, and send only the entries that a step changes.

    tables   [pools, rows, pages in the longest context]: full attention's, and then each window's
    padding  [pools, rows]: the spare page of each pool, for the segments that fill a step up to a graph's size

A step does not name its sequences. Each finds its row by the page that its last segment ended in, and the row's
entries are then compared with the segment's, so that a wrong guess costs only a copy.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from precast.runtime.executor.gpu.device import Device, Staging
from precast.runtime.executor.step import Step, WindowTable
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.manifest import Manifest, table_starts_name


@dataclass(slots=True)
class _Row:
    """One sequence's place, and what the device holds there for each pool."""

    number: int
    tables: list[tuple[int, "array[int]"]]


class PageTables:
    """The `page_tables` input, for steps of up to `rows` sequences."""

    def __init__(self, device: Device, manifest: Manifest, rows: int) -> None:
        self._device = device
        self._windows = [None, *manifest.windows]
        self._page_size = manifest.page_size
        self._rows = rows
        self.width = -(-manifest.max_context // manifest.page_size)
        self._padding_start = len(self._windows) * rows * self.width
        self.size = self._padding_start + len(self._windows) * rows
        self.address = device.allocate(4 * self.size)
        self._free = [_Row(number, [(0, array("i"))] * len(self._windows)) for number in range(rows)]
        self._by_last_page: OrderedDict[int, _Row] = OrderedDict()  # least recently used first

    def set_padding(self, size: CacheSize) -> None:
        """Point the padding at the page that follows the last of each pool."""
        spare = np.repeat([size.num_pages(window) for window in self._windows], self._rows).astype(np.int32)
        self._device.upload(self.address + 4 * self._padding_start, spare)
        self._device.wait()

    def place(self, step: Step, num_padding: int, staging: Staging) -> dict[str, list[int]]:
        """Queue the changes, and return each input of table starts, with an entry for each segment and its padding."""
        rows = self._find_rows(step)
        starts: dict[str, list[int]] = {}
        for pool, window in enumerate(self._windows):
            if pool and not step[0].window_tables:  # such as a draft model's, which has one pool
                starts[table_starts_name(window)] = starts[table_starts_name(None)]
                continue
            own = [(pool * self._rows + row.number) * self.width for row in rows]
            for segment, row, start in zip(step, rows, own, strict=True):
                table = segment.window_tables[pool - 1] if pool else (0, segment.page_table)
                if table != row.tables[pool]:
                    row.tables[pool] = self._update(start, row.tables[pool], table, staging)
            padding = self._padding_start + pool * self._rows
            starts[table_starts_name(window)] = [*own, *range(padding, padding + num_padding)]
        return starts

    def _find_rows(self, step: Step) -> list[_Row]:
        known = self._by_last_page
        found = [known.pop(x.page_table[max(x.start - 1, 0) // self._page_size], None) for x in step]
        rows = [row or (self._free.pop() if self._free else known.popitem(last=False)[1]) for row in found]
        for segment, row in zip(step, rows, strict=True):
            if stale := known.pop(segment.page_table[-1], None):
                self._free.append(stale)
            known[segment.page_table[-1]] = row
        return rows

    def _update(
        self, start: int, held: tuple[int, "array[int]"], table: WindowTable, staging: Staging
    ) -> tuple[int, "array[int]"]:
        """Send what the device lacks of a table, and return a copy of the table."""
        first = table[0]
        pages = array("i", table[1])
        kept = held[1][first - held[0] :][: len(pages)] if first >= held[0] else pages[:0]
        same = len(kept) if kept == pages[: len(kept)] else 0
        if same < len(pages):
            staging.upload(self.address + 4 * (start + first + same), pages[same:].tobytes())
        return first, pages
