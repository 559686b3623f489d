"""A matmul's input for rotated weights: smoothed, rotated, and quantized to int8 with one scale a token.

    records   [group, token, record] int32: a group's codes as its `Method` takes them, and then the start of each sum
    scales    [token] float32
    totals    [token, span] int32: the sum of a span's codes

Groups come first because they are the matmul's outer loop. Each format and method has records of its own.

Many threads share a long lone row in two loops. In the first, each finds the peak of its piece. In the second, it
rotates the piece again, which is quicker than fetching it from another core, and quantizes it. The bits are the same.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.quantize.formats import GROUP, Format
from precast.quantize.rotation import BLOCK, count_blocks
from precast.targets.codegen.tir import (
    ABSMAX_EPSILON,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    lanes_of,
    let,
    load,
    loop,
    magnitude_bits,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rotated_dots import Method, choose_methods
from precast.targets.cpu.vector import (
    allocate_lines,
    fma,
    nearest_integer,
    parallel,
    pool_threads,
    reduce_lanes,
    shuffle,
    take_lanes,
)
from precast.targets.layout.rotated import code_offset
from precast.targets.layout.tiling import ceil_div

SPAN_BLOCKS = 2**17 // BLOCK  # the most that share an int32 sum: 2**17 * 128 * 127 is below 2**31
STACK_BLOCKS = 2**16 // BLOCK  # a longer row is not rotated on a thread's stack
PIECES = 16  # of a lone row, given as many threads
MIN_CUT_BLOCKS = 2**13 // BLOCK  # a shorter row takes one thread about as long as two parallel loops take to start
HADAMARD_SCALE = BLOCK**-0.5

Reader = Callable[[Expr, int], Expr]
"""Loads a vector of one row, given its first feature and its lanes."""


def hadamard(block: Expr) -> Expr:
    """Return the rotation of one block of floats, but for its factor of `HADAMARD_SCALE`."""
    stride = 1
    while stride < BLOCK:
        block = let(block)
        signs = shuffle([splat(1.0, BLOCK), splat(-1.0, BLOCK)], [BLOCK if i & stride else 0 for i in range(BLOCK)])
        block = fma(block, signs, shuffle([block], [i ^ stride for i in range(BLOCK)]))
        stride *= 2
    return let(block)


@contextmanager
def spans(inputs: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loop over the spans of a row, yielding each one's number, its first block and how many blocks it has."""
    blocks = count_blocks(inputs)
    with loop(ceil_div(blocks, SPAN_BLOCKS)) as span:
        first = span * SPAN_BLOCKS
        yield span, first, blocks if blocks <= SPAN_BLOCKS else tirx.min(index(SPAN_BLOCKS), blocks - first)


@dataclass(frozen=True)
class Piece:
    """The blocks of a row that one task prepares: all of them, unless the row `is_cut`."""

    is_cut: Expr
    is_early: Expr  # whether this is the first of a cut row's two loops
    number: Expr
    first: Expr
    blocks: Expr
    peaks: Buffer  # [piece], as the bits of floats
    totals: Buffer  # [piece]


class Records:
    """The codes of `count` rows, in the form that one format's methods take."""

    def __init__(self, format: Format, method: Method, count: Expr, max_count: int, inputs: int) -> None:
        self._offset = code_offset(format)
        self._method = method
        self._count = count
        self._size = method.words + method.extra + method.sums
        self.words = allocate((count_blocks(inputs) * BLOCK // GROUP * max_count * self._size,), "int32", "global")

    def start(self, token: Expr, group: Expr) -> Expr:
        """Return where a record starts in `words`."""
        return (group * self._count + token) * self._size

    def byte(self, word: Expr, number: int) -> Expr:
        """Load byte `number`, counted from a word of `words`, as an index."""
        flat = T.decl_buffer([4 * self.words.shape[0]], "uint8", data=self.words.data)
        return index(load(flat, 4 * word + number))

    def write(self, tokens: Sequence[Expr], block: Expr, codes: Expr, lanes: int) -> None:
        """Store one block's codes for each of `tokens`."""
        method = self._method
        order = [first + i for first in (0, GROUP) for i in method.order]
        words = let(bitcast("int32", shuffle([let(cast("int8", codes))], order)))
        parts = method.encode(words) + ([self._starts(words, lanes)] if method.sums else [])
        for token in tokens:
            for half in range(2):
                start = let(self.start(token, 2 * block + half))
                for part in parts:
                    count = lanes_of(part) // 2
                    store(self.words, start, value=take_lanes(part, half * count, count))
                    start += count

    def _starts(self, words: Expr, lanes: int) -> Expr:
        """Return minus what the codes' offset adds to each of a block's sums."""
        dot = self._method.dot
        dtype = self._method.sum_type
        offsets = splat(self._offset * 0x01010101, lanes, "int32")
        firsts = range(0, lanes_of(words), lanes)
        shares = [dot.start(lanes) - dot.add(dot.start(lanes), offsets, take_lanes(words, i, lanes)) for i in firsts]
        starts = let(shuffle([bitcast("int32", share) for share in shares], range(lanes_of(words))))
        while lanes_of(starts) > 2 * self._method.sums:
            even, odd = (bitcast(dtype, shuffle([starts], range(i, lanes_of(starts), 2))) for i in range(2))
            starts = let(bitcast("int32", even + odd))
        return starts


class RotatedActivations:
    """The buffers of rotated activations for `count` rows. A GEMV's records are written only `for_gemv`."""

    def __init__(
        self, formats: Sequence[Format], count: Expr, max_count: int, inputs: int, isa: InstructionSet, for_gemv: Expr
    ) -> None:
        self.for_gemv = for_gemv
        self.is_long = MIN_CUT_BLOCKS <= count_blocks(inputs) <= STACK_BLOCKS  # and still one span
        self._inputs = inputs
        self._lanes = isa.lanes
        methods = {format: choose_methods(format, isa) for format in formats}
        self._needed: dict[tuple[Format, Method], Expr] = {}  # whether any task of the step may take that method
        for format, (gemv, gemm) in methods.items():
            self._needed[format, gemv] = for_gemv
            self._needed[format, gemm] = gemm == gemv or count > gemv.gemv_tokens
        self.records = {key: Records(*key, count, max_count, inputs) for key in self._needed}
        self.scales = allocate((max_count,), "float32", "global")
        self.totals = None  # only a method with an offset needs them
        if any(gemm.offset for _, gemm in methods.values()):
            self.totals = allocate((max_count, ceil_div(count_blocks(inputs), SPAN_BLOCKS)), "int32", "global")

    @contextmanager
    def pieces(self, rows: Expr) -> Iterator[tuple[Expr, Piece]]:
        """Write the parallel loops over rows that are long enough to cut, and yield a task's row and its piece."""
        blocks = count_blocks(self._inputs)
        is_cut = opaque(tirx.all(rows == 1, pool_threads() >= PIECES))
        pieces = opaque(tirx.Select(is_cut, index(PIECES), index(1)))
        peaks, totals = (allocate((PIECES,), "int32", "global") for _ in range(2))
        with loop(1 + index(is_cut)) as turn, parallel(rows * pieces) as task:
            number = opaque(task % pieces)
            first, end = (opaque(edge * blocks // pieces) for edge in (number, number + 1))
            is_early = opaque(turn < index(is_cut))
            yield opaque(task // pieces), Piece(is_cut, is_early, number, first, end - first, peaks, totals)
        if self.totals is not None:
            with when(is_cut):
                store(self.totals, 0, 0, value=reduce_lanes(tirx.Add, load(totals, 0, lanes=PIECES)))

    def write(self, tokens: Sequence[Expr], read: Reader, smoothing: Buffer, expert: Expr, piece: Piece | None) -> None:
        """Smooth, rotate and quantize one row, or a piece of it, and store it for each of `tokens`."""
        if piece is None:
            rotated, peak = self._rotate(read, smoothing, expert, 0, count_blocks(self._inputs))
            inverse_scale = self._write_scale(tokens, peak, True)
            with spans(self._inputs) as (span, first, blocks):
                total = self._quantize(tokens, rotated, inverse_scale, first, blocks)
                for token in tokens if self.totals is not None else ():
                    store(self.totals, token, span, value=total)
            return
        rotated, peak = self._rotate(read, smoothing, expert, piece.first, piece.blocks)
        with when(piece.is_early):
            store(piece.peaks, piece.number, value=peak)
        with when(tirx.Not(piece.is_early)):
            largest = Variable(peak)
            with when(piece.is_cut):
                largest.set(reduce_lanes(tirx.max, load(piece.peaks, 0, lanes=PIECES)))
            inverse_scale = self._write_scale(tokens, largest.get(), piece.number == 0)
            total = self._quantize(tokens, rotated, inverse_scale, piece.first, piece.blocks)
            with when(piece.is_cut):
                store(piece.totals, piece.number, value=total)
            for token in tokens if self.totals is not None else ():
                with when(tirx.Not(piece.is_cut)):
                    store(self.totals, token, 0, value=total)

    def _write_scale(self, tokens: Sequence[Expr], peak: Expr, is_owner: Expr) -> Expr:
        """Return what a row is multiplied by to give its codes. The task that `is_owner` stores its scale."""
        absmax = let(bitcast("float32", peak) + splat(ABSMAX_EPSILON, 1))
        with when(is_owner):
            for token in tokens:
                store(self.scales, token, value=absmax * splat(HADAMARD_SCALE / 127, 1))
        return let(splat(127.0, 1) / absmax)

    def _quantize(
        self, tokens: Sequence[Expr], rotated: Buffer, inverse_scale: Expr, first: Expr, blocks: Expr
    ) -> Expr:
        """Store the records of some blocks, and return the sum of their codes."""
        total = Variable(splat(0, self._lanes, "int32"))
        with loop(blocks) as i:
            values = load(rotated, (first + i) * BLOCK, lanes=BLOCK)
            codes = let(nearest_integer(values * splat(inverse_scale, BLOCK)))
            for key, records in self.records.items():
                with when(self._needed[key]):
                    records.write(tokens, first + i, codes, self._lanes)
            total.set(total.get() + reduce_lanes(tirx.Add, codes, self._lanes))
        return reduce_lanes(tirx.Add, total.get())

    def _rotate(self, read: Reader, smoothing: Buffer, expert: Expr, first: Expr, blocks: Expr) -> tuple[Buffer, Expr]:
        """Return a row with these blocks rotated, and the bits of their peak: not finite if any input is not."""
        shape = (count_blocks(self._inputs) * BLOCK,)
        rotated = allocate_lines(shape) if shape[0] <= STACK_BLOCKS * BLOCK else allocate(shape, "float32", "global")
        largest = Variable(splat(0, self._lanes, "int32"))
        with loop(blocks) as i:
            start = (first + i) * BLOCK
            scales = cast("float32", load(smoothing, expert, start, lanes=BLOCK))
            values = hadamard(read(start, BLOCK) * scales)
            store(rotated, start, value=values)
            largest.set(tirx.max(largest.get(), reduce_lanes(tirx.max, magnitude_bits(values), self._lanes)))
        return rotated, reduce_lanes(tirx.max, largest.get())
