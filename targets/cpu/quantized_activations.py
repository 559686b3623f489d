"""A matmul's input, quantized to int8 with a scale for each group of 32 inputs.

    words   [group, token, record] int32: the group's codes, four to a word, and then SCALE, MINUS_SUM and START

Groups come first because they are the matmul's outer loop: all that it needs for one group of weights lies together.
"""

from collections.abc import Sequence

from tvm import tirx

from precast.quantize.formats import GROUP, count_groups
from precast.targets.codegen.tir import (
    ABSMAX_EPSILON,
    Expr,
    allocate,
    bitcast,
    cast,
    lanes_of,
    let,
    load,
    magnitude_bits,
    splat,
    store,
)
from precast.targets.cpu.isa import CODEBOOK_OFFSET, UNSIGNED_OFFSET
from precast.targets.cpu.vector import nearest_integer, reduce_lanes

QUADS = GROUP // 4  # words of codes
SCALE = QUADS  # a float32
MINUS_SUM = QUADS + 1  # minus the sum of the codes, as a float32, which multiplies the weights' zero points
START = QUADS + 2  # the integer that a sum starts from, to cancel an `UNSIGNED_OFFSET` in the weights
HALF_STARTS = QUADS + 3  # only for a codebook: two int16 sums' starts, which cancel a `CODEBOOK_OFFSET`


class QuantizedActivations:
    """The buffer of quantized activations for `count` rows."""

    def __init__(self, count: Expr, max_count: int, inputs: int, *, half_starts: bool) -> None:
        self._count = count
        self._record = HALF_STARTS + half_starts  # words in all
        self._words = allocate((count_groups(inputs) * max_count * self._record,), "int32", "global")

    def read(self, token: Expr, group: Expr, word: int) -> Expr:
        """Return one word of a record: four codes, or the bits of one of the fields after them."""
        return load(self._words, self._offset(token, group) + word)

    def _offset(self, token: Expr, group: Expr) -> Expr:
        return (group * self._count + token) * self._record

    def write(self, tokens: Sequence[Expr], group: Expr, vectors: Sequence[Expr]) -> None:
        """Quantize one group, given as float vectors, and store it for each of `tokens`."""
        lanes = lanes_of(vectors[0])
        magnitudes = [magnitude_bits(vector) for vector in vectors]
        largest = magnitudes[0]
        for magnitude in magnitudes[1:]:
            largest = tirx.max(largest, magnitude)
        absmax = let(bitcast("float32", reduce_lanes(tirx.max, largest)) + splat(ABSMAX_EPSILON, 1))
        inverse_scale = let(splat(127.0, 1) / absmax)
        total = splat(0, lanes, "int32")
        offsets = [let(self._offset(token, group)) for token in tokens]

        def put(word: int, value: Expr) -> None:
            value = let(value)
            for offset in offsets:
                store(self._words, offset + word, value=value)

        for i, vector in enumerate(vectors):
            codes = let(nearest_integer(vector * splat(inverse_scale, lanes)))
            put(i * lanes // 4, bitcast("int32", cast("int8", codes)))
            total += codes
        put(SCALE, bitcast("int32", absmax * splat(1 / 127, 1)))
        minus_sum = let(-reduce_lanes(tirx.Add, total))
        put(MINUS_SUM, bitcast("int32", cast("float32", minus_sum)))
        put(START, minus_sum * UNSIGNED_OFFSET)
        if self._record > HALF_STARTS:
            # The low half of an int32 lane sums the first two products of each word, and the high half the others.
            total = let(total)
            first_two = tirx.Shuffle([total], [lane for lane in range(lanes) if lane % 4 < 2])
            low = let(-reduce_lanes(tirx.Add, first_two))
            halves = (low * CODEBOOK_OFFSET & 0xFFFF) | (minus_sum - low) * CODEBOOK_OFFSET << 16
            put(HALF_STARTS, halves)
