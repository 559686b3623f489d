"""A matmul's input, quantized to int8 with a scale for each group of 32 inputs.

    words   [group, token, record] int32: the group's codes, four to a word, then their scale, and then each `Sum`

Groups come first because they are the matmul's outer loop: all that it needs for one group of weights lies together.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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
from precast.targets.cpu.vector import nearest_integer, reduce_lanes

QUADS = GROUP // 4  # words of codes
SCALE = QUADS  # a float32


@dataclass(frozen=True, order=True)
class Sum:
    """A word of a record: minus the sum of a run of its codes, times `factor`.

    A float32 multiplies the weights' zero points or mins. An integer is what a dot product starts from, to cancel an
    offset in the weights. As int16 it is a pair, for a dot product that is kept in halves.
    """

    first: int
    count: int
    dtype: str
    factor: int = 1


class QuantizedActivations:
    """The buffer of quantized activations for `count` rows, with the sums that their matmuls need."""

    def __init__(self, count: Expr, max_count: int, inputs: int, sums: Iterable[Sum]) -> None:
        self._count = count
        self._sums = {sum: word for word, sum in enumerate(sorted(set(sums)), SCALE + 1)}
        self._record = SCALE + 1 + len(self._sums)  # words in all
        self._words = allocate((count_groups(inputs) * max_count * self._record,), "int32", "global")

    def read(self, token: Expr, group: Expr, word: int | Sum) -> Expr:
        """Return one word of a record: four codes, or the bits of one of the fields after them."""
        return load(self._words, self._offset(token, group) + (word if isinstance(word, int) else self._sums[word]))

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
        offsets = [let(self._offset(token, group)) for token in tokens]

        def put(word: int, value: Expr) -> None:
            value = let(value)
            for offset in offsets:
                store(self._words, offset + word, value=value)

        codes = [let(nearest_integer(vector * splat(inverse_scale, lanes))) for vector in vectors]
        for i, vector in enumerate(codes):
            put(i * lanes // 4, bitcast("int32", cast("int8", vector)))
        put(SCALE, bitcast("int32", absmax * splat(1 / 127, 1)))
        for wanted, word in self._sums.items():
            put(word, _sum_bits(wanted, codes[wanted.first // lanes : (wanted.first + wanted.count) // lanes]))


def _sum_bits(wanted: Sum, codes: Sequence[Expr]) -> Expr:
    """Return a sum's word, given the vectors of its run."""
    total = let(sum(codes[1:], codes[0]))
    whole = let(reduce_lanes(tirx.Add, total) * -wanted.factor)
    if wanted.dtype != "int16":
        return bitcast("int32", cast(wanted.dtype, whole))
    first_two = tirx.Shuffle([total], [lane for lane in range(lanes_of(total)) if lane % 4 < 2])
    low = let(reduce_lanes(tirx.Add, first_two) * -wanted.factor)
    return (low & 0xFFFF) | (whole - low) << 16
