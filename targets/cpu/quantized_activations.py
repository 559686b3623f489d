"""A matmul's input, rounded to int8 in groups."""

from collections.abc import Sequence

from tvm import tirx

from precast.quantize.formats import GROUP, count_groups
from precast.targets.codegen.tir import (
    SMALLEST_PEAK,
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
from precast.targets.cpu.isa import UNSIGNED_OFFSET
from precast.targets.cpu.vector import across_lanes, nearest_integer

# The words of one token's group: its codes, four to a word, and then
QUADS = GROUP // 4
SCALE = QUADS  # a float
MINUS_SUM = QUADS + 1  # of the codes, as a float
START = QUADS + 2  # the integer that a sum starts from, to cancel an `UNSIGNED_OFFSET` in the weights
RECORD = QUADS + 3


class RoundedRows:
    """Activations as [group, row]: the int8 codes, their scale and their sum."""

    def __init__(self, count: Expr, max_count: int, inputs: int) -> None:
        self._count = count
        self._words = allocate((count_groups(inputs) * max_count * RECORD,), "int32", "global")

    def read(self, token: Expr, group: Expr, word: int) -> Expr:
        """A quad of codes, or the bits of one of the words after them."""
        return load(self._words, self._offset(token, group) + word)

    def _offset(self, token: Expr, group: Expr) -> Expr:
        return (group * self._count + token) * RECORD

    def write(self, token: Expr, group: Expr, vectors: Sequence[Expr]) -> None:
        """Round one group, given as float vectors."""
        lanes = lanes_of(vectors[0])
        magnitudes = [magnitude_bits(vector) for vector in vectors]
        largest = magnitudes[0]
        for magnitude in magnitudes[1:]:
            largest = tirx.max(largest, magnitude)
        peak = let(bitcast("float32", across_lanes(tirx.max, largest)) + splat(SMALLEST_PEAK, 1))
        per_unit = let(splat(127.0, 1) / peak)
        total, offset = splat(0, lanes, "int32"), let(self._offset(token, group))
        for i, vector in enumerate(vectors):
            codes = let(nearest_integer(vector * splat(per_unit, lanes)))
            store(self._words, offset + i * lanes // 4, value=bitcast("int32", cast("int8", codes)))
            total += codes
        store(self._words, offset + SCALE, value=bitcast("int32", peak * splat(1 / 127, 1)))
        minus_sum = let(-across_lanes(tirx.Add, total))
        store(self._words, offset + MINUS_SUM, value=bitcast("int32", cast("float32", minus_sum)))
        store(self._words, offset + START, value=minus_sum * UNSIGNED_OFFSET)
