"""Load vectors of weights from the layout in `layout/panels.py`."""

from dataclasses import dataclass

from onnx_ir import DataType

from precast.quantize.formats import Packing
from precast.targets.codegen.tir import Buffer, Expr, bitcast, cast, lanes_of, load, splat
from precast.targets.ops import MatrixOperand


@dataclass(frozen=True)
class Panel:
    """One panel of a packed matrix. A `column` counts outputs from the panel's first."""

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
        """Load the codes of a group's inputs `4 * quad` to `4 * quad + 3`, or their indices, a byte each."""
        if self.matrix.format.packing is Packing.BYTES:
            return self.word(group, quad, column)
        word = self.word(group, quad // 2, column)
        return (word >> self._ints(4) if quad % 2 else word) & self._ints(0x0F0F0F0F)

    def scales(self, group: Expr, column: Expr) -> Expr:
        """Load a group's scales as float32."""
        stored = load(self.tensors[1], self.number, group, column, lanes=self.lanes)
        if self.matrix.format.scale_type == DataType.FLOAT8E8M0:  # its least value, 2**-127, is flushed to zero
            return bitcast("float32", cast("int32", stored) << self._ints(23))
        return cast("float32", stored)

    def zeros(self, group: Expr, column: Expr) -> Expr:
        """Load a group's zero points, for a format that has them."""
        pair = cast("int32", load(self.tensors[2], self.number, group // 2, column, lanes=self.lanes))
        return cast("float32", (pair >> self._ints(cast("int32", group % 2 * 4))) & self._ints(15))

    def _ints(self, value: Expr) -> Expr:
        return splat(value, self.lanes, "int32")


def codebook_value(codebook: tuple[int, ...], index: Expr) -> Expr:
    """Return the code that the low four bits of an int32 stand for. The top one of those bits is a sign."""
    lanes = lanes_of(index)

    def ints(value: int) -> Expr:
        return splat(value, lanes, "int32")

    assert codebook[8:] == tuple(-code for code in codebook[:8]) and max(codebook) < 16
    magnitudes = (sum(code << 4 * i for i, code in enumerate(codebook[:8])) + 2**31) % 2**32 - 2**31
    magnitude = (ints(magnitudes) >> ((index & ints(7)) << ints(2))) & ints(15)
    return magnitude * (ints(1) - ((index >> ints(2)) & ints(2)))


def e4m3_value(word: Expr, byte: Expr) -> Expr:
    """Decode one of a word's four e4m3 codes: move its bits into a float32, and scale by the difference in bias."""
    lanes = lanes_of(word)
    on_top = word << splat(24 - 8 * byte, lanes, "int32")
    moved = (on_top >> splat(4, lanes, "int32")) & splat(0x87F00000 - 2**32, lanes, "int32")
    return bitcast("float32", moved) * splat(2.0**120, lanes)
