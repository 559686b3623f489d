"""The slots that hold recurrent layers' state, and snapshots of it for the prefix cache.

A state cannot be cut back as a list of pages can, so a sequence can be resumed only where a snapshot was taken. Nothing
is copied: a step writes the state to a slot of its own wherever it is to be kept, and the next step reads that slot and
writes another. Snapshots lie at the ends of pages, under those pages' keys, and so are kept apart by owner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from precast.runtime.core.kv_cache import StateManager
from precast.runtime.core.pages import PagePool
from precast.runtime.core.request import Request
from precast.runtime.plan.cache_size import MARGIN_PAGES, SNAPSHOTS_PER_SEQUENCE, max_snapshots

ZEROS = 0  # the slot that a sequence starts from


@dataclass(slots=True)
class _Held:
    """A request's slots. Between steps it has one to write to: `current`, or else the first in `spare`."""

    current: int  # has the state after the computed tokens
    spare: list[int]
    lasting: list[int]  # the positions whose snapshots stay: where its prompt ends, and where it parts from another
    is_writable: bool = False  # whether `current` is no snapshot
    writes: dict[int, int] = field(default_factory=dict)  # of the step that is running, by the tokens before them
    trailing: list[int] = field(default_factory=list)  # the positions of its last two other snapshots


class RecurrentManager(StateManager):
    """Gives each running request a slot, and each draft token one. The other slots keep snapshots.

    Besides the lasting snapshots, two trail each sequence. They serve it after preemption, and one stays near the end
    of its reply for the chat's next turn.
    """

    def __init__(self, num_slots: int, *, page_size: int, prefix_cache: bool) -> None:
        assert num_slots >= 2, "a request that resumes reads one slot and writes another"
        self.pool = PagePool(num_slots, first=ZEROS + 1)
        self._page_size = page_size
        self._prefix_cache = prefix_cache
        self._held: dict[Request, _Held] = {}
        self._trailing: set[bytes] = set()  # the snapshots that only the request which took them has wanted
        self._most_running = 0

    def find_hit_within(self, request: Request, limit: int) -> int:
        positions = range(limit - limit % self._page_size, 0, -self._page_size)
        return next((x for x in positions if self.pool.find(self._key(request, x)) is not None), 0)

    def can_allocate(self, request: Request, *, cached: int = 0, freeing: Sequence[Request] = ()) -> bool:
        if request in self._held or freeing:
            return True
        return self.pool.can_allocate(1, [self.pool[self._key(request, cached)]] if cached else [])

    def allocate(self, request: Request, *, cached: int = 0) -> None:
        if request in self._held:
            return
        current = ZEROS
        if cached:
            (current,) = self.pool.allocate(0, [self.pool[self._key(request, cached)]])
            self._trailing.discard(self._key(request, cached))
        prompt_end = (request.num_prompt_tokens // self._page_size - MARGIN_PAGES) * self._page_size
        lasting = [position for position in (request.num_shared_tokens, prompt_end) if position > 0]
        self._held[request] = _Held(current, self.pool.allocate(1), lasting)
        self._most_running = max(self._most_running, len(self._held))

    def reserve(self, request: Request, count: int) -> int:
        """Draft tokens take only blank slots: a snapshot saves far more work than one of them can."""
        held = self._held[request]
        room = len(held.spare) + held.is_writable - 1
        added = self.pool.allocate(min(count - room, self.pool.num_blank))
        held.spare += added
        return min(count, room + len(added))

    def roll_back(self, request: Request) -> None:
        held = self._held[request]
        needed = 0 if held.is_writable else 1
        self.pool.release([*held.writes.values(), *held.spare[needed:]])
        held.writes = {}
        del held.spare[needed:]

    def begin_step(self, request: Request, start: int, stop: int) -> tuple[int, dict[int, int]]:
        """Return the slot that a chunk reads, and those that it writes, by the number of tokens before each state."""
        held = self._held[request]
        read = held.current
        writes = {position: held.spare.pop(0) for position in range(len(request.tokens), stop)}  # to roll back to
        if self._prefix_cache and stop - start > 1:
            for position in (*held.lasting, stop - stop % self._page_size):
                wanted = start < position < stop and position not in writes
                if wanted and self.pool.num_free and not self._has_snapshot(request, position):
                    (writes[position],) = self.pool.allocate(1)
        writes[stop] = read if held.is_writable else held.spare.pop(0)
        if held.is_writable:
            held.current = ZEROS  # `writes` has the reference now
        held.writes = dict(sorted(writes.items()))
        return read, writes

    def publish(self, request: Request, start: int, stop: int) -> None:
        held = self._held[request]
        for position in [position for position in held.writes if position <= stop]:
            if held.current != ZEROS:
                self.pool.release([held.current])
            held.current = held.writes.pop(position)
            held.is_writable = True
            if self._prefix_cache and position % self._page_size == 0:
                self._take_snapshot(request, position, goes_on=position == stop)

    def free(self, request: Request) -> None:
        held = self._held[request]
        self.pool.release([slot for slot in (held.current, *held.spare, *held.writes.values()) if slot != ZEROS])
        if len(held.trailing) == 2:
            earlier, later = held.trailing
            self._drop_trailing(request, later if later - earlier <= MARGIN_PAGES * self._page_size else earlier)
        self._trailing.difference_update(self._key(request, position) for position in held.trailing)
        self._refresh(request)
        del self._held[request]

    def _take_snapshot(self, request: Request, position: int, *, goes_on: bool) -> None:
        """Publish the current slot. If the request `goes_on` from it, that takes another slot to write to."""
        held = self._held[request]
        if self._has_snapshot(request, position):
            return
        if len(held.trailing) == 2:
            self._drop_trailing(request, held.trailing.pop(0))
        self._refresh(request)
        if goes_on and not held.spare:
            if not self.pool.num_free:
                return
            held.spare = self.pool.allocate(1)
        self.pool.publish(held.current, key := self._key(request, position))
        held.is_writable = False
        if position not in held.lasting:
            held.trailing.append(position)
            self._trailing.add(key)

    def _has_snapshot(self, request: Request, position: int) -> bool:
        """Return whether a snapshot is there already. If so, two requests have wanted it, and it stays."""
        self._trailing.discard(key := self._key(request, position))
        return self.pool.find(key) is not None

    def _drop_trailing(self, request: Request, position: int) -> None:
        if (key := self._key(request, position)) in self._trailing:
            self._trailing.remove(key)
            if (slot := self.pool.find(key)) is not None:
                self.pool.forget(slot)

    def _refresh(self, request: Request) -> None:
        """Count a request's lasting snapshots as just used, and evict those beyond the prefix cache's share."""
        if self._prefix_cache:
            for position in self._held[request].lasting:
                self.pool.touch(self._key(request, position))
            share = self.pool.num_pages * SNAPSHOTS_PER_SEQUENCE // (1 + SNAPSHOTS_PER_SEQUENCE)
            self.pool.trim(min(max_snapshots(self._most_running), share))

    def _key(self, request: Request, position: int) -> bytes:
        return request.page_key(position // self._page_size - 1, self._page_size)
