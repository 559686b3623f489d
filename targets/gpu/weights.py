"""A matrix's tiles in shared memory, and their way from there to a matrix instruction's left operand.

A stage holds some blocks of 64 inputs of some panels, as the plan stores them, so weights are never reordered:

    codes    [slot, panel, group, ...]     with gaps, so that the four runs of a block lie in different banks
    others   [slot * panel, row, column]   each of the format's other tensors that change along the inputs

A lane takes neighbouring columns of a panel, which it loads at once, and a run of 16 inputs of each, which share a step
or a scale in every format. It decodes them in registers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx_ir import DataType
from tvm import tirx

from precast.quantize.formats import GROUP, STEP_GROUP
from precast.quantize.rotation import BLOCK, count_blocks
from precast.targets import ops
from precast.targets.codegen.loads import Panel, codebook_value, gather_quad
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    allocate,
    bitcast,
    cast,
    index,
    let,
    load,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.gpu.activations import INPUT_BYTES, element_of
from precast.targets.gpu.dequantize import load_group
from precast.targets.gpu.device import Thread, filled, unrolled
from precast.targets.gpu.fragments import LEFT_ROWS, Element
from precast.targets.gpu.pipeline import CHUNK, CHUNK_WORDS, Copy, load_words, view
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.panels import PanelLayout
from precast.targets.layout.rotated import code_offset, planes
from precast.targets.layout.tiling import ceil_div

RUN = STEP_GROUP
RUNS = BLOCK // RUN
QUADS = RUN // 4
GAP = 2  # chunks before a group's second run, and again after it
STEP_TABLE = 16
NIBBLE_UNIT = 2.0**-9  # the most that a float16 factor can make of the least subnormal
NIBBLES = 0x000F000F  # the lowest of each half of a word
MIDDLE_NIBBLE = 8
LONGEST_SPAN = 256  # inputs that share a scale, short of a whole row

Multiply = Callable[[Buffer, Expr, Buffer], None]
"""`multiply(sums, first, right)` adds the products with some tokens to [panel, 16 rows, own sums] from `first` on."""


def _chunks(matrix: ops.MatrixOperand, inputs: int) -> list[int]:
    """Return the size of each tensor of one panel that has that many inputs."""
    tensors = PanelLayout().matrix_tensors(replace(matrix, outputs=PANEL, inputs=inputs, experts=1))
    return [tensor.nbytes // CHUNK for tensor in tensors]


def _twice(value: float) -> Expr:
    """Return a word with a float16 in both halves."""
    return splat(int(np.full(2, value, np.float16).view(np.int32)[0]), 1, "int32")


def staged_chunks(matrix: ops.MatrixOperand, depth: int) -> dict[int, int]:
    """Return the chunks of shared memory that `depth` blocks of a panel take, by the number of each staged tensor."""
    sizes = dict(enumerate(_chunks(matrix, depth * BLOCK)))
    sizes[0] += depth * BLOCK // GROUP * 2 * GAP
    return {i: sizes[i] for i in ((0, 2) if matrix.format.steps else (0,))} if matrix.format.is_rotated else sizes


@dataclass(frozen=True)
class Staging:
    """Where a matrix's tiles are in a block's shared memory, and their sizes."""

    shared: Buffer
    first_chunk: int
    stages: int
    panels: int
    depth: int


class StagedMatrix:
    """One matrix as a thread sees it. Of the panels from `first_panel` on, those after `last_panel` repeat it."""

    def __init__(
        self,
        matrix: ops.MatrixOperand,
        args: Arguments,
        thread: Thread,
        staging: Staging,
        first_panel: Expr,
        last_panel: Expr,
        first_step: Expr,
    ) -> None:
        self.element = element_of(matrix.format, thread.vendor)
        self._matrix = matrix
        self._format = matrix.format
        self._thread = thread
        self._vendor = thread.vendor
        self._staging = staging
        self._columns = PANEL // thread.vendor.fragments.lines  # of one lane
        self._line = thread.vendor.fragments.line(thread.number)
        self._group_chunks = _chunks(matrix, BLOCK)[0] // 2
        self._has_nibbles = matrix.format.bits == 4 and (matrix.format.has_zeros or matrix.format.has_mins)
        self._tensors = list(args.packed(matrix))
        self.copies = []
        self._starts = {}
        start = staging.first_chunk
        for number, size in staged_chunks(matrix, staging.depth).items():
            self._starts[number] = start
            self.copies.append(self._copy(number, start, size, first_panel, last_panel, first_step))
            dtype = str(self._tensors[number].dtype)
            rows = size * CHUNK * 8 // (self._tensors[number].dtype.bits * PANEL)
            if number and not matrix.format.is_rotated:
                shape = (staging.stages * staging.panels, rows, PANEL)
                self._tensors[number] = view(staging.shared, dtype, shape, start)
            start += staging.stages * staging.panels * size
        self.end_chunk = start
        self._steps = self._step_table() if self._format.steps else None

    def _copy(self, number: int, start: int, size: int, first_panel: Expr, last_panel: Expr, first_step: Expr) -> Copy:
        """Return the copy of one tensor. Past its end its last chunk repeats, which is finite and meets zeros."""
        matrix, staging = self._matrix, self._staging
        inputs = staging.depth * BLOCK
        chunks, whole = (_chunks(matrix, n)[number] for n in (inputs, matrix.inputs))
        # A scale may serve several steps, or all of them.
        span = max(inputs, LONGEST_SPAN)
        growth = _chunks(matrix, 2 * span)[number] - _chunks(matrix, span)[number]
        period = chunks * (span // inputs) // growth if growth else 0
        is_ragged = period == 1 and count_blocks(matrix.inputs) // staging.depth * chunks > whole
        first_plane = planes(self._format.bits)[0][1] if self._format.is_quantized else self._format.bits
        second_run = first_plane * PANEL // CHUNK_WORDS // 2

        def locate(origin: Expr, step: Expr) -> Callable[[Expr], Expr]:
            first = (first_step + step) // period * chunks if period else 0
            return lambda chunk: origin + (tirx.min(first + chunk, index(whole - 1)) if is_ragged else first + chunk)

        def place(slot: Expr, panel: Expr, chunk: Expr) -> Expr:
            if number == 0:
                is_second = index(chunk % self._group_chunks >= second_run)
                chunk += (chunk // self._group_chunks * 2 + is_second) * GAP
            return start + (slot * staging.panels + panel) * size + chunk

        def origin(panel: Expr) -> Expr:
            return tirx.min(first_panel + panel, last_panel) * whole

        source = self._tensors[number]
        return Copy(
            self._thread, staging.shared, source, staging.panels, chunks, origin=origin, locate=locate, place=place
        )

    def _step_table(self) -> Buffer:
        table = allocate((STEP_TABLE,), "int32", "shared")
        with when(self._thread.number < STEP_TABLE):
            step = codebook_value(self._format.steps, let(cast("int32", self._thread.number)))
            store(table, self._thread.number, value=step)
        return table

    def decode(self, slot: Expr, first_panel: Expr, panels: int, block: Expr, run: Expr) -> Multiply:
        """Decode a run of a block for this lane's columns of some of the stage's panels."""
        fragments = self._vendor.fragments
        first = slot * self._staging.panels + first_panel
        if self.element is Element.FLOAT8:
            return self._load_float8(first, panels, block, run)
        size = QUADS * INPUT_BYTES[self.element]
        left = allocate((panels * self._columns, size), "int32")
        with unrolled(panels) as i:
            panel = first + i
            words = self._load_run(panel, block, run)
            steps = self._load_steps(panel, block, run) if self._format.steps else None
            levels = self._load_levels(panel, block, run) if self._has_nibbles else None
            with unrolled(self._columns) as own:
                if self._format.is_rotated:
                    decoded = self._integers(words, steps, own)
                elif levels is not None:
                    decoded = self._nibbles(words, levels, own)
                else:
                    decoded = self._halves(words, panel, block, run, own)
                for number, word in enumerate(decoded):
                    store(left, i * self._columns + own, number, value=word)

        def multiply(sums: Buffer, first_sum: Expr, right: Buffer) -> None:
            count = fragments.words(self.element)
            with unrolled(panels * PANEL // LEFT_ROWS) as tile:
                rows = [tile * fragments.own_rows + row for row in range(fragments.own_rows)]
                for part in (range(start, start + count) for start in range(0, size, count)):
                    operands = [[load(left, row, i) for i in part] for row in rows], [load(right, i) for i in part]
                    self._vendor.multiply(self.element, sums, first_sum + tile * fragments.own_sums, *operands)

        return multiply

    def _group_start(self, panel: Expr, block: Expr, half: Expr) -> Expr:
        """Return the chunk where a group's codes start."""
        group = (panel * self._staging.depth + block) * 2 + half
        return self._staging.first_chunk + group * (self._group_chunks + 2 * GAP)

    def _load_run(self, panel: Expr, block: Expr, run: Expr) -> Buffer:
        """Return the words that hold a run: [input, columns] for floats, and else [word of the planes, column].

        In the planes, the run is put where a group's first would be.
        """
        bits = self._format.bits
        start = self._group_start(panel, block, run // 2)
        second = run % 2
        if not self._format.is_quantized:
            count = self._columns * bits // 32
            words = allocate((RUN * count,), "int32")
            first = (start + second * (self._group_chunks // 2 + GAP)) * (CHUNK_WORDS // count) + self._line
            with unrolled(RUN) as i:
                load_words(words, i * count, self._staging.shared, first + i * (PANEL // self._columns), count)
            return words
        count = self._columns
        words = filled(bits * count, splat(0, 1, "int32"))
        for low, width in planes(bits):
            for i in range(max(width // 2, 1)):
                chunk = (
                    start + (low + second * (width // 2) + i) * (PANEL // CHUNK_WORDS) + GAP * (1 if low else second)
                )
                position = chunk * (CHUNK_WORDS // count) + self._line
                load_words(words, (low + i) * count, self._staging.shared, position, count)
            if width == 1:  # both runs are in one word
                with unrolled(count) as own:
                    shifted = load(words, low * count + own) >> cast("int32", second * QUADS)
                    store(words, low * count + own, value=shifted)
        return words

    def _halves(self, words: Buffer, panel: Expr, block: Expr, run: Expr, own: Expr) -> list[Expr]:
        """Return one column's run as pairs of float16, in the order of `activations.py`."""
        format = self._format
        column = self._line * self._columns + own

        def word(number: int) -> Expr:
            return load(words, number * self._columns + own)

        if format.is_quantized:
            staged = _StagedRun(self._matrix, self._tensors, panel, 1, word, run % 2 if format.run < GROUP else 0)
            weights = load_group(staged, block * 2 + run // 2, column)
            floats = [weights.code(i) * weights.scale for i in range(RUN)]
        else:
            floats = [self._float(words, i, own) for i in range(RUN)]
        return [self._vendor.pack_halves(floats[i], floats[i + 2]) for i in range(RUN) if i % 4 < 2]

    def _load_steps(self, panel: Expr, block: Expr, run: Expr) -> Buffer:
        """Return the step of each of this lane's columns."""
        step_bits = self._format.step_bits
        count = ceil_div(self._columns * RUNS * step_bits, 32)
        first_bit = ((panel * self._staging.depth + block) * PANEL + self._line * self._columns) * RUNS * step_bits
        words = allocate((count,), "int32")
        load_words(words, 0, self._staging.shared, (self._starts[2] * CHUNK * 8 + first_bit) // 32 // count, count)
        shift = cast("int32", first_bit % 32 + run * step_bits)
        steps = allocate((self._columns,), "int32")
        for own in range(self._columns):
            word, bit = divmod(own * RUNS * step_bits, 32)
            store(steps, own, value=load(self._steps, load(words, word) >> shift >> bit & (1 << step_bits) - 1))
        return steps

    def _integers(self, words: Buffer, steps: Buffer | None, own: Expr) -> list[Expr]:
        """Multiply four codes by their step at once. Each product plus 128 fits its byte, so none carries."""
        format = self._format
        quads = [gather_quad(lambda i: load(words, i * self._columns + own), format.bits, x) for x in range(QUADS)]
        if steps is None:
            return quads
        unsigned = partial(splat, lanes=1, dtype="uint32")
        step = cast("uint32", load(steps, own))
        bias = let(step * unsigned(-code_offset(format) * 0x01010101 % 2**32) + unsigned(0x80808080))
        return [cast("int32", (cast("uint32", quad) * step + bias) ^ unsigned(0x80808080)) for quad in quads]

    def _load_levels(self, panel: Expr, block: Expr, run: Expr) -> Buffer:
        """Return [column, 3] for `_nibbles`: an offset, a scale and a base, each twice in a word, as float16."""
        levels = allocate((self._columns, 3), "int32")
        by_column = self._from_zeros if self._format.has_zeros else self._from_mins
        for own, words in enumerate(by_column(panel, block, run // 2)):
            for i, word in enumerate(words):
                store(levels, own, i, value=word)
        return levels

    def _from_zeros(self, panel: Expr, block: Expr, half: Expr) -> Iterator[list[Expr]]:
        """Convert two columns' zero points or scales at once. Both conversions are exact."""
        vendor, shared, count = self._vendor, self._staging.shared, self._columns // 2
        row = panel * self._staging.depth + block
        first = self._line * self._columns
        scales = allocate((count,), "int32")
        position = (self._starts[1] * CHUNK_WORDS + (row * 2 + half) * (PANEL // 2)) // count + self._line
        load_words(scales, 0, shared, position, count)
        zeros = load(shared, self._starts[2] * CHUNK_WORDS + row * (PANEL // 4) + first // 4)
        zeros = let(zeros >> cast("int32", first % 4 * 8 + half * 4))
        for own in range(self._columns):
            offsets = vendor.fma_halves(zeros >> own % 2 * 8 & NIBBLES, _twice(-NIBBLE_UNIT * 2**24), _twice(-0.0))
            stretched = vendor.fma_halves(load(scales, own // 2), _twice(1 / NIBBLE_UNIT), _twice(-0.0))
            yield [vendor.repeat_half(offsets, own // 2), vendor.repeat_half(stretched, own % 2), _twice(-0.0)]

    def _from_mins(self, panel: Expr, block: Expr, half: Expr) -> Iterator[list[Expr]]:
        """Count from the middle code, since a scale and a min that were each rounded would nearly cancel there."""
        staged = Panel(self._matrix, self._tensors, panel, lanes=1)
        for own in range(self._columns):
            place = block * 2 + half, self._line * self._columns + own
            scale = let(staged.scales(*place))
            middle = scale * splat(float(MIDDLE_NIBBLE), 1) - staged.mins(*place)
            both = opaque(self._vendor.pack_halves(scale * splat(1 / NIBBLE_UNIT, 1), middle))
            yield [_twice(-MIDDLE_NIBBLE * NIBBLE_UNIT), *(self._vendor.repeat_half(both, i) for i in range(2))]

    def _nibbles(self, words: Buffer, levels: Buffer, own: Expr) -> list[Expr]:
        """Decode two codes at once, as `(code * NIBBLE_UNIT + offset) * scale + base`.

        A nibble left where it is, in either half of a word, is a subnormal float16.
        """
        offset, scale, base = (load(levels, own, i) for i in range(3))
        halves = []
        for quad in range(QUADS):
            word, bit = load(words, quad // 2 * self._columns + own), quad % 2 * 4
            stretch = _twice(NIBBLE_UNIT * 2 ** (24 - bit))
            for shift in (0, 8):
                codes = self._vendor.fma_halves(word >> shift & NIBBLES << bit, stretch, offset)  # exact
                halves.append(self._vendor.fma_halves(codes, scale, base))
        return halves

    def _float(self, words: Buffer, i: int, own: Expr) -> Expr:
        if self._format.bits == 32:
            return bitcast("float32", load(words, i * self._columns + own))
        bits = load(words, i * (self._columns // 2) + own // 2) >> cast("int32", own % 2 * 16)
        if self._format.code_type == DataType.BFLOAT16:
            return bitcast("float32", bits << 16)
        return cast("float32", bitcast("float16", cast("uint16", bits)))

    def _load_float8(self, first: Expr, panels: int, block: Expr, part: Expr) -> Multiply:
        """Load a part of each of a block's groups. An instruction takes one group, whose scale then applies to it."""
        fragments = self._vendor.fragments
        count = self._columns
        left = allocate((panels * 2 * 2 * count,), "int32")  # [panel, group, word, column]
        scales = allocate((panels * 2 * count,), "float32")  # [panel, group, column]
        with unrolled(panels) as panel, unrolled(2) as half:
            start = self._group_start(first + panel, block, half) + part // 2 * GAP
            for i in range(2):
                chunk = start + (part * 2 + i) * (PANEL // CHUNK_WORDS)
                position = chunk * (CHUNK_WORDS // count) + self._line
                load_words(left, ((panel * 2 + half) * 2 + i) * count, self._staging.shared, position, count)
            with unrolled(count) as own:
                staged = Panel(self._matrix, self._tensors, first + panel, lanes=1)
                scale = staged.scales(block * 2 + half, self._line * count + own)
                store(scales, (panel * 2 + half) * count + own, value=scale)

        def multiply(sums: Buffer, first_sum: Expr, right: Buffer) -> None:
            with unrolled(panels) as panel, unrolled(PANEL // LEFT_ROWS) as tile, unrolled(2) as half:
                group = panel * 2 + half
                columns = [tile * fragments.own_rows + row for row in range(fragments.own_rows)]
                codes = [[load(left, (group * 2 + i) * count + column) for i in range(2)] for column in columns]
                unscaled = filled(fragments.own_sums, splat(0.0, 1))
                for term in range(2):
                    inputs = [load(right, (half * 2 + term) * 2 + i) for i in range(2)]
                    self._vendor.multiply(self.element, unscaled, 0, codes, inputs)
                for i in range(fragments.own_sums):
                    place = first_sum + (panel * (PANEL // LEFT_ROWS) + tile) * fragments.own_sums + i
                    scale = load(scales, group * count + columns[i // fragments.own_columns])
                    store(sums, place, value=load(unscaled, i) * scale + load(sums, place))

        return multiply


@dataclass(frozen=True)
class _StagedRun(Panel):
    """A panel in shared memory, whose every group starts with one run that is in registers."""

    words: Callable[[int], Expr]
    run: Expr

    def word(self, group: Expr, number: Expr, column: Expr) -> Expr:
        return self.words(number)

    def scales(self, group: Expr, column: Expr, run: int = 0) -> Expr:
        return super().scales(group, column, self.run)

    def mins(self, group: Expr, column: Expr, run: int = 0) -> Expr:
        return super().mins(group, column, self.run)
