"""Multiply one group of integer weights by int8 activations, for any grouped format and any dot product.

A run's codes go to the dot product as they are stored, which is unsigned, and its sum starts from minus what that
offset adds. So it ends as the exact product of the codes, and only then meets the run's scale and min as a float.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from precast.quantize.formats import GROUP, Format, Packing
from precast.targets.codegen.loads import Panel
from precast.targets.codegen.tir import Buffer, Expr, bitcast, cast, lanes_of, let, load, splat, store
from precast.targets.cpu.isa import UNSIGNED_OFFSET, Dot, InstructionSet, Tile
from precast.targets.cpu.quantized_activations import QUADS, SCALE, QuantizedActivations, Sum
from precast.targets.cpu.split import Part
from precast.targets.cpu.vector import fma, pinned
from precast.targets.layout.panels import packing_of
from precast.targets.layout.rotated import code_offset


@dataclass(frozen=True)
class WeightVector:
    """One group of one vector of outputs, ready for the dot product."""

    codes: list[Expr]  # a word for each four inputs
    scales: list[Expr]  # one for each run, as are any mins and any zero points
    mins: list[Expr]
    zeros: list[Expr]
    column: Expr  # in the products
    offset: int  # what each byte of `codes` is more than its code

    def map(self, change: Callable[[Expr], Expr]) -> "WeightVector":
        """Return the vector with `change` of each of its values."""
        codes, scales, mins, zeros = (list(map(change, x)) for x in (self.codes, self.scales, self.mins, self.zeros))
        return replace(self, codes=codes, scales=scales, mins=mins, zeros=zeros)

    def fold_zeros(self) -> "WeightVector":
        """Return the vector with its zero points added into its codes, which saves a multiplication a token."""
        if not self.zeros:
            return self
        (zeros,) = self.zeros
        lanes = lanes_of(zeros)
        rise = splat(UNSIGNED_OFFSET, lanes, "int32") - cast("int32", zeros)
        each_byte = let(rise * splat(0x01010101, lanes, "int32"))
        return replace(self, codes=[word + each_byte for word in self.codes], zeros=[], offset=UNSIGNED_OFFSET)


@dataclass(frozen=True)
class GroupProduct:
    """How an instruction set multiplies a format."""

    format: Format
    dot: Dot
    tile: Tile
    centre: int  # is moved from each code to its min, where that lets a run's sum fit the halves of `dot`

    @classmethod
    def of(cls, format: Format, isa: InstructionSet) -> "GroupProduct":
        """Take the dot product for narrow codes, unless a run of these could overflow it."""
        packing = packing_of(format)
        codes = format.codebook or format.levels
        for centre in (0, 1 << format.bits - 1) if format.has_mins else (0,):
            largest_half = format.run // 2 * max(abs(code - centre) for code in codes) * 127
            if largest_half < 2**15 or not isa.dots[packing].halves:
                return cls(format, isa.dots[packing], isa.tiles[packing], centre)
        return cls(format, isa.dots[Packing.BYTES], isa.tiles[Packing.BYTES], 0)

    @property
    def offset(self) -> int:
        """What each byte that the dot product takes is more than its code."""
        unsigned = self.dot.unsigned or self.dot.halves
        if self.format.codebook:
            return -min(self.format.codebook) if unsigned else 0
        if self.format.bits == 8:
            return UNSIGNED_OFFSET if unsigned else 0
        return code_offset(self.format) + self.centre

    @property
    def sums(self) -> list[Sum]:
        """The sums of the activations that `add` may read."""
        format = self.format
        offset = UNSIGNED_OFFSET if format.has_zeros and self.dot.unsigned else self.offset  # by `fold_zeros`
        starts = [self._start(run, offset) for run in self._runs if offset]
        return starts + [self._minus_sum(run) for run in self._runs if format.has_zeros or format.has_mins]

    def unpack(self, panel: Panel, group: Expr, column: Expr, product_column: Expr) -> WeightVector:
        """Load one group of one vector of outputs."""
        format = self.format
        codes = [panel.codes(group, quad, column) for quad in range(QUADS)]
        if format.codebook:
            codes = [self.dot.translate([code + self.offset for code in format.codebook], word) for word in codes]
        elif format.bits == 8 and self.offset:
            codes = [word ^ splat(0x80808080 - 2**32, panel.lanes, "int32") for word in codes]
        scales = [panel.scales(group, column, run) for run in self._runs]
        mins = [panel.mins(group, column, run) for run in self._runs if format.has_mins]
        if self.centre:
            mins = [
                fma(scale, splat(-1.0 * self.centre, panel.lanes), x) for scale, x in zip(scales, mins, strict=True)
            ]
        zeros = [panel.zeros(group, column)] if format.has_zeros else []
        return WeightVector(codes, scales, mins, zeros, product_column, self.offset)

    def add(
        self,
        activations: QuantizedActivations,
        part: Part,
        tokens: Sequence[Expr],
        group: Expr,
        vectors: Sequence[WeightVector],
        products: Buffer,
        before_quad: Callable[[int], None] = lambda quad: None,
    ) -> None:
        """Add one group's exact dot products, times their scales, to the products of a tile of tokens and vectors."""
        dot = self.dot
        lanes = lanes_of(vectors[0].scales[0])
        quads = self.format.run // 4

        def read(token: Expr, word: int | Sum, dtype: str) -> Expr:
            return let(splat(bitcast(dtype, activations.read(part.first_token + token, group, word)), lanes))

        def start(token: Expr, run: int) -> Expr:
            wanted = self._start(run, vectors[0].offset)
            return let(bitcast(wanted.dtype, read(token, wanted, "int32"))) if wanted.factor else dot.start(lanes)

        for run in self._runs:
            sums = [[start(token, run)] * len(vectors) for token in tokens]
            for quad in range(run * quads, (run + 1) * quads):
                before_quad(quad)
                codes = [let(vector.codes[quad]) for vector in vectors]
                for token, own in zip(tokens, sums, strict=True):
                    inputs = read(token, quad, "int32")
                    own[:] = [pinned(dot.add(total, word, inputs)) for total, word in zip(own, codes, strict=True)]
            for token, own in zip(tokens, sums, strict=True):
                scale = read(token, SCALE, "float32")
                needs_sum = vectors[0].zeros or vectors[0].mins
                minus_sum = read(token, self._minus_sum(run), "float32") if needs_sum else None
                for vector, total in zip(vectors, own, strict=True):
                    exact = cast("float32", dot.finish(total))
                    if vector.zeros:
                        exact = fma(vector.zeros[run], minus_sum, exact)
                    if vector.mins:
                        factors = fma(vector.mins[run], minus_sum, exact * vector.scales[run]), scale
                    else:
                        factors = exact, vector.scales[run] * scale
                    so_far = load(products, token, vector.column, lanes=lanes)
                    store(products, token, vector.column, value=fma(*factors, so_far))

    @property
    def _runs(self) -> range:
        return range(GROUP // self.format.run)

    def _start(self, run: int, offset: int) -> Sum:
        return Sum(run * self.format.run, self.format.run, "int16" if self.dot.halves else "int32", offset)

    def _minus_sum(self, run: int) -> Sum:
        return Sum(run * self.format.run, self.format.run, "float32")
