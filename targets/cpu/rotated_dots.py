"""The ways to multiply one group of 32 rotated weights (`layout/rotated.py`) by int8 activations.

Each gives the same exact integer, so the choice changes only the speed. A *run* is the 16 inputs that share a step.

    Method       Multiplies                                      Used for
    ByRun        each run's codes, and then its sum by its step  a few tokens; 6 bits on x86 without VNNI
    BothRuns     one run in each int16 half of a lane            up to 5 bits on x86 without VNNI
    Expanded     `code * step` as bytes, with no work after it   8 bits, and many tokens, given a byte dot product
    Signed       the inputs' magnitudes by signed codes          8 bits on x86 without VNNI, for a few tokens
    SignTable    the same, with the codes' signs from a table     the same, for many

The stored codes are unsigned, so a run's sum starts from minus the offset's share. That keeps every partial sum within
the bound of the signed codes: 16 * 16 * 127 in `BothRuns`, and 8 * 32 * 127 in each half of `ByRun`. Both fit an int16.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from precast.quantize.formats import GROUP, STEP_GROUP, Format, Packing
from precast.targets.codegen.loads import gather_quad
from precast.targets.codegen.tir import Buffer, Expr, bitcast, cast, index, lanes_of, let, load, splat
from precast.targets.cpu.isa import UNSIGNED_OFFSET, Dot, InstructionSet
from precast.targets.cpu.vector import pinned, shuffle
from precast.targets.layout.rotated import code_offset, planes

QUADS = GROUP // 4
RUN_QUADS = STEP_GROUP // 4
VARIANT_STEP = 16  # what a record counts variants by: eighths of their distance in bytes, which x86 scales for free


@dataclass(frozen=True)
class Block:
    """One block of 64 inputs of one vector of a matrix's outputs. Each `half` of it is a group."""

    format: Format
    tensors: list[Buffer]
    panel: Expr
    number: Expr
    column: Expr
    lanes: int

    def ints(self, value: Expr) -> Expr:
        """Return a constant in every lane, given by its 32 bits."""
        return splat((value + 2**31) % 2**32 - 2**31, self.lanes, "int32")

    def word(self, half: Expr, number: int) -> Expr:
        """Load one of a group's words."""
        return load(self.tensors[0], self.panel, self.number, half, number, self.column, lanes=self.lanes)

    def quad(self, half: Expr, quad: int) -> Expr:
        """Return the stored codes of four consecutive inputs, a byte each."""
        return gather_quad(lambda number: self.word(half, number), self.format.bits, quad)

    def pairs(self, half: Expr, pair: int) -> Expr:
        """Return the stored codes of two consecutive inputs of the first run, and of the same two of the second."""
        fields = []
        for low, width in planes(self.format.bits):
            word, field = divmod(pair // 2, 8 // width)
            first = self.word(half, low + word)
            second = first >> self.ints(RUN_QUADS) if width == 1 else self.word(half, low + word + width // 2)
            first, second = (first >> self.ints(16), second) if pair % 2 else (first, second << self.ints(16))
            order = [i + i % 2 * 2 * self.lanes for i in range(2 * self.lanes)]
            both = shuffle([bitcast("int16", first), bitcast("int16", second)], order)
            fields.append(self._field(bitcast("int32", both), field, low, width))
        return fields[0] | fields[1] if fields[1:] else fields[0]

    def steps(self, dot: Dot) -> Expr:
        """Look up the block's four steps. The first group's are in bytes 0 and 2, and the second's in 1 and 3."""
        bits = self.format.step_bits
        if not bits:
            return None
        indices = let(cast("int32", load(self.tensors[2], self.panel, self.number, self.column, lanes=self.lanes)))
        if bits == 2:
            indices = let(indices | indices << self.ints(4))
        spread = (indices | indices << self.ints(16 - bits)) & self.ints(((1 << bits) - 1) * 0x01010101)
        return let(dot.translate(self.format.steps, spread))

    def _field(self, word: Expr, field: int, low: int, width: int) -> Expr:
        """Move one field of each byte to the bits that its plane has in a code."""
        shift = field * width - low
        moved = word >> self.ints(shift) if shift >= 0 else word << self.ints(-shift)
        return moved & self.ints(((1 << width) - 1 << low) * 0x01010101)


def run_steps(steps: Expr, half: Expr, dtype: str) -> list[Expr]:
    """Return the steps of a group's two runs, from `Block.steps`. Each fills its int32 lane with copies of `dtype`."""
    lanes = lanes_of(steps)
    odd_bytes = let(_to_odd_bytes(steps, half))
    if dtype == "int32":
        return [(odd_bytes << splat(shift, lanes, dtype)) >> splat(24, lanes, dtype) for shift in (16, 0)]
    if dtype == "int16":
        halves = let(bitcast(dtype, odd_bytes) >> splat(8, 2 * lanes, dtype))
        return [shuffle([halves], [i - i % 2 + run for i in range(2 * lanes)]) for run in range(2)]
    return [shuffle([bitcast(dtype, odd_bytes)], [i - i % 4 + byte for i in range(4 * lanes)]) for byte in (1, 3)]


def _to_odd_bytes(steps: Expr, half: Expr) -> Expr:
    return steps << splat(8 - 8 * cast("int32", index(half)), lanes_of(steps), "int32")


@dataclass(frozen=True)
class Method:
    """How a group is multiplied, and so how its weights are unpacked and its activations stored."""

    dot: Dot
    order: ClassVar[tuple[int, ...]] = tuple(range(GROUP))  # of the inputs in the words
    words: ClassVar[int] = QUADS  # of weights, and of activations
    sums: ClassVar[int] = 0  # that the words are shared among, each with a start and a step; 0 adds to the row's own
    variants: ClassVar[int] = 1  # of each word of weights
    extra: ClassVar[int] = 0  # words that `encode` adds to a group's activations
    gemv_tokens: ClassVar[int] = 2  # up to here, unpacking for each pair costs less than the GEMM's method does

    @property
    def offset(self) -> int:
        """What each unpacked weight is more than its value, beyond what the starts cancel."""
        return 0

    def unpack(self, block: Block, half: Expr, steps: Expr) -> list[Expr]:
        """Return a group's `words` of weights as int32 lanes. Only a method without `sums` needs the `steps`."""
        return [block.quad(half, quad) for quad in range(QUADS)]

    def factors(self, half: Expr, steps: Expr) -> list[Expr]:
        """Return what each of a group's `sums` is multiplied by, as int32 lanes."""
        return []

    def encode(self, words: Expr) -> list[Expr]:
        """Return the parts of a block's two records, given its words of codes. Each part has half for each."""
        return [words]

    def add(self, totals: Sequence[Expr], weights: Sequence[Expr], inputs: Expr) -> list[Expr]:
        """Return each total plus the products of its word of weights with one word of inputs."""
        return [pinned(self.dot.add(total, word, inputs)) for total, word in zip(totals, weights, strict=True)]

    @property
    def sum_type(self) -> str:
        """Return the type of the lanes that the dot product adds in."""
        return "int16" if self.dot.halves else "int32"


class ByRun(Method):
    """The method with the least unpacking."""

    sums = 2

    def factors(self, half: Expr, steps: Expr) -> list[Expr]:
        return [bitcast("int32", step) for step in run_steps(steps, half, self.sum_type)]


class BothRuns(Method):
    """The method in which one `vpmaddwd` widens the sums of both runs, and multiplies each by its step."""

    order = tuple(run + pair + i for pair in range(0, STEP_GROUP, 2) for run in (0, STEP_GROUP) for i in range(2))
    sums = 1

    def unpack(self, block: Block, half: Expr, steps: Expr) -> list[Expr]:
        return [block.pairs(half, pair) for pair in range(QUADS)]

    def factors(self, half: Expr, steps: Expr) -> list[Expr]:
        both = bitcast("int16", _to_odd_bytes(steps, half)) >> splat(8, 2 * lanes_of(steps), "int16")
        return [bitcast("int32", both)]

    def add(self, totals: Sequence[Expr], weights: Sequence[Expr], inputs: Expr) -> list[Expr]:
        return _add_afterwards(totals, [self.dot.add(self.dot.start(lanes_of(x)), x, inputs) for x in weights])


class Expanded(Method):
    """The method that leaves nothing but dot products in the loop over tokens."""

    @property
    def offset(self) -> int:
        return UNSIGNED_OFFSET if self.dot.unsigned else 0

    def unpack(self, block: Block, half: Expr, steps: Expr) -> list[Expr]:
        quads = [block.quad(half, quad) for quad in range(QUADS)]
        if not block.format.steps:
            return [quad ^ block.ints(self.offset * 0x01010101) for quad in quads]
        # x86 cannot multiply bytes, but each result is an unsigned byte, so an int16 carries nothing between its two.
        bits, each_byte = (16, 0x0101) if self.dot.unsigned else (8, 1)
        dtype = f"uint{bits}"
        lanes = block.lanes * 32 // bits
        words = []
        for run, signed in enumerate(run_steps(steps, half, f"int{bits}")):
            step = let(bitcast(dtype, signed))
            share = step * splat(code_offset(block.format) * each_byte, lanes, dtype)
            bias = let(splat(self.offset * each_byte, lanes, dtype) - share)
            own = quads[run * RUN_QUADS : (run + 1) * RUN_QUADS]
            words += [bitcast("int32", bitcast(dtype, quad) * step + bias) for quad in own]
        return words


class Signed(Method):
    """The method for bytes that would saturate `vpmaddubsw`: each input's sign moves to its weight, never -128."""

    gemv_tokens = 8

    def add(self, totals: Sequence[Expr], weights: Sequence[Expr], inputs: Expr) -> list[Expr]:
        return [pinned(self.dot.add(total, inputs, word)) for total, word in zip(totals, weights, strict=True)]


class SignTable(Method):
    """The method that moves signs with no instruction in the loop over tokens, which leaves three for 32 products.

    For a pair of inputs, `x * v + y * w` is `sign(x) * (|x| * v + |y| * ±w)`. The `vpmaddwd` that widens the pair's sum
    multiplies it by that sign. A word has two pairs, so it is unpacked in four variants, with and without each minus,
    and a token loads the one that it needs.
    """

    variants = 4
    extra = QUADS + QUADS // 4  # the pairs' signs as int16, and then a byte for each word that says which variant

    def unpack(self, block: Block, half: Expr, steps: Expr) -> list[Expr]:
        masks = [bitcast("int8", block.ints(mask)) for mask in (0, 0xFF00, 0xFF000000, 0xFF00FF00)]
        quads = [let(bitcast("int8", block.quad(half, quad))) for quad in range(QUADS)]
        return [bitcast("int32", (quad ^ mask) - mask) for quad in quads for mask in masks]

    def encode(self, words: Expr) -> list[Expr]:
        lanes = lanes_of(words)
        codes = bitcast("int8", words)
        second = bitcast("int16", words)  # each pair, with its second code's sign
        first = let(second << splat(8, 2 * lanes, "int16"))
        signs = (first >> splat(15, 2 * lanes, "int16")) | splat(1, 2 * lanes, "int16")
        differ = bitcast("int32", (first ^ second) >> splat(15, 2 * lanes, "int16"))
        bits = let(differ & splat(VARIANT_STEP | 2 * VARIANT_STEP << 16, lanes, "int32"))
        choices = cast("int8", bits | bits >> splat(16, lanes, "int32"))
        magnitudes = tirx.max(codes, splat(0, 4 * lanes, "int8") - codes)
        return [let(bitcast("int32", part)) for part in (magnitudes, signs, choices)]

    def add_signed(self, totals: Sequence[Expr], weights: Sequence[Expr], inputs: Expr, signs: Expr) -> list[Expr]:
        """Return each total plus the products of its word of weights, in the right variant, with one of magnitudes."""
        pairs = [pinned(self.dot.add(self.dot.start(lanes_of(word)), inputs, word)) for word in weights]
        products = [pinned(self.dot.multiply(own, signs)) for own in pairs]
        return [pinned(total + product) for total, product in zip(totals, products, strict=True)]


def _add_afterwards(totals: Sequence[Expr], products: Sequence[Expr]) -> list[Expr]:
    """Compute two products and then add both, which keeps Zen's multipliers busier than taking turns does."""
    added = []
    for i in range(0, len(totals), 2):
        both = [pinned(product) for product in products[i : i + 2]]
        added += [pinned(total + product) for total, product in zip(totals[i : i + 2], both, strict=True)]
    return added


def choose_methods(format: Format, isa: InstructionSet) -> tuple[Method, Method]:
    """Return the methods for a GEMV and for a GEMM."""
    dot = isa.dots[Packing.PLANES]
    if not dot.halves:
        return (ByRun if format.steps else Expanded)(dot), Expanded(dot)
    if not format.steps:
        return Signed(isa.dots[Packing.BYTES]), SignTable(dot)
    return ByRun(dot), (BothRuns if format.bits <= 5 else ByRun)(dot)
