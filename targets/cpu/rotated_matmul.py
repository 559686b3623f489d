"""The inner loops for rotated weights times int8 activations.

    weights       [panel, block, half, word, 32 outputs] int32 (`layout/rotated.py`)
    activations   [group, token, record] int32 (`rotated_activations.py`)
    sums          [panel, token, 32 outputs] int32, and then a row for each unpacked word of one group
    products      [token, output] float32

Groups are the outer loop, so the weights stream past once at an even pace, and are unpacked once for all the tokens.
A row is one exact integer, which becomes a float only at its end, so every order of summing gives the same bits. A row
that could overflow an int32 is cut into fixed spans, which are added in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from precast.quantize.formats import Packing
from precast.quantize.rotation import count_blocks
from precast.targets.codegen.tir import Buffer, Expr, bitcast, cast, let, load, loop, opaque, splat, store, when
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rotated_activations import SPAN_BLOCKS, RotatedActivations, spans
from precast.targets.cpu.rotated_dots import Block, Method, choose_methods
from precast.targets.cpu.split import BLOCK_TOKENS, MAX_STRIPS, STRIP, Part
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, pinned, prefetch, shuffle
from precast.targets.layout.arrays import PANEL
from precast.targets.ops import MatrixOperand

STRIP_TOKENS = 4  # a part of one strip is unpacked for each token, which pays only up to here
UNPACKED = MAX_STRIPS // 2 * BLOCK_TOKENS  # the first row after the sums
BLOCKS_AHEAD = 4  # how far ahead the steps are prefetched
SPARE_REGISTERS = 4  # beyond an instruction set's accumulators, in which unpacked weights may stay


def multiply(
    matrix: MatrixOperand,
    tensors: list[Buffer],
    part: Part,
    activations: RotatedActivations,
    products: Buffer,
    isa: InstructionSet,
) -> None:
    """Fill `products[token, feature]` for one part."""
    gemv, gemm = choose_methods(matrix.format, isa)
    sums = allocate_lines((UNPACKED + gemm.words + gemm.sums, PANEL), "int32")
    task = _Task(matrix, tensors, part, activations, sums, isa)
    is_gemv = opaque(tirx.any(part.tokens == 1, part.strips == 1))
    with spans(matrix.inputs) as (span, first, blocks):
        with when(is_gemv):
            task.clear(gemv, span)
            with loop(blocks) as block:
                task.gemv(gemv, first + block)
        with when(tirx.Not(is_gemv)):
            task.clear(gemm, span)
            with loop(blocks) as block:
                task.gemm(gemm, first + block)
        task.scale(products, span)


@dataclass(frozen=True)
class _Task:
    """The multiplication of one part by one matrix. Its even strips have the first half of a row of sums."""

    matrix: MatrixOperand
    tensors: list[Buffer]
    part: Part
    activations: RotatedActivations
    sums: Buffer
    isa: InstructionSet

    def clear(self, method: Method, span: Expr) -> None:
        """Start each sum from minus what the method's offset will add to it."""
        part = self.part
        with loop(part.tokens) as token, loop((part.strips + 1) // 2) as number:
            total = load(self.activations.totals, part.first_token + token, span) if method.offset else 0
            store(self.sums, number * BLOCK_TOKENS + token, 0, value=splat(-method.offset * total, PANEL, "int32"))

    def gemv(self, method: Method, block: Expr) -> None:
        """Add one block to the sums, unpacking it in registers for each token."""
        part = self.part
        columns = range(0, STRIP, self.isa.lanes)
        with loop(part.tokens) as token, loop(part.strips) as strip:
            panel = let(part.panel(strip))
            blocks = [self._block(panel, block, part.column(strip) + column) for column in columns]
            steps = [own.steps(method.dot) for own in blocks]
            self._prefetch_steps(blocks[0])
            with loop(2) as half:
                self._prefetch_codes(blocks[0], half)
                vectors = [method.unpack(own, half, step) for own, step in zip(blocks, steps, strict=True)]
                self._add_group(method, 2 * block + half, [token], vectors, strip // 2, strip % 2 * STRIP)

    def gemm(self, method: Method, block: Expr) -> None:
        """Add one block to the sums of whole panels, unpacking it once for all the tokens."""
        part = self.part
        tile = self.isa.tiles[Packing.PLANES]
        width = tile.vectors * self.isa.lanes
        tiles = opaque(part.tokens // tile.tokens)
        with loop(2) as half, loop(part.strips // 2) as number:
            panel = let(part.panel(2 * number))
            group = 2 * block + half
            self._prefetch_steps(self._block(panel, block, 0))
            for column in (0, STRIP):
                self._prefetch_codes(self._block(panel, block, column), half)
            with loop(PANEL // width) as share:
                column = share * width
                vectors = self._unpack_tile(method, panel, block, half, column)
                with loop(tiles) as turn:
                    tokens = [turn * tile.tokens + i for i in range(tile.tokens)]
                    self._add_group(method, group, tokens, vectors, number, column)
                with loop(part.tokens % tile.tokens) as i:
                    self._add_group(method, group, [tiles * tile.tokens + i], vectors, number, column)

    def scale(self, products: Buffer, span: Expr) -> None:
        """Turn a span's sums into floats, and add them to those of the spans before it."""
        part = self.part
        with loop(part.strips) as strip:
            scales = let(load(self.tensors[1], part.panel(strip), part.column(strip), lanes=STRIP))
            with loop(part.tokens) as token:
                exact = load(self.sums, strip // 2 * BLOCK_TOKENS + token, strip % 2 * STRIP, lanes=STRIP)
                scale = splat(load(self.activations.scales, part.first_token + token), STRIP)
                product = cast("float32", exact) * scales * scale
                if count_blocks(self.matrix.inputs) > SPAN_BLOCKS:
                    so_far = load(products, token, strip * STRIP, lanes=STRIP)
                    product += tirx.Select(span > 0, so_far, splat(0.0, STRIP))
                store(products, token, strip * STRIP, value=product)

    def _block(self, panel: Expr, block: Expr, column: Expr) -> Block:
        return Block(self.matrix.format, self.tensors, panel, block, column, self.isa.lanes)

    def _unpack_tile(self, method: Method, panel: Expr, block: Expr, half: Expr, column: Expr) -> list[list[Expr]]:
        """Unpack one group of a tile's vectors, into registers if there are enough, and else after the sums.

        Anywhere else in memory, LLVM would lift their loads out of the loop over tokens only to spill them.
        """
        lanes = self.isa.lanes
        tile = self.isa.tiles[Packing.PLANES]
        rows = method.words + method.sums

        def unpack(vector: Expr) -> list[Expr]:
            own = self._block(panel, block, column + vector * lanes)
            return method.unpack(own, half, own.steps(method.dot))

        if tile.vectors * (rows + tile.tokens) <= self.isa.accumulators + SPARE_REGISTERS:
            return [[let(word) for word in unpack(vector)] for vector in range(tile.vectors)]
        with loop(tile.vectors) as vector:
            for row, word in enumerate(unpack(vector)):
                store(self.sums, UNPACKED + row, vector * lanes, value=word)
        return [
            [load(self.sums, UNPACKED + row, vector * lanes, lanes=lanes) for row in range(rows)]
            for vector in range(tile.vectors)
        ]

    def _add_group(
        self,
        method: Method,
        group: Expr,
        tokens: Sequence[Expr],
        vectors: Sequence[Sequence[Expr]],
        number: Expr,
        column: Expr,
    ) -> None:
        """Add one group's products to the sums of a tile, which starts at `column` of the part's panel `number`."""
        lanes = self.isa.lanes
        records = self.activations.records[self.matrix.format]
        starts = [let(records.start(self.part.first_token + token, group)) for token in tokens]
        rows = [let(number * BLOCK_TOKENS + token) for token in tokens]
        columns = [let(column + i * lanes) for i in range(len(vectors))]

        def read(start: Expr, word: int) -> Expr:
            if lanes == 4 and word < method.words:  # Arm's dot product can take its inputs from any lane
                return let(shuffle([load(records.words, start + word - word % 4, lanes=4)], [word % 4] * 4))
            return let(splat(load(records.words, start + word), lanes))

        def add_words(totals: list[list[Expr]], words: range) -> None:
            for word in words:
                weights = [let(vector[word]) for vector in vectors]
                for start, own in zip(starts, totals, strict=True):
                    inputs = read(start, word)
                    own[:] = [pinned(method.add(total, x, inputs)) for total, x in zip(own, weights, strict=True)]

        if not method.sums:
            totals = [[load(self.sums, row, column, lanes=lanes) for column in columns] for row in rows]
            add_words(totals, range(method.words))
            for row, own in zip(rows, totals, strict=True):
                for column, total in zip(columns, own, strict=True):
                    store(self.sums, row, column, value=total)
        for i in range(method.sums):
            totals = [[bitcast(method.sum_type(), read(start, method.words + i))] * len(vectors) for start in starts]
            add_words(totals, range(i * method.words // method.sums, (i + 1) * method.words // method.sums))
            steps = [let(vector[method.words + i]) for vector in vectors]
            for row, own in zip(rows, totals, strict=True):
                for column, total, step in zip(columns, own, steps, strict=True):
                    so_far = load(self.sums, row, column, lanes=lanes)
                    store(self.sums, row, column, value=so_far + method.dot.multiply(total, step))

    def _prefetch_codes(self, block: Block, half: Expr) -> None:
        """Ask for one line ahead of each that a strip's group has. Past a panel's end lies the next task's."""
        ahead = block.column + self.isa.lines_ahead * CACHE_LINE // 4
        for word in range(self.matrix.format.bits):
            prefetch(self.tensors[0], block.panel, block.number, half, word, ahead)

    def _prefetch_steps(self, block: Block) -> None:
        if self.matrix.format.steps:
            prefetch(self.tensors[2], block.panel, block.number + BLOCKS_AHEAD, 0)
