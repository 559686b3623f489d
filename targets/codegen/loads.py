"""Load vectors of weights from the layouts in `layout/panels.py` and `layout/grouped.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from onnx_ir import DataType
from tvm import tirx

from precast.targets.codegen.tir import Buffer, Expr, bitcast, cast, lanes_of, let, load, splat
from precast.targets.layout.grouped import scale_row, step_row, steps_share_a_byte
from precast.targets.layout.rotated import code_offset, planes
from precast.targets.ops import MatrixOperand


@dataclass(frozen=True)
class Panel:
    """One panel of a packed matrix. A `column` counts outputs from the panel's first, and a `run` is a group's."""

    matrix: MatrixOperand
    tensors: list[Buffer]
    number: Expr
    lanes: int

    def floats(self, input: Expr, column: Expr) -> Expr:
        """Load the weights of one input as float32, for a format that is not quantized."""
        stored = load(self.tensors[0], self.number, input, column, lanes=self.lanes)
        if self.matrix.format.code_type == DataType.BFLOAT16:
            return bitcast("float32", cast("uint32", stored) << splat(16, self.lanes, "uint32"))
        return cast("float32", stored)

    def word(self, group: Expr, number: Expr, column: Expr) -> Expr:
        """Load one of a group's int32 words of codes."""
        return load(self.tensors[0], self.number, group, number, column, lanes=self.lanes)

    def codes(self, group: Expr, quad: int, column: Expr) -> Expr:
        """Load what is stored for a group's inputs `4 * quad` to `4 * quad + 3`, a byte each."""
        return gather_quad(lambda number: self.word(group, number, column), self.matrix.format.bits, quad)

    def scales(self, group: Expr, column: Expr, run: int = 0) -> Expr:
        """Load what a run's codes are multiplied by, as float32."""
        return self._level(group, column, run, is_min=False)

    def mins(self, group: Expr, column: Expr, run: int = 0) -> Expr:
        """Load what is taken from a run's weights, as float32, for a format that has mins."""
        return self._level(group, column, run, is_min=True)

    def zeros(self, group: Expr, column: Expr) -> Expr:
        """Load a group's zero points, for a format that has them."""
        pair = cast("int32", load(self.tensors[2], self.number, group // 2, column, lanes=self.lanes))
        return cast("float32", (pair >> self._ints(cast("int32", group % 2 * 4))) & self._ints(15))

    def weights(self, group: Expr, quad: int, byte: Expr, column: Expr) -> Expr:
        """Load the weights of a group's input `4 * quad + byte` as float32. `byte` is an int32."""
        format = self.matrix.format
        word = self.codes(group, quad, column)
        field = word >> self._ints(byte * 8)
        if not format.is_integer:
            code = e4m3_value(word, byte)
        elif format.codebook:
            code = cast("float32", codebook_value(format.codebook, let(field)))
        else:
            zero = self.zeros(group, column) if format.has_zeros else splat(float(code_offset(format)), self.lanes)
            code = cast("float32", cast("int8", field)) - zero
        run = 4 * quad // format.run
        scaled = code * self.scales(group, column, run)
        return scaled - self.mins(group, column, run) if format.has_mins else scaled

    def _level(self, group: Expr, column: Expr, run: int, *, is_min: bool) -> Expr:
        """Load a run's scales or mins, times their steps if the format has two levels."""
        format = self.matrix.format
        stored = load(self.tensors[1], self.number, scale_row(format, group) + int(is_min), column, lanes=self.lanes)
        if format.scale_type == DataType.FLOAT8E8M0:  # its least value, 2**-127, is flushed to zero
            return bitcast("float32", cast("int32", stored) << self._ints(23))
        if format.step_type is None:
            return cast("float32", stored)
        shared = steps_share_a_byte(format)
        row = step_row(format, group, run) + int(is_min and not shared)
        octets = load(self.tensors[-1], self.number, row, column, lanes=self.lanes)
        if format.step_type == DataType.FLOAT8E4M3FN:
            # Moved into a float16 it is 256 times too small, and a subnormal one is widened at full speed.
            moved = (cast("int32", bitcast("int8", octets)) << self._ints(7)) & self._ints(0xBFFF)
            steps = cast("float32", bitcast("float16", cast("uint16", moved))) * splat(256.0, self.lanes)
        elif shared:
            both = cast("int32", octets)
            steps = both >> self._ints(4) if is_min else both & self._ints(15)
        else:
            steps = cast("int32", bitcast("int8", octets))
        return cast("float32", steps) * cast("float32", stored)

    def _ints(self, value: Expr) -> Expr:
        return splat(value, self.lanes, "int32")


def gather_quad(word: Callable[[int], Expr], bits: int, quad: int) -> Expr:
    """Return a quad's four fields of `bits` bits, a byte each, from the words of its group's bit planes."""
    if bits == 8:
        return word(quad)
    fields = []
    for low, width in planes(bits):
        number, place = divmod(quad, 8 // width)
        moved = word(low + number)
        lanes = lanes_of(moved)
        if (shift := place * width - low) > 0:
            moved >>= splat(shift, lanes, "int32")
        elif shift:
            moved <<= splat(-shift, lanes, "int32")
        fields.append(moved & splat(((1 << width) - 1 << low) * 0x01010101, lanes, "int32"))
    return reduce(or_, fields)


def codebook_value(codebook: tuple[int, ...], index: Expr) -> Expr:
    """Return the entry that the low four bits of an int32 choose from up to 16, as a signed byte in an int32."""
    lanes = lanes_of(index)

    def ints(value: int) -> Expr:
        return splat((value + 2**31) % 2**32 - 2**31, lanes, "int32")

    if codebook[8:] == tuple(-code for code in codebook[:8]) and all(0 <= code < 16 for code in codebook[:8]):
        magnitudes = sum(code << 4 * i for i, code in enumerate(codebook[:8]))  # the index's top bit is a sign
        magnitude = (ints(magnitudes) >> ((index & ints(7)) << ints(2))) & ints(15)
        return magnitude * (ints(1) - ((index >> ints(2)) & ints(2)))
    table = bytes(code % 256 for code in codebook).ljust(16, b"\0")
    words = [ints(int.from_bytes(table[i : i + 4], "big")) for i in range(0, 16, 4)]
    is_odd, is_late = ((index & ints(bit)) > ints(0) for bit in (4, 8))
    word = tirx.Select(is_late, tirx.Select(is_odd, words[3], words[2]), tirx.Select(is_odd, words[1], words[0]))
    return (word << ((index & ints(3)) << ints(3))) >> ints(24)


def e4m3_value(word: Expr, byte: Expr) -> Expr:
    """Decode one of a word's four e4m3 codes: move its bits into a float32, and scale by the difference in bias."""
    lanes = lanes_of(word)
    on_top = word << splat(24 - 8 * byte, lanes, "int32")
    moved = (on_top >> splat(4, lanes, "int32")) & splat(0x87F00000 - 2**32, lanes, "int32")
    return bitcast("float32", moved) * splat(2.0**120, lanes)
