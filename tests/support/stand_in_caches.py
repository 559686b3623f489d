"""A stand-in model's pools. Each place records the tokens that led to it, so that any wrong read shows."""

from types import SimpleNamespace

from precast.runtime.core.hybrid import make_cache_manager
from precast.runtime.executor.interface import StepInputs
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.manifest import Argument, table_starts_name

P = 4
MAX_CONTEXT = 4096


def window_pages(window, step_tokens):
    """The fewest that let any one request run."""
    return -(-(window + step_tokens) // P) + 2


class Caches:
    """A manager, and kernels that see only the arrays which an executor would hand them."""

    def __init__(self, pages, limits, *, prefix_cache=True, windows=(), spare_window_pages=0, slots=0):
        by_window = {x: min(pages, window_pages(x, limits.max_tokens) + spare_window_pages) for x in windows}
        self.size = CacheSize(pages, by_window, slots)
        self.manager = make_cache_manager(
            self.size, page_size=P, step_tokens=limits.max_tokens, prefix_cache=prefix_cache
        )
        names = ["tokens", "positions", *map(table_starts_name, [None, *windows])]
        names += ["state_reads", "state_writes"] if slots else []
        inputs = [Argument(name, "int32", ("num_tokens",)) for name in names]
        inputs.append(Argument("page_tables", "int32", ("num_table_entries",)))
        manifest = SimpleNamespace(inputs=inputs, windows=list(windows), max_context=MAX_CONTEXT, page_size=P)
        self._inputs = StepInputs(manifest, limits)
        self.keys = {window: {} for window in [None, *windows]}
        self.states = {0: b""}

    def run(self, step, histories):
        """Store a step's state, and check that each token reads its own history and nothing that was freed."""
        arrays = {name: self._inputs.arrays[name][:length].tolist() for name, length in self._inputs.fill(step).items()}
        owners = [number for number, segment in enumerate(step) for _ in segment.tokens]
        rows = [
            bytes(histories[owner][:position]) + bytes([token])
            for owner, position, token in zip(owners, arrays["positions"], arrays["tokens"], strict=True)
        ]
        for window, pool in zip(self.keys, self.manager.pools, strict=False):
            starts = arrays[table_starts_name(window)]
            assert len(set(starts)) == len(step)
            self._attend(window, pool, rows, starts, arrays["page_tables"])
        if self.size.slots:
            self._recur(rows, owners, arrays["state_reads"], arrays["state_writes"])

    def _attend(self, window, pool, rows, starts, tables):
        def place(start, position):
            page = tables[start + position // P]
            assert start + position // P >= 0 and page in pool._references
            return page, position % P

        keys = self.keys[window]
        for history, start in zip(rows, starts, strict=True):
            keys[place(start, len(history) - 1)] = history
        checked = {}
        for history, start in zip(rows, starts, strict=True):
            first = 0 if window is None else max(len(history) - 1 - window, 0)
            for position in range(max(first, checked.get(start, 0)), len(history)):
                assert keys[place(start, position)] == history[: position + 1]
            checked[start] = len(history)

    def _recur(self, rows, owners, reads, writes):
        written = [slot for slot in writes if slot >= 0]
        assert len(set(written)) == len(written) and all(1 <= slot <= self.size.slots for slot in written)
        for row, (history, read, write) in enumerate(zip(rows, reads, writes, strict=True)):
            is_first = row == 0 or owners[row - 1] != owners[row]
            is_last = row + 1 == len(rows) or owners[row + 1] != owners[row]
            assert (read >= 0) == is_first and (write >= 0 or not is_last)
            if is_first:
                state = self.states[read]
            state += history[-1:]
            assert state == history
            if write >= 0:
                assert {owners[i] for i, slot in enumerate(reads) if slot == write} <= (
                    {owners[row]} if is_last else set()
                )
                self.states[write] = state

    def check_counts(self):
        for pool in self.manager.pools:
            assert (
                pool.num_used + pool.num_free == pool.num_pages == len({*pool._references, *pool._idle, *pool._blank})
            )
        assert 0 <= self.manager.usage <= 1
