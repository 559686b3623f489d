"""The matmul kernel on a CPU: normalize and quantize the input, multiply, and apply each output's epilogue.

    input      [tokens, inputs] float32, copied once into the forms that the matrices multiply
    weights    panels of 32 outputs (`layout/panels.py`), so that a vector's lanes are outputs
    products   [token, feature] on a task's stack, so that they are still in cache for the epilogue

`split.py` cuts the work into tasks, and `rotated_matmul.py`, `integer_matmul.py` and `float_matmul.py` have the inner
loops. The products of any LoRA adapters are added before the epilogue, by `adapters.c`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.quantize.formats import GROUP, count_groups
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    allocate,
    index,
    let,
    load,
    loop,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.cpu import float_matmul, integer_matmul, rotated_matmul
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.quantized_activations import QuantizedActivations
from precast.targets.cpu.rotated_activations import Piece, Reader, RotatedActivations
from precast.targets.cpu.rotated_chunks import Meanwhile, takes_chunks
from precast.targets.cpu.rotated_dots import choose_methods
from precast.targets.cpu.rowwise import inverse_rms, write_epilogue
from precast.targets.cpu.split import (
    BLOCK_TOKENS,
    CHUNKED_BLOCK_TOKENS,
    GEMV_MAX_TOKENS,
    LONG_BLOCK_TOKENS,
    MAX_STRIPS,
    STRIP,
    Part,
    parts,
)
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, load_padded, parallel, prefetch
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.tiling import round_up

Products = dict[ops.MatrixOperand, Buffer]


def linear(op: ops.Linear, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the body of the matmul kernel."""
    with when(args.tokens > 0):
        few = opaque(args.tokens <= GEMV_MAX_TOKENS)
        prepared = PreparedInput(
            ops.matrices(op), args[op.input], args.tokens, max_tokens, args, isa, norm=op.norm, for_gemv=few
        )
        shrunk = _shrink(op, args)
        widths = [output.width for output in op.outputs]
        for number, part in parts(
            widths,
            args.tokens,
            strip_tokens=prepared.strip_tokens,
            pair_tokens=prepared.pair_tokens,
            max_block=prepared.max_block,
        ):
            epilogue = op.epilogues[number]
            meanwhile = partial(_prefetch_rows, op.outputs[number], epilogue, part, args)
            products = {x: prepared.multiply(x, args.packed(x), part, meanwhile) for x in ops.matrices(epilogue)}
            _expand(shrunk, op, products, part)
            _write_part(op.outputs[number], epilogue, products, part, args)


class PreparedInput:
    """`count` rows of a matmul's input: quantized for integer weights, and padded float32 for the others.

    Each of the first `count // copies` of `rows` is normalized if there is a `norm`, and becomes the `copies` rows
    that `places` gives for it. `expert` says whose smoothing scales it takes. Unless `for_gemv`, no part may be a
    lone strip of a rotated matrix.
    """

    def __init__(
        self,
        matrices: Sequence[ops.MatrixOperand],
        rows: Buffer,
        count: Expr,
        max_count: int,
        args: Arguments,
        isa: InstructionSet,
        *,
        norm: ops.Norm | None = None,
        copies: int = 1,
        places: Callable[[Expr], list[Expr]] = lambda row: [row],
        expert: Callable[[Expr], Expr] = lambda row: 0,
        for_gemv: Expr = True,
    ) -> None:
        self._width = matrices[0].inputs
        self._count = count // copies
        self._isa = isa
        rotated = [matrix for matrix in matrices if matrix.format.is_rotated]
        grouped = [matrix for matrix in matrices if matrix.format.is_integer and not matrix.format.is_rotated]
        any_float = not all(matrix.format.is_integer for matrix in matrices)
        # The most tokens for which every matrix's loop can take a lone strip
        self.strip_tokens = 0 if any_float else rotated_matmul.STRIP_TOKENS if rotated else max_count
        gemms = [choose_methods(matrix.format, isa)[1] for matrix in rotated]
        all_rotated = len(rotated) == len(matrices)
        in_chunks = all_rotated and all(takes_chunks(gemm, isa) for gemm in gemms)
        has_tables = all_rotated and all(gemm.variants > 1 for gemm in gemms)
        self.max_block = CHUNKED_BLOCK_TOKENS if in_chunks else LONG_BLOCK_TOKENS if has_tables else BLOCK_TOKENS
        self.pair_tokens = max_count if in_chunks else GEMV_MAX_TOKENS
        sums = integer_matmul.sums_needed(grouped, isa)
        self._quantized = QuantizedActivations(count, max_count, self._width, sums) if grouped else None
        formats = [matrix.format for matrix in rotated]
        self._rotated = RotatedActivations(formats, count, max_count, self._width, isa, for_gemv) if rotated else None
        padded = count_groups(self._width) * GROUP
        self._floats = allocate((max_count, padded), "float32", "global") if any_float else None
        with self._tasks(may_cut=copies == 1 and all_rotated) as (token, piece):
            own = [let(place) for place in places(token)]
            if rotated:
                with when(tirx.Not(piece.is_cut) if piece else True):
                    scale = args[norm.scale] if norm else None
                    self._prefetch_scales(args.packed(rotated[0])[-1], expert(token), scale)
            read = self._reader(rows, token, norm, args)
            if grouped or any_float:
                self._write_groups(own, read)
            if self._rotated:
                self._rotated.write(own, read, args.packed(rotated[0])[-1], expert(token), piece)

    @contextmanager
    def _tasks(self, *, may_cut: bool) -> Iterator[tuple[Expr, Piece | None]]:
        """Write the parallel loop over the rows, and yield a task's row, and its piece if a row can be cut."""
        if self._rotated and may_cut and self._rotated.is_long:
            with self._rotated.pieces(self._count) as task:
                yield task
        else:
            with parallel(self._count) as row:
                yield row, None

    def _prefetch_scales(self, smoothing: Buffer, expert: Expr, norm_scale: Buffer | None) -> None:
        """Ask for all of a lone row's scales at once. They come from memory, and every other thread is waiting."""
        with when(self._count == 1), loop(count_groups(self._width)) as group:
            prefetch(smoothing, expert, group * GROUP)
            for offset in range(0, GROUP, CACHE_LINE // 4) if norm_scale is not None else ():
                prefetch(norm_scale, group * GROUP + offset)

    def _reader(self, rows: Buffer, token: Expr, norm: ops.Norm | None, args: Arguments) -> Reader:
        """Return a function that loads a token's normalized features, with zeros after them."""
        factor = inverse_rms(rows, token, 0, norm, self._isa.lanes) if norm else None

        def read(start: Expr, lanes: int) -> Expr:
            reach = round_up(self._width, GROUP)
            vector = load_padded(rows, token, start, lanes=lanes, end=self._width, reach=reach)
            if norm:
                scale = load_padded(args[norm.scale], start, lanes=lanes, end=self._width, reach=reach)
                vector = vector * splat(factor, lanes) * scale
            return let(vector)

        return read

    def _write_groups(self, own: list[Expr], read: Reader) -> None:
        """Store one row as floats, or quantized by groups, or both."""
        lanes = self._isa.lanes
        with loop(count_groups(self._width)) as group:
            vectors = []
            for start in (group * GROUP + offset for offset in range(0, GROUP, lanes)):
                vectors.append(read(start, lanes))
                for row in own if self._floats is not None else ():
                    store(self._floats, row, start, value=vectors[-1])
            if self._quantized:
                self._quantized.write(own, group, vectors)

    def multiply(
        self,
        matrix: ops.MatrixOperand,
        tensors: list[Buffer],
        part: Part,
        meanwhile: Meanwhile = lambda token, strip: None,
        gemv_tokens: int = integer_matmul.UNPACK_AGAIN_TOKENS,
    ) -> Buffer:
        """Return the products of one part as [token, feature], both counted within the part."""
        products = allocate_lines((self.max_block + integer_matmul.SPARE_ROWS, MAX_STRIPS * STRIP))
        if self._rotated and matrix.format.is_rotated:
            rotated_matmul.multiply(matrix, tensors, part, self._rotated, products, self._isa, meanwhile)
        elif self._quantized and matrix.format.is_integer:
            integer_matmul.multiply(matrix, tensors, part, self._quantized, products, self._isa, gemv_tokens)
        else:
            float_matmul.multiply(matrix, tensors, part, self._floats, products, self._isa)
        return products


def _shrink(op: ops.Linear, args: Arguments) -> Expr:
    """Multiply the input by the first factors of the step's adapters. The result is zero if there are none."""
    weights = args.packed(ops.matrices(op)[0])[0]
    return opaque(tirx.call_extern("int64", "precast_adapters_shrink", weights.data, args[op.input].data, args.tokens))


def _expand(shrunk: Expr, op: ops.Linear, products: Products, part: Part) -> None:
    """Multiply by the adapters' second factors, and add that to a part's products."""
    with when(shrunk != 0), loop(part.strips) as strip:
        column = let(part.panel(strip) * PANEL + part.column(strip))
        for matrix, product in products.items():
            place = [ops.matrices(op).index(matrix), column, part.first_token, part.first_token + part.tokens]
            sums = tirx.address_of(load(product, 0, strip * STRIP)), index(product.shape[1])
            T.evaluate(tirx.call_extern("int32", "precast_adapters_expand", shrunk, *map(index, place), *sums))


def _prefetch_rows(
    output: ops.Rows, epilogue: ops.Epilogue, part: Part, args: Arguments, token: Expr, strip: Expr
) -> None:
    """Prefetch what an epilogue reads and writes for one token and strip. A prompt's rows outgrow a core's cache."""
    if len(ops.matrices(epilogue)) > 1:
        return  # a gated activation has enough arithmetic of its own to hide its stores
    for rows in (output, *ops.operands(epilogue)):
        if isinstance(rows, ops.Rows):
            prefetch(args[rows], part.first_token + token, part.panel(strip) * PANEL + part.column(strip), level=2)


def _write_part(output: ops.Rows, epilogue: ops.Epilogue, products: Products, part: Part, args: Arguments) -> None:
    with loop(part.tokens) as token, loop(part.strips) as strip:
        column = let(part.panel(strip) * PANEL + part.column(strip))
        with when(column < output.width):
            known = {matrix: load(product, token, strip * STRIP, lanes=STRIP) for matrix, product in products.items()}
            write_epilogue(output, epilogue, known, args, part.first_token + token, column, STRIP)
