"""One forward pass, as plain data: an executor sees nothing else, and it can be sent to another process."""

from collections.abc import Sequence
from typing import NamedTuple


class Segment(NamedTuple):
    """Consecutive tokens of one sequence, and where that sequence's keys and values are."""

    start: int  # the position of the first token
    tokens: list[int]
    page_table: list[int]  # for every position up to the last token's
    num_logits: int  # how many of the last tokens get a row of logits
    needs_logits: bool = True  # or else only each row's best token, which a GPU can choose itself

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


Step = Sequence[Segment]
