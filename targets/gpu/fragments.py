"""How a vendor's matrix instruction spreads its operands over the lanes of a wave.

An instruction does `sums[x, y] += dot(left[x], right[y])` for `LEFT_ROWS` rows on the left and `lines` on the right.
Each lane has a line and a share:

    left    rows `line`, `line + lines` and so on: one part of each
    right   row `line`: the same part of it
    sums    [own row on the left, own column]: the lane's share of the right's rows

A dot product is the same in any order. So a kernel may choose which inputs make up a part, as long as both sides agree,
and it takes those that it can load at once. Nothing is ever transposed between lanes.
"""

from dataclasses import dataclass
from enum import Enum

from precast.targets.codegen.tir import Expr

LEFT_ROWS = 16
BANK_BYTES = 128  # all of shared memory's banks


class Element(Enum):
    """The type that a matrix instruction multiplies. Sums are int32 for `INT8`, and otherwise float32."""

    INT8 = "int8"
    FLOAT16 = "float16"
    FLOAT8 = "e4m3"


@dataclass(frozen=True)
class Fragments:
    """The layout of one family of matrix instructions."""

    lanes: int  # in a wave
    lines: int
    byte_words: int  # the 32-bit words in a part, for 8-bit elements
    half_words: int  # and for float16
    is_mirrored: bool = False  # whether a row is one part, which every lane of its line holds

    @property
    def shares(self) -> int:
        return self.lanes // self.lines

    @property
    def parts(self) -> int:
        return 1 if self.is_mirrored else self.shares

    @property
    def own_rows(self) -> int:
        return LEFT_ROWS // self.lines

    @property
    def own_columns(self) -> int:
        return self.lines // self.shares

    @property
    def own_sums(self) -> int:
        return self.own_rows * self.own_columns

    @property
    def share_distances(self) -> list[int]:
        """The distances for the shuffles that reduce a value over the lanes of a line."""
        return [(1 if self._shares_are_neighbours else self.lines) << i for i in range(self.shares.bit_length() - 1)]

    @property
    def _shares_are_neighbours(self) -> bool:
        return self.lines < LEFT_ROWS

    def words(self, element: Element) -> int:
        """Return the number of words in a part."""
        return self.half_words if element is Element.FLOAT16 else self.byte_words

    def line(self, thread: Expr) -> Expr:
        """Return the line of the thread with that number in its block."""
        return thread % self.lanes // self.shares if self._shares_are_neighbours else thread % self.lines

    def share(self, thread: Expr) -> Expr:
        """Return a thread's share of the sums."""
        return thread % self.shares if self._shares_are_neighbours else thread % self.lanes // self.lines

    def part(self, thread: Expr) -> Expr:
        """Return which part of its rows a thread holds."""
        return self.share(thread) % self.parts

    def column(self, share: Expr, own: Expr) -> Expr:
        """Return the row on the right that one of a lane's own columns belongs to."""
        return own * self.shares + share if self.is_mirrored else share * self.own_columns + own

    def owner(self, column: Expr) -> tuple[Expr, Expr]:
        """Undo `column`."""
        if self.is_mirrored:
            return column % self.shares, column // self.shares
        return column // self.own_columns, column % self.own_columns

    def padded(self, row_bytes: int, part_bytes: int) -> int:
        """Return a stride for rows in shared memory at which 16-byte loads of their parts meet in no bank."""
        if self._shares_are_neighbours and part_bytes == 16:
            return row_bytes + (BANK_BYTES // 2 - row_bytes) % BANK_BYTES
        return row_bytes + 16


MMA = Fragments(lanes=32, lines=8, byte_words=2, half_words=2)
"""NVIDIA's `mma.sync` of shapes m16n8k32 and m16n8k16. The left is its A."""

MFMA_CDNA2 = Fragments(lanes=64, lines=16, byte_words=1, half_words=2)
MFMA_CDNA3 = Fragments(lanes=64, lines=16, byte_words=2, half_words=2)
WMMA_RDNA3 = Fragments(lanes=32, lines=16, byte_words=4, half_words=8, is_mirrored=True)
"""AMD's instructions of 16 by 16 sums. The left is their B."""
