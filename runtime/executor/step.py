"""One forward pass, as plain data: an executor sees nothing else, and it can be sent to another process."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from precast.runtime.sampling.row_sampling import RowSampling

WindowTable = tuple[int, Sequence[int]]
"""The number along its sequence of the first page that a segment sees through a window, and its pages from there."""


class Segment(NamedTuple):
    """Consecutive tokens of one sequence, and where that sequence's state is."""

    start: int  # the position of the first token
    tokens: list[int]  # the last may be a `token_of_row`
    page_table: Sequence[int]  # for every position up to the last token's
    num_logits: int  # how many of the last tokens get a row of logits
    needs_logits: bool = True  # or else only each row's best token, which a GPU can choose itself
    window_tables: Sequence[WindowTable] = ()  # for each of the plan's windows; with none, they use `page_table`
    state_read: int = 0  # the slot that has the recurrent state before the first token
    state_writes: Mapping[int, int] | None = (
        None  # slots for that state, by how many of the sequence's tokens it follows
    )
    token_types: Sequence[int] = ()  # for an encoder. With none, all are 0
    samplings: Sequence[RowSampling] = ()  # for each row, if a device that can is to sample in place of giving logits
    adapter: int = 0  # which of the executor's LoRA adapters, counted from 1

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


Step = Sequence[Segment]


def token_of_row(row: int) -> int:
    """Return what stands for the token that the device chooses from a row of the step before, until it is known."""
    return -1 - row
