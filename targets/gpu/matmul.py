"""The matmul on a GPU's tensor cores, for steps of any size. `Linear`, `HeadLinear` and `MoE` are all made of it.

One launch prepares the activations (`activations.py`), and a second streams them and the weights (`weights.py`) through
shared memory. Weights are the left operand, so a lane's sums are for neighbouring outputs:

    inputs     [slot, token, input]                          in shared memory, for each element that is in use
    sums       [tokens / lines, panel, 16 rows, own sums]    in registers, for each matrix
    partials   [tile, split, matrix, sum, thread]

Where there are too few tiles to fill the GPU, the inputs are split among several blocks too. Each stores its sums in
`partials`, and the last to finish adds them up, in a fixed order, and applies the epilogue.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from precast.quantize.rotation import BLOCK, count_blocks
from precast.runtime.errors import ModelError
from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    let,
    load,
    loop,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.gpu.activations import INPUT_BYTES, Activations, element_of
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, filled, launch, unrolled
from precast.targets.gpu.fragments import Element
from precast.targets.gpu.matmul_tiles import Matrices, Tile, choose_tiles
from precast.targets.gpu.pipeline import CHUNK, CHUNK_WORDS, Copy, load_words, pipeline, view
from precast.targets.gpu.tiles import Tiles
from precast.targets.gpu.weights import QUADS, RUNS, StagedMatrix, Staging
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.tiling import ceil_div

SPLIT_BLOCKS = 2  # the fewest blocks of inputs in a split
MAX_ROTATED_INPUTS = 2**17  # 2**17 * 128 * 127 fits an int32 sum


class RowTiles(Protocol):
    """How a matmul's rows fall into tiles. Each tile's rows share a group: an expert or a head, with its own panels."""

    def count(self, tokens: int) -> Expr:
        """Return how many tiles of that many rows there may be."""

    def locate(self, number: Expr, tokens: int) -> tuple[Expr, Expr, Expr]:
        """Return a tile's first row, the end of its group's rows, and its group. A spare tile has no rows."""

    def source(self, row: Expr, group: Expr) -> Expr:
        """Return the row of the activations that a row multiplies."""


@dataclass(frozen=True)
class Output:
    """Where the products with some matrices go. `value(products, row, group, column)` is the epilogue."""

    buffer: Buffer
    width: int  # of one group
    matrices: Matrices
    value: Callable[[Mapping[ops.MatrixOperand, Expr], Expr, Expr, Expr], Expr]
    are_groups_side_by_side: bool = False  # or else each has rows of its own


def scratch(outputs: Sequence[Matrices], vendor: Vendor, tiles: Tiles, rows: int) -> list[TensorType]:
    """Return the types of a `Matmul`'s working memory, for up to `rows` rows of activations."""
    inputs = outputs[0][0].inputs
    types = [kind for element in _elements(outputs, vendor) for kind in Activations.types(element, rows, inputs)]
    if _most_splits(inputs, 1) == 1:
        return types
    size = max(_partial_size(tile, outputs) for tile in choose_tiles(outputs, vendor, tiles))
    return [*types, TensorType((tiles.blocks, size), "int32"), TensorType((tiles.blocks,), "int32")]


def _elements(outputs: Sequence[Matrices], vendor: Vendor) -> dict[Element, ops.MatrixOperand]:
    """Return the elements in use, each with the first matrix that uses it."""
    elements: dict[Element, ops.MatrixOperand] = {}
    for matrix in (matrix for matrices in outputs for matrix in matrices):
        elements.setdefault(element_of(matrix.format, vendor), matrix)
        if matrix.format.is_rotated and matrix.inputs > MAX_ROTATED_INPUTS:
            raise ModelError(f"A GPU multiplies at most {MAX_ROTATED_INPUTS} rotated inputs. Use a CPU target.")
    return elements


def _most_splits(inputs: int, depth: int) -> int:
    return max(count_blocks(inputs) // max(depth, SPLIT_BLOCKS), 1)


def _partial_size(tile: Tile, outputs: Sequence[Matrices]) -> int:
    return max(len(matrices) * tile.panels(matrices) for matrices in outputs) * PANEL * tile.tokens


class Matmul:
    """The launches that multiply one input by the matrices of some outputs. It takes its scratch from `buffers`."""

    def __init__(
        self, args: Arguments, vendor: Vendor, tiles: Tiles, outputs: Sequence[Output], buffers: Iterator[Buffer]
    ) -> None:
        self.args = args
        self.vendor = vendor
        self.tiles = tiles
        self.outputs = outputs
        self.inputs = outputs[0].matrices[0].inputs
        self._matrices = [output.matrices for output in outputs]
        self.activations = {
            element: Activations(element, matrix, next(buffers), next(buffers))
            for element, matrix in _elements(self._matrices, vendor).items()
        }
        can_split = _most_splits(self.inputs, 1) > 1
        self.partials: Buffer = next(buffers) if can_split else None
        self.arrivals: Buffer = next(buffers) if can_split else None

    def prepare(
        self, rows: Buffer, count: Expr, norm: ops.Norm | None = None, expert: Callable[[Expr], Expr] = lambda _: 0
    ) -> None:
        """Write the launch that prepares `count` rows. `expert(row)` chooses among the rows of smoothing scales."""
        with launch(
            self.vendor, [count], min(self.vendor.max_threads, count_blocks(self.inputs) * WARP_SIZE)
        ) as thread:
            for activations in self.activations.values():
                activations.write(self.args, thread, rows, norm, expert(thread.block[0]))
            if self.arrivals is not None:
                with when(thread.block[0] == 0), thread.strided(self.tiles.blocks) as i:
                    store(self.arrivals, i, value=splat(0, 1, "int32"))

    def multiply(self, rows: RowTiles, size: Expr) -> None:
        """Write a launch for each tile. The one that runs is the first to hold `size` rows, or else the last."""
        tiles = choose_tiles(self._matrices, self.vendor, self.tiles)
        for smaller, tile in zip([0, *(tile.tokens for tile in tiles)], tiles, strict=False):
            with when(size > smaller if tile is tiles[-1] else tirx.all(size > smaller, size <= tile.tokens)):
                self._launch(tile, rows)

    def _launch(self, tile: Tile, rows: RowTiles) -> None:
        counts = [ceil_div(count_panels(x.width), tile.panels(x.matrices)) for x in self.outputs]
        row_tiles = let(rows.count(tile.tokens))
        most = _most_splits(self.inputs, tile.depth)
        can_split = most > 1 and 2 * sum(counts) <= self.tiles.blocks
        wanted = self.tiles.blocks // tirx.max(row_tiles * sum(counts), index(1))
        splits = opaque(tirx.max(tirx.min(wanted, index(most)), index(1))) if can_split else None
        threads = tile.waves * self.vendor.fragments.lanes
        # Blocks that start together share their weights.
        with launch(self.vendor, [row_tiles, sum(counts), *([splits] if can_split else [])], threads) as thread:
            chunks = max(tile.shared_chunks(matrices, self.vendor) for matrices in self._matrices)
            shared = self.vendor.allocate_shared(chunks * CHUNK_WORDS)
            split = (
                _Split(splits, thread.block[2], thread.block[0] * sum(counts) + thread.block[1]) if can_split else None
            )
            first, end, group = map(opaque, rows.locate(thread.block[0], tile.tokens))
            for i, output in enumerate(self.outputs):
                number = thread.block[1] - sum(counts[:i])
                with when(tirx.all(number >= 0, number < counts[i], first < end)):
                    _Block(self, thread, tile, rows, output, number, first, end, group).run(shared, split)


@dataclass(frozen=True)
class _Split:
    """A block's place among those that share a tile's inputs."""

    count: Expr
    number: Expr
    tile: Expr


class _Block:
    """One tile of one output: its `number`th run of panels, and the rows from `first` on that come before `end`."""

    def __init__(
        self,
        matmul: Matmul,
        thread: Thread,
        tile: Tile,
        rows: RowTiles,
        output: Output,
        number: Expr,
        first: Expr,
        end: Expr,
        group: Expr,
    ) -> None:
        self.matmul = matmul
        self.thread = thread
        self.tile = tile
        self.rows = rows
        self.output = output
        self.first = first
        self.end = end
        self.group = group
        self.fragments = fragments = thread.vendor.fragments
        self.elements = {matrix: element_of(matrix.format, thread.vendor) for matrix in output.matrices}
        self.first_panel = number * tile.panels(output.matrices)  # within the group
        wave = thread.number // fragments.lanes
        self.own_panels = tile.own_panels(output.matrices)
        self.own_first_panel = wave % tile.output_waves * self.own_panels  # within the tile
        self.own_first_row = wave // tile.output_waves * (tile.tokens // tile.token_waves)
        self.turns = tile.tokens // tile.token_waves // fragments.lines  # of an instruction's tokens
        self.turn_sums = self.own_panels * PANEL * fragments.lines // fragments.lanes
        self.sums = {
            matrix: filled(self.turns * self.turn_sums, splat(0, 1, "int32" if element is Element.INT8 else "float32"))
            for matrix, element in self.elements.items()
        }

    def run(self, shared: Buffer, split: _Split | None) -> None:
        """Multiply this block's share of the inputs, and store the tile if no other block has yet to."""
        steps = count_blocks(self.matmul.inputs) // self.tile.depth
        if split is None:
            self._accumulate(shared, index(0), index(steps))
            self._store()
            return
        first, end = (
            opaque(index(tirx.truncdiv(cast("int32", (split.number + i) * steps), cast("int32", split.count))))
            for i in range(2)
        )
        self._accumulate(shared, first, let(end - first))
        is_last = Variable(splat(1, 1, "int32"))
        with when(split.count > 1):
            is_last.set(self._exchange(split))
        with when(is_last.get() == 1):
            self._store()

    def _accumulate(self, shared: Buffer, first_step: Expr, steps: Expr) -> None:
        thread, tile, fragments = self.thread, self.tile, self.fragments
        copies: list[Copy] = []
        starts = {}
        end_chunk = 0
        for element in dict.fromkeys(self.elements.values()):
            starts[element] = end_chunk
            copies.append(self._copy_inputs(element, shared, end_chunk, first_step))
            end_chunk += tile.stages * tile.tokens * tile.row_chunks(element, thread.vendor)
        panels = count_panels(self.output.width)
        bounds = self.group * panels + self.first_panel, self.group * panels + panels - 1
        staged = {}
        for matrix in self.sums:
            staging = Staging(shared, end_chunk, tile.stages, tile.panels(self.output.matrices), tile.depth)
            staged[matrix] = StagedMatrix(matrix, self.matmul.args, thread, staging, *bounds, first_step)
            copies += staged[matrix].copies
            end_chunk = staged[matrix].end_chunk
        with (
            pipeline(thread, copies, steps, tile.stages) as (_, slot),
            unrolled(tile.depth) as block,
            loop(RUNS // fragments.parts) as i,
        ):
            run = i * fragments.parts + fragments.part(thread.number)
            decoded = {x: staged[x].decode(slot, self.own_first_panel, self.own_panels, block, run) for x in staged}
            with unrolled(self.turns) as turn:
                row = slot * tile.tokens + self.own_first_row + turn * fragments.lines + fragments.line(thread.number)
                for element, start in starts.items():
                    size = INPUT_BYTES[element]
                    right = allocate((QUADS * size,), "int32")
                    chunk = start + row * tile.row_chunks(element, thread.vendor) + (block * RUNS + run) * size
                    for half in range(size):
                        load_words(right, half * CHUNK_WORDS, shared, chunk + half, CHUNK_WORDS)
                    for matrix in (x for x in staged if staged[x].element is element):
                        decoded[matrix](self.sums[matrix], turn * self.turn_sums, right)

    def _copy_inputs(self, element: Element, shared: Buffer, start: int, first_step: Expr) -> Copy:
        """Return the copy of the activations. Past the last row, that one repeats, and its products are dropped."""
        tile = self.tile
        block_chunks = BLOCK * INPUT_BYTES[element] // CHUNK
        chunks = tile.depth * block_chunks
        stride = tile.row_chunks(element, self.thread.vendor)

        def origin(row: Expr) -> Expr:
            source = self.rows.source(tirx.min(self.first + row, self.end - 1), self.group)
            return source * count_blocks(self.matmul.inputs) * block_chunks + first_step * chunks

        return Copy(
            self.thread,
            shared,
            self.matmul.activations[element].codes,
            tile.tokens,
            chunks,
            origin=origin,
            locate=lambda origin, step: lambda chunk: origin + step * chunks + chunk,
            place=lambda slot, row, chunk: start + (slot * tile.tokens + row) * stride + chunk,
        )

    def _exchange(self, split: _Split) -> Expr:
        """Store the sums, and return 1 if this block is the tile's last to do so. It then has the totals."""
        thread, partials = self.thread, self.matmul.partials
        count = self.turns * self.turn_sums
        first_block = let(split.tile * split.count)
        for number, sums in enumerate(self.sums.values()):
            with unrolled(count) as i:
                place = (number * count + i) * thread.count + thread.number
                store(partials, first_block + split.number, place, value=bitcast("int32", load(sums, i)))
                store(sums, i, value=splat(0, 1, str(sums.dtype)))
        arrived = allocate((1,), "int32", "shared")
        thread.vendor.fence()
        thread.vendor.barrier()
        with when(thread.number == 0):
            store(arrived, 0, value=thread.vendor.increment(self.matmul.arrivals, split.tile) + 1)
            thread.vendor.fence()
        thread.vendor.barrier()
        is_last = let(index(load(arrived, 0)) == split.count)
        with when(is_last):
            thread.vendor.fence()
            with loop(split.count) as other:
                for number, sums in enumerate(self.sums.values()):
                    with unrolled(count) as i:
                        word = load(partials, first_block + other, (number * count + i) * thread.count + thread.number)
                        store(sums, i, value=load(sums, i) + bitcast(str(sums.dtype), word))
        return cast("int32", is_last)

    def _store(self) -> None:
        """Apply the epilogue, and store a lane's neighbouring columns at once where they are aligned."""
        fragments, output = self.fragments, self.output
        count = PANEL // fragments.lines
        with unrolled(self.turns) as turn, unrolled(fragments.own_columns) as own, unrolled(self.own_panels) as i:
            within = turn * fragments.lines + fragments.column(fragments.share(self.thread.number), own)
            row = let(self.first + self.own_first_row + within)
            panel = self.first_panel + self.own_first_panel + i
            first = (panel * fragments.lines + fragments.line(self.thread.number)) * count
            with when(tirx.all(row < self.end, first < output.width)):
                values = allocate((count,), "float32")
                with unrolled(count) as j:
                    place = turn * self.turn_sums + (i * count + j) * fragments.own_columns + own
                    column = tirx.min(first + j, index(output.width - 1)) if output.width % count else first + j
                    products = {x: self._product(x, load(sums, place), row, column) for x, sums in self.sums.items()}
                    store(values, j, value=output.value(products, row, self.group, column))
                origin = self.group * output.width if output.are_groups_side_by_side else 0
                if output.width % count == 0:
                    store(output.buffer, row, origin + first, value=load(values, 0, lanes=count))
                else:
                    with unrolled(count) as j, when(first + j < output.width):
                        store(output.buffer, row, origin + first + j, value=load(values, j))

    def _product(self, matrix: ops.MatrixOperand, total: Expr, row: Expr, column: Expr) -> Expr:
        factor = load(self.matmul.activations[self.elements[matrix]].factors, self.rows.source(row, self.group))
        if not matrix.format.is_rotated:
            return let(total * factor)
        scales = view(self.matmul.args.packed(matrix)[1], "float32")
        scale = load(scales, self.group * count_panels(self.output.width) * PANEL + column)
        return let(cast("float32", total) * factor * scale)
