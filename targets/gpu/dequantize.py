"""Turn one output's group of packed weights into floats, in registers.

The layout puts 32 outputs side by side, so a warp that takes a panel reads whole lines. Integer-to-float conversion
is slow on GPUs, so a code is instead masked into the mantissa of a power of two, which is then subtracted.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from precast.quantize.formats import GROUP, Packing
from precast.targets.codegen.loads import Panel, codebook_value, e4m3_value
from precast.targets.codegen.tir import Expr, bitcast, index, let, splat
from precast.targets.gpu.rotated import unrotated_group
from precast.targets.layout.panels import WORDS_PER_GROUP, packing_of


@dataclass(frozen=True)
class Group:
    """One output's group of weights, where weight i is `code(i) * scale`."""

    code: Callable[[int], Expr]
    scale: Expr


def load_group(panel: Panel, group: Expr, column: Expr) -> Group:
    """Load a group now, and leave the arithmetic to `code`. Past a float matrix's end, its last input repeats."""
    format = panel.matrix.format
    packing = packing_of(format)
    if format.is_rotated:
        values, scale = unrotated_group(panel, group, column)
        return Group(values.__getitem__, scale)
    if packing is Packing.PLAIN:
        inputs = (tirx.min(group * GROUP + i, index(panel.matrix.inputs - 1)) for i in range(GROUP))
        return Group([let(panel.floats(input, column)) for input in inputs].__getitem__, splat(1.0, 1))
    words = [let(panel.word(group, i, column)) for i in range(WORDS_PER_GROUP[packing])]
    scale = let(panel.scales(group, column))
    if not format.is_integer:
        return Group(lambda i: e4m3_value(words[i // 4], i % 4), scale)
    if packing is Packing.BYTES:
        sign_bits = splat(0x80808080 - 2**32, 1, "int32")
        return Group(lambda i: _field(words[i // 4] ^ sign_bits, 8 * (i % 4), 8, splat(128.0, 1)), scale)
    if format.codebook:
        # Adding a small integer to the bits of 1.5 * 2**23 adds it to the value.
        def code(i: int) -> Expr:
            integer = codebook_value(format.codebook, let(words[i // 8] >> 8 * (i % 4) + i % 8 // 4 * 4))
            return bitcast("float32", integer + 0x4B400000) - splat(1.5 * 2**23, 1)

        return Group(code, scale)
    zero = let(panel.zeros(group, column))
    return Group(lambda i: _field(words[i // 8], 8 * (i % 4) + i % 8 // 4 * 4, 4, zero), scale)


def _field(word: Expr, position: int, bits: int, zero: Expr) -> Expr:
    """Return the unsigned field of `bits` bits at bit `position`, minus `zero`, as an exact float32."""
    if position >= 16:
        word = word >> 16
        position -= 16
    exponent = 23 - position  # at which the mantissa's bit `position` is worth one
    mask = ((1 << bits) - 1) << position
    biased = bitcast("float32", (word & mask) | ((127 + exponent) << 23))
    return biased - (zero + splat(2.0**exponent, 1))
