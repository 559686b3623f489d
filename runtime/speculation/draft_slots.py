"""The slots of a draft model that has recurrent layers."""

from precast.runtime.core.pages import PagePool
from precast.runtime.core.recurrent import ZEROS
from precast.runtime.core.request import Chunk, Request


class DraftSlots:
    """Keeps a request's state after its own tokens and after each draft token, until a step shows which one holds."""

    def __init__(self, num_slots: int) -> None:
        self.pool = PagePool(num_slots, first=ZEROS + 1)
        self._slots: dict[Request, dict[int, int]] = {}  # by the number of tokens before each state

    def begin_step(self, chunk: Chunk) -> tuple[int, int] | None:
        """Return the slot that a chunk reads and the one that it writes, or None if there is no room for it."""
        request = chunk.request
        if chunk.start == 0:
            self.free(request)  # it may have been preempted
        slots = self._slots.setdefault(request, {})
        read = slots[chunk.start] if chunk.start else ZEROS
        if 0 < chunk.start < len(request.tokens):  # nothing rolls back to here
            slots[chunk.stop] = slots.pop(chunk.start)
        elif self.pool.num_free:
            (slots[chunk.stop],) = self.pool.allocate(1)
        else:
            return None
        return read, slots[chunk.stop]

    def roll_back(self, request: Request) -> None:
        """Give back all of a request's states but the one that it goes on from."""
        slots = self._slots.get(request, {})
        self.pool.release(
            [slots.pop(position) for position in list(slots) if position != request.num_draft_computed_tokens]
        )

    def free(self, request: Request) -> None:
        """Give back all of a request's slots."""
        self.pool.release(list(self._slots.pop(request, {}).values()))
