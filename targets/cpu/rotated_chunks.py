"""The GEMM for rotated weights where a vector is a strip and a dot product is one instruction, as with VNNI.

    chunk   [quad, panel, 32 outputs] int32: a few blocks of a part's weights, as the dot product takes them

Such a dot product is so quick that loading and storing a tile's sums for every group would take a third of the time.
So a chunk is unpacked into the first-level cache, and a tile's sums stay in registers for all of it. Unpacking and each
tile prefetch an equal share of the next chunk, so memory is never idle.
"""

from collections.abc import Callable
from functools import partial

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.quantize.rotation import count_blocks
from precast.targets.codegen.tir import Buffer, Expr, Variable, index, let, load, loop, opaque, splat, store, when
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rotated_activations import Records
from precast.targets.cpu.rotated_dots import QUADS, Block, Expanded, Method
from precast.targets.cpu.split import MAX_STRIPS, PANEL_ROWS, STRIP, Part
from precast.targets.cpu.vector import allocate_lines, pinned, prefetch
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.tiling import ceil_div
from precast.targets.ops import MatrixOperand

CHUNK_BLOCKS = 4  # 16 KiB for two panels
MEMORY_BOUND_TOKENS = 32  # up to here, 8-bit chunks are half as long, so that the next fits the cache too
BLOCK_QUADS = 2 * QUADS
SHORT_TILES = (4, 2, 1)  # for the tokens that the tallest tile leaves over

Meanwhile = Callable[[Expr, Expr], None]
"""Prefetches for one of a part's tokens and one of its strips, while there is arithmetic to hide the wait behind."""


def takes_chunks(method: Method, isa: InstructionSet) -> bool:
    """Return whether a GEMM's method runs a chunk at a time."""
    return isinstance(method, Expanded) and isa.lanes == STRIP


class ChunkedGemm:
    """Adds the products of a part's one or two panels to `sums[panel, token, output]`."""

    def __init__(
        self,
        matrix: MatrixOperand,
        tensors: list[Buffer],
        part: Part,
        method: Method,
        records: Records,
        sums: Buffer,
        isa: InstructionSet,
    ) -> None:
        self._format = matrix.format
        self._tensors = tensors
        self._part = part
        self._method = method
        self._records = records
        self._sums = sums
        self._isa = isa
        self._chunk = allocate_lines((CHUNK_BLOCKS * BLOCK_QUADS, 2, PANEL), "int32")
        self._block_bytes = 2 * matrix.format.bits * PANEL * 4  # of one panel
        self._panel_bytes = count_blocks(matrix.inputs) * self._block_bytes
        self._bytes = T.decl_buffer([tensors[0].shape[0] * self._panel_bytes], "int8", data=tensors[0].data)
        self._to_last_panel = opaque((part.strips // 2 - 1) * part.gap * self._panel_bytes)
        self._ahead = Variable(index(0))  # the next byte of the first panel to prefetch
        tallest = opaque(isa.accumulators // part.strips)
        rest = opaque(part.tokens % tallest)
        passes = 1 + part.tokens // tallest + rest // 4 + rest // 2 % 2 + rest % 2  # unpacking, and the tiles
        self._pace = opaque(ceil_div(index(self._block_bytes // BLOCK_QUADS), passes))  # bytes for each quad

    def add(self, first: Expr, blocks: Expr, meanwhile: Meanwhile) -> None:
        """Add the products of some consecutive blocks. Each of the last chunks calls `meanwhile` for one strip."""
        is_short = tirx.all(self._format.bits == 8, self._part.tokens <= MEMORY_BOUND_TOKENS)
        size = opaque(tirx.Select(is_short, index(CHUNK_BLOCKS // 2), index(CHUNK_BLOCKS)))
        chunks = opaque(ceil_div(index(blocks), size))

        with loop(chunks) as number:
            start = opaque(first + number * size)
            count = opaque(tirx.min(size, first + blocks - start))
            # Past a panel lies the next task's.
            self._ahead.set(self._part.panel(0) * self._panel_bytes + (start + size) * self._block_bytes)
            self._unpack(start, count)
            for_token = partial(self._while_multiplying, meanwhile, opaque(chunks - 1 - number))
            for strips in (2, MAX_STRIPS):
                with when(self._part.strips == strips):
                    self._each_tile(start, count, strips, for_token)

    def _while_multiplying(self, meanwhile: Meanwhile, strip: Expr, token: Expr) -> None:
        with when(strip < self._part.strips):
            meanwhile(token, strip)

    def _unpack(self, start: Expr, blocks: Expr) -> None:
        method = self._method
        with loop(blocks) as i, loop(MAX_STRIPS) as strip:
            self._prefetch(BLOCK_QUADS // MAX_STRIPS)
            with when(strip < self._part.strips):
                column = let(strip % 2 * STRIP)
                block = Block(self._format, self._tensors, let(self._part.panel(strip)), start + i, column, STRIP)
                if self._format.steps:
                    prefetch(self._tensors[2], block.panel, block.number + 2 * CHUNK_BLOCKS, 0)
                steps = block.steps(method.dot)
                for quad, word in enumerate(method.unpack(block, 0, steps) + method.unpack(block, 1, steps)):
                    store(self._chunk, i * BLOCK_QUADS + quad, strip // 2, column, value=word)

    def _each_tile(self, start: Expr, blocks: Expr, strips: int, for_token: Callable[[Expr], None]) -> None:
        done = index(0)
        for height in (self._isa.accumulators // strips, *SHORT_TILES):
            count = opaque(tirx.truncdiv(self._part.tokens - done, height))
            with loop(count) as tile:
                first_token = opaque(done + tile * height)
                self._add_tile(start, blocks, first_token, height, strips, for_token)
            done = opaque(done + count * height)

    def _add_tile(
        self, start: Expr, blocks: Expr, first_token: Expr, height: int, strips: int, for_token: Callable[[Expr], None]
    ) -> None:
        words = self._records.words
        places = [
            [(self._sums, strip // 2 * PANEL_ROWS + first_token + i, strip % 2 * STRIP) for strip in range(strips)]
            for i in range(height)
        ]
        totals = [[Variable(load(*place, lanes=STRIP)) for place in own] for own in places]
        with loop(2 * blocks) as group:
            with when(group < height):  # one at a time, since a burst of prefetches stalls the core
                for_token(first_token + group)
            record = opaque(self._records.start(self._part.first_token + first_token, 2 * start + group))
            with loop(QUADS) as quad:
                self._prefetch(1)
                row = group * QUADS + quad
                weights = [let(load(self._chunk, row, i // 2, i % 2 * STRIP, lanes=STRIP)) for i in range(strips)]
                for i, own in enumerate(totals):
                    inputs = let(splat(load(words, record + i * QUADS + quad), STRIP))
                    for total, word in zip(own, weights, strict=True):
                        total.set(pinned(self._method.dot.add(total.get(), word, inputs)))
        for own_places, own in zip(places, totals, strict=True):
            for place, total in zip(own_places, own, strict=True):
                store(*place, value=total.get())

    def _prefetch(self, quads: int) -> None:
        """Prefetch both panels' share of the next chunk for so many quads of one pass."""
        for _ in range(quads):
            ahead = let(self._ahead.get())
            prefetch(self._bytes, ahead)
            prefetch(self._bytes, ahead + self._to_last_panel)
            self._ahead.set(ahead + self._pace)
