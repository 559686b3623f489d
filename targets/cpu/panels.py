"""Read vectors of weights out of the layout in `layout.py`."""

from dataclasses import dataclass

from tvm import tirx

from precast.targets.cpu.layout import PANEL, WORDS_PER_GROUP
from precast.targets.cpu.vector import CACHE_LINE, prefetch
from precast.targets.ops import Matrix
from precast.targets.tir import FP8_AS_HALF_SCALE, Buffer, Expr, bitcast, cast, fp8_as_half, index, load, splat

WORDS_PER_LINE = CACHE_LINE // 4


@dataclass(frozen=True)
class Panel:
    """One panel of a packed matrix. A `column` counts outputs from the panel's first."""

    matrix: Matrix
    tensors: list[Buffer]
    number: Expr
    lanes: int

    def floats(self, input: Expr, column: Expr) -> Expr:
        """The weights of one input, for a float format. For fp8 they are yet to be scaled, by `fp8_scales`."""
        stored = load(self.tensors[0], self.number, input, column, lanes=self.lanes)
        if self.matrix.format == "bfloat16":
            return bitcast("float32", cast("uint32", stored) << splat(16, self.lanes, "uint32"))
        if self.matrix.format == "fp8":
            return cast("float32", fp8_as_half(stored))
        return cast("float32", stored)

    def fp8_scales(self, group: Expr, column: Expr) -> Expr:
        """What `floats` must be multiplied by."""
        return self.scales(group, column) * splat(FP8_AS_HALF_SCALE, self.lanes)

    def codes(self, group: Expr, quad: int, column: Expr) -> Expr:
        """The codes of a group's inputs `4 * quad` to `4 * quad + 3`, a byte each."""
        if self.matrix.format == "int8":
            return load(self.tensors[0], self.number, group, quad, column, lanes=self.lanes)
        word = load(self.tensors[0], self.number, group, quad // 2, column, lanes=self.lanes)
        return (word >> self._ints(4) if quad % 2 else word) & self._ints(0x0F0F0F0F)

    def scales(self, group: Expr, column: Expr) -> Expr:
        """A group's scales."""
        return cast("float32", load(self.tensors[1], self.number, group, column, lanes=self.lanes))

    def zeros(self, group: Expr, column: Expr) -> Expr:
        """A group's zero points, for int4."""
        pair = cast("int32", load(self.tensors[2], self.number, group // 2, column, lanes=self.lanes))
        return cast("float32", (pair >> self._ints(cast("int32", group % 2 * 4))) & self._ints(15))

    @property
    def lines_per_group(self) -> int:
        """Cache lines of codes."""
        return WORDS_PER_GROUP[self.matrix.format] * PANEL // WORDS_PER_LINE

    def prefetch_codes(self, line: Expr) -> None:
        """Ask for a line of codes, counted from the panel's start and on into the panels after it."""
        prefetch(self.tensors[0], self.number, 0, 0, line * WORDS_PER_LINE)

    def prefetch_scales(self, group: Expr) -> None:
        """Ask for a group's scales and zero points, counted likewise."""
        prefetch(self.tensors[1], self.number, group, 0)
        if self.matrix.format == "int4":
            prefetch(self.tensors[2], self.number, tirx.truncdiv(group, index(2)), 0)

    def _ints(self, value: Expr) -> Expr:
        return splat(value, self.lanes, "int32")
