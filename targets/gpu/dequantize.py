"""Turn one output's group of packed weights into floats, in registers.

The layout puts 32 outputs side by side, so a warp that takes a panel reads whole lines. Integer-to-float conversion
is slow on GPUs, so a code is instead masked into the mantissa of a power of two, which is then subtracted.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from precast.quantize.formats import GROUP, Format, Packing
from precast.targets.codegen.loads import Panel, codebook_value, e4m3_value, gather_quad
from precast.targets.codegen.tir import Expr, bitcast, index, let, splat
from precast.targets.layout.panels import packing_of
from precast.targets.layout.rotated import code_offset, planes


@dataclass(frozen=True)
class Group:
    """One output's group of weights, where weight i is `code(i) * scale`. With no common scale, that is 1."""

    code: Callable[[int], Expr]
    scale: Expr


def load_group(panel: Panel, group: Expr, column: Expr) -> Group:
    """Load a group now, and leave the arithmetic to `code`. Past a float matrix's end, its last input repeats."""
    format = panel.matrix.format
    packing = packing_of(format)
    if packing is Packing.PLAIN:
        inputs = (tirx.min(group * GROUP + i, index(panel.matrix.inputs - 1)) for i in range(GROUP))
        return Group([let(panel.floats(input, column)) for input in inputs].__getitem__, splat(1.0, 1))
    words = [let(panel.word(group, i, column)) for i in range(format.bits)]
    runs = range(GROUP // format.run)
    scales = [let(panel.scales(group, column, run)) for run in runs]
    zero = let(panel.zeros(group, column)) if format.has_zeros else splat(float(code_offset(format)), 1)
    if len(runs) == 1 and not format.has_mins:
        return Group(lambda i: _code(format, words, i, zero), scales[0])
    mins = [let(panel.mins(group, column, run)) for run in runs if format.has_mins]

    def weight(i: int) -> Expr:
        scaled = _code(format, words, i, zero) * scales[i // format.run]
        return scaled - mins[i // format.run] if mins else scaled

    return Group(weight, splat(1.0, 1))


def _code(format: Format, words: list[Expr], i: int, zero: Expr) -> Expr:
    """Return the code of a group's input `i` as an exact float32, given what a stored zero is."""
    quad, byte = divmod(i, 4)
    if not format.is_integer:
        return e4m3_value(words[quad], byte)
    if format.bits == 8:
        return _field(words[quad] ^ splat(0x80808080 - 2**32, 1, "int32"), 8 * byte, 8, splat(128.0, 1))
    if len(planes(format.bits)) > 1:
        return _field(gather_quad(words.__getitem__, format.bits, quad), 8 * byte, format.bits, zero)
    number, place = divmod(quad, 8 // format.bits)
    position = 8 * byte + place * format.bits
    if not format.codebook:
        return _field(words[number], position, format.bits, zero)
    # Adding a small integer to the bits of 1.5 * 2**23 adds it to the value.
    integer = codebook_value(format.codebook, let(words[number] >> position))
    return bitcast("float32", integer + 0x4B400000) - splat(1.5 * 2**23, 1)


def _field(word: Expr, position: int, bits: int, zero: Expr) -> Expr:
    """Return the unsigned field of `bits` bits at bit `position`, minus `zero`, as an exact float32."""
    if position >= 16:
        word = word >> 16
        position -= 16
    exponent = 23 - position  # at which the mantissa's bit `position` is worth one
    mask = ((1 << bits) - 1) << position
    biased = bitcast("float32", (word & mask) | ((127 + exponent) << 23))
    return biased - (zero + splat(2.0**exponent, 1))
