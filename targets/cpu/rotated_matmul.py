"""The inner loops for rotated weights times int8 activations.

    weights       [panel, block, half, word, 32 outputs] int32 (`layout/rotated.py`)
    activations   [group, token, record] int32 (`rotated_activations.py`)
    sums          [panel, token, 32 outputs] int32, and then spare rows for what has been unpacked
    products      [token, output] float32

Groups are the outer loop, so the weights stream past once at an even pace, and are unpacked once for all the tokens.
With VNNI, a GEMM takes a few blocks at a time instead (`rotated_chunks.py`).

A row is one exact integer, which becomes a float only at its end, so every order of summing gives the same bits. A row
that could overflow an int32 is cut into fixed spans, which are added in order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from tvm import tirx

from precast.quantize.formats import Packing
from precast.quantize.rotation import count_blocks
from precast.targets.codegen.tir import Buffer, Expr, bitcast, cast, index, let, load, loop, opaque, splat, store, when
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rotated_activations import SPAN_BLOCKS, RotatedActivations, spans
from precast.targets.cpu.rotated_chunks import ChunkedGemm, Meanwhile, takes_chunks
from precast.targets.cpu.rotated_dots import VARIANT_STEP, Block, Method, SignTable, choose_methods
from precast.targets.cpu.split import MAX_STRIPS, PANEL_ROWS, STRIP, Part
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, pinned, prefetch, shuffle
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.tiling import ceil_div
from precast.targets.ops import MatrixOperand

STRIP_TOKENS = 4  # a part of one strip is unpacked for each token, which pays only up to here
SPARE = MAX_STRIPS // 2 * PANEL_ROWS  # the first row after the sums
BLOCKS_AHEAD = 4  # how far ahead the steps are prefetched
SPARE_REGISTERS = 4  # beyond an instruction set's accumulators, in which unpacked weights may stay
MAX_UNROLLED_VECTORS = 4  # with more in a panel, unrolling a GEMV's block would only slow the build
LINE_WORDS = CACHE_LINE // 4


def multiply(
    matrix: MatrixOperand,
    tensors: list[Buffer],
    part: Part,
    activations: RotatedActivations,
    products: Buffer,
    isa: InstructionSet,
    meanwhile: Meanwhile,
) -> None:
    """Fill `products[token, feature]` for one part."""
    gemv, gemm = choose_methods(matrix.format, isa)
    sums = allocate_lines((SPARE + gemm.words * gemm.variants + gemm.sums, PANEL), "int32")
    task = _Task(matrix, tensors, part, activations, sums, isa)
    by_strip = part.strips == 1
    is_gemv = opaque(tirx.all(activations.for_gemv, tirx.any(part.tokens <= gemv.gemv_tokens, by_strip)))
    with loop(part.strips) as strip:
        prefetch(tensors[1], part.panel(strip), part.column(strip))
    with spans(matrix.inputs) as (span, first, blocks):
        with when(is_gemv):
            task.clear(gemv, span)
            with when(by_strip), loop(blocks) as block:
                task.gemv(gemv, first + block, STRIP)
            with when(tirx.Not(by_strip)), loop(blocks) as block:
                task.gemv(gemv, first + block, PANEL)
        with when(tirx.Not(is_gemv)):
            task.clear(gemm, span)
            if takes_chunks(gemm, isa):
                records = activations.records[matrix.format, gemm]
                ChunkedGemm(matrix, tensors, part, gemm, records, sums, isa).add(first, blocks, meanwhile)
            else:
                with loop(blocks) as block:
                    task.gemm(gemm, first + block)
        task.scale(products, span)


def _halves(*, unrolled: bool) -> Iterator[Expr]:
    """Yield each half of a block, or once as the counter of a loop."""
    if unrolled:
        yield from range(2)
        return
    with loop(2) as half:
        yield half


def _unpack(method: Method, block: Block, half: Expr) -> list[Expr]:
    """Return one vector's words of weights for a group, and then their factors."""
    steps = block.steps(method.dot)
    return method.unpack(block, half, steps) + method.factors(half, steps)


class _Task:
    """The multiplication of one part by one matrix. A `number` counts the part's panels, and a `column` their sums."""

    def __init__(
        self,
        matrix: MatrixOperand,
        tensors: list[Buffer],
        part: Part,
        activations: RotatedActivations,
        sums: Buffer,
        isa: InstructionSet,
    ) -> None:
        self._matrix = matrix
        self._tensors = tensors
        self._part = part
        self._activations = activations
        self._sums = sums
        self._isa = isa
        bits = matrix.format.bits  # which is also the cache lines in a group of one strip
        panel_lines = 4 * bits * count_blocks(matrix.inputs)
        self._first_line = opaque(part.panel(0) * panel_lines + part.first_strip % 2 + isa.lines_ahead)
        self._to_other_line = opaque(tirx.Select(part.strips == MAX_STRIPS, part.gap * panel_lines, index(bits)))

    def clear(self, method: Method, span: Expr) -> None:
        """Start each sum from minus what the method's offset will add to it."""
        part = self._part
        with loop(part.tokens) as token, loop((part.strips + 1) // 2) as number:
            total = load(self._activations.totals, part.first_token + token, span) if method.offset else 0
            store(self._sums, number * PANEL_ROWS + token, 0, value=splat(-method.offset * total, PANEL, "int32"))

    def gemv(self, method: Method, block: Expr, width: int) -> None:
        """Add one block to the sums of whole panels, or of a lone strip, unpacking it in registers as it is used."""
        part = self._part
        lanes = self._isa.lanes
        columns = range(0, width, lanes)
        panels, start = (part.strips // 2, 0) if width == PANEL else (1, let(part.column(0)))
        half_quarters = opaque(2 // index(panels))
        if method.sums:
            with loop(panels) as number:
                panel = self._block(number, block, start)
                self._prefetch_steps(panel)
                with loop(len(columns)) as vector:
                    steps = replace(panel, column=start + vector * lanes).steps(method.dot)
                    for row, factor in enumerate(method.factors(0, steps) + method.factors(1, steps)):
                        store(self._sums, SPARE + 2 * number * method.sums + row, vector * lanes, value=factor)

        def add(tokens: list[Expr]) -> None:
            with loop(panels) as number:
                panel = self._block(number, block, start)
                for half in _halves(unrolled=len(tokens) == 1 and len(columns) <= MAX_UNROLLED_VECTORS):
                    rows = [SPARE + (2 * number + half) * method.sums + i for i in range(method.sums)]
                    vectors = [
                        method.unpack(replace(panel, column=start + column), half, None)
                        + [load(self._sums, row, column, lanes=lanes) for row in rows]
                        for column in columns
                    ]
                    quarter = 4 * block + 2 * number + half * half_quarters
                    prefetch_some = partial(self._prefetch_codes, quarter, width, method.words)
                    self._add_group(method, 2 * block + half, vectors, number, 0, tokens, prefetch_some)

        if width == STRIP:
            with loop(part.tokens) as token:
                add([token])
            return
        with loop(opaque(part.tokens // 2)) as pair:
            add([2 * pair, 2 * pair + 1])
        with when(part.tokens % 2 == 1):
            add([part.tokens - 1])

    def gemm(self, method: Method, block: Expr) -> None:
        """Add one block to whole panels' sums, unpacking it once for all the tokens."""
        part = self._part
        lanes = self._isa.lanes
        tile = self._isa.tiles[Packing.PLANES]
        tiles = opaque(part.tokens // tile.tokens)
        with loop(2) as half, loop(part.strips // 2) as number:
            group = 2 * block + half
            panel = self._block(number, block, 0)
            self._prefetch_steps(panel)
            with loop(PANEL // lanes // tile.vectors) as share:

                def unpack(vector: Expr) -> list[Expr]:
                    in_panel = share * tile.vectors + vector
                    self._prefetch_codes(2 * group + number, PANEL, PANEL // lanes, in_panel)
                    own = replace(panel, column=let(in_panel * lanes))
                    return _unpack(method, own, half)

                vectors = self._keep(method, unpack)
                add = partial(self._add_group, method, group, vectors, number, share * tile.vectors * lanes)
                with loop(tiles) as turn:
                    add([turn * tile.tokens + i for i in range(tile.tokens)])
                with loop(part.tokens % tile.tokens) as i:
                    add([tiles * tile.tokens + i])

    def scale(self, products: Buffer, span: Expr) -> None:
        """Turn a span's sums into floats, and add them to those of the spans before it."""
        part = self._part
        with loop(part.strips) as strip:
            scales = let(load(self._tensors[1], part.panel(strip), part.column(strip), lanes=STRIP))
            with loop(part.tokens) as token:
                exact = load(self._sums, strip // 2 * PANEL_ROWS + token, strip % 2 * STRIP, lanes=STRIP)
                scale = splat(load(self._activations.scales, part.first_token + token), STRIP)
                scaled = cast("float32", exact) * scales * scale
                if count_blocks(self._matrix.inputs) > SPAN_BLOCKS:
                    so_far = load(products, token, strip * STRIP, lanes=STRIP)
                    scaled += tirx.Select(span > 0, so_far, splat(0.0, STRIP))
                store(products, token, strip * STRIP, value=scaled)

    def _block(self, number: Expr, block: Expr, column: Expr) -> Block:
        panel = let(self._part.panel(2 * number))
        return Block(self._matrix.format, self._tensors, panel, block, column, self._isa.lanes)

    def _keep(self, method: Method, unpack: Callable[[Expr], list[Expr]]) -> list[list[Expr]]:
        """Unpack each of a tile's vectors, into registers if they fit, and else into the spare rows.

        Anywhere else in memory, LLVM would lift their loads out of the loop over tokens only to spill them.
        """
        lanes = self._isa.lanes
        tile = self._isa.tiles[Packing.PLANES]
        rows = method.words * method.variants + method.sums
        if tile.vectors * (rows + tile.tokens) <= self._isa.accumulators + SPARE_REGISTERS:
            return [[let(word) for word in unpack(vector)] for vector in range(tile.vectors)]
        with loop(tile.vectors) as vector:
            for row, word in enumerate(unpack(vector)):
                store(self._sums, SPARE + row, vector * lanes, value=word)
        return [
            [load(self._sums, SPARE + row, vector * lanes, lanes=lanes) for row in range(rows)]
            for vector in range(tile.vectors)
        ]

    def _add_group(
        self,
        method: Method,
        group: Expr,
        vectors: Sequence[Sequence[Expr]],
        number: Expr,
        first_column: Expr,
        tokens: Sequence[Expr],
        before_word: Callable[[int], None] = lambda word: None,
    ) -> None:
        """Add one group's products to the sums of a tile of tokens and vectors."""
        lanes = self._isa.lanes
        records = self._activations.records[self._matrix.format, method]
        starts = [opaque(records.start(self._part.first_token + token, group)) for token in tokens]
        rows = [let(number * PANEL_ROWS + token) for token in tokens]
        columns = [let(index(first_column + i * lanes)) for i in range(len(vectors))]

        def read(start: Expr, word: int) -> Expr:
            if lanes == 4 and word < method.words:  # Arm's dot product can take its inputs from any lane
                return let(shuffle([load(records.words, start + (word - word % 4), lanes=4)], [word % 4] * 4))
            return let(splat(load(records.words, start + word), lanes))

        def add_variant(method: SignTable, start: Expr, totals: list[Expr], word: int) -> list[Expr]:
            place = let(records.byte(start + 2 * method.words, word) * (PANEL // VARIANT_STEP))
            row = SPARE + word * method.variants
            weights = [load(self._sums, row, place + i * lanes, lanes=lanes) for i in range(len(totals))]
            return method.add_signed(totals, weights, read(start, word), read(start, method.words + word))

        def add_words(totals: list[list[Expr]], words: range) -> None:
            for word in words:
                before_word(word)
                if isinstance(method, SignTable):
                    totals[:] = [add_variant(method, *own, word) for own in zip(starts, totals, strict=True)]
                    continue
                weights = [let(vector[word]) for vector in vectors]
                for start, own in zip(starts, totals, strict=True):
                    own[:] = method.add(own, weights, read(start, word))

        if not method.sums:
            totals = [[load(self._sums, row, column, lanes=lanes) for column in columns] for row in rows]
            add_words(totals, range(method.words))
            for row, own in zip(rows, totals, strict=True):
                for column, total in zip(columns, own, strict=True):
                    store(self._sums, row, column, value=total)
        # A row's sums stay in registers from one run to the next, if there are enough.
        has_room = 2 * len(rows) * len(columns) <= self._isa.accumulators
        held: dict[tuple[int, int], Expr] = {}
        for i in range(method.sums):
            totals = [[bitcast(method.sum_type, read(start, method.words + i))] * len(vectors) for start in starts]
            add_words(totals, range(i * method.words // method.sums, (i + 1) * method.words // method.sums))
            steps = [let(vector[method.words + i]) for vector in vectors]
            for t, v in product(range(len(rows)), range(len(columns))):
                so_far = held.get((t, v), load(self._sums, rows[t], columns[v], lanes=lanes))
                total = so_far + method.dot.multiply(totals[t][v], steps[v])
                if has_room and i + 1 < method.sums:
                    held[t, v] = pinned(total)
                else:
                    store(self._sums, rows[t], columns[v], value=total)

    def _prefetch_codes(self, quarter: Expr, width: int, turns: int, turn: Expr) -> None:
        """Prefetch one of `turns` shares of as many lines as `width` outputs' group has, for a `quarter` of a block.

        Two panels are asked for by turns, and a lone strip has every other line. Past a panel lies the next task's.
        """
        bits = self._matrix.format.bits
        first = turn * bits // turns
        count = (turn + 1) * bits // turns - first if isinstance(turn, int) else ceil_div(bits, turns)
        start = self._first_line + quarter * bits
        for i in (first + i for i in range(count)):
            for line in (start + i, start + i + self._to_other_line) if width == PANEL else (start + 2 * i,):
                prefetch(self._tensors[0], 0, 0, 0, 0, line * LINE_WORDS)

    def _prefetch_steps(self, block: Block) -> None:
        if self._matrix.format.steps:
            prefetch(self._tensors[2], block.panel, block.number + BLOCKS_AHEAD, 0)
