"""A matmul on a GPU in which each head has a matrix of its own.

    input    [tokens, heads * inputs], which the GEMM scales into [heads * tokens, inputs]
    matrix   [heads * outputs, inputs], where each head has whole panels

A small step runs the GEMV of `gemv.py` once for each token and head, and a larger one the GEMM of `gemm.py`.
"""

from tvm.tirx.script import builder as T

from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.tir import Arguments, Buffer, index, let, store, when
from precast.targets.gpu.device import Vendor, launch
from precast.targets.gpu.gemm import THREADS, TILE_SIZE, GemmTile, ScaledActivations
from precast.targets.gpu.gemv import GEMV_MAX_TOKENS, GemvBlock
from precast.targets.gpu.rowwise import THREADS as ROW_THREADS
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.tiling import ceil_div


def scratch(op: ops.HeadLinear, max_tokens: int) -> list[TensorType]:
    """Return the types of the GEMM's scaled input."""
    return ScaledActivations.types(max_tokens * op.heads, op.matrix.inputs)


def head_linear(op: ops.HeadLinear, args: Arguments, vendor: Vendor) -> None:
    """Write the kernel."""
    with when(args.tokens <= GEMV_MAX_TOKENS):
        _gemv(op, args, vendor)
    with when(args.tokens > GEMV_MAX_TOKENS):
        _gemm(op, args, vendor)


def _rows(op: ops.HeadLinear, args: Arguments) -> Buffer:
    """Return the input as [tokens * heads, inputs]."""
    return T.decl_buffer([args.tokens * op.heads, index(op.matrix.inputs)], "float32", data=args[op.input].data)


def _gemv(op: ops.HeadLinear, args: Arguments, vendor: Vendor) -> None:
    panels = count_panels(op.matrix.outputs)
    with launch(vendor, [panels, args.tokens], ROW_THREADS) as thread:
        panel, token = thread.block
        row = let(token * op.heads + panel // (panels // op.heads))
        block = GemvBlock(args, thread, _rows(op, args), op.matrix.inputs, None, 1, row, row + 1)
        for products, _, column in block.multiply([op.matrix], panel):
            store(args[op.outputs[0]], token, panel * PANEL + column, value=products[op.matrix])


def _gemm(op: ops.HeadLinear, args: Arguments, vendor: Vendor) -> None:
    tokens = args.tokens
    outputs = op.matrix.outputs // op.heads
    scaled = ScaledActivations(*args.scratch)
    with launch(vendor, [tokens * op.heads], ROW_THREADS) as thread:
        source = let(thread.block[0] % tokens * op.heads + thread.block[0] // tokens)
        scaled.write(args, thread, _rows(op, args), source, op.matrix.inputs, None)
    with launch(vendor, [ceil_div(tokens, TILE_SIZE), ceil_div(outputs, TILE_SIZE), op.heads], THREADS) as thread:
        head = thread.block[2]
        origin = let(head * tokens)
        start = let(thread.block[1] * TILE_SIZE)
        tile = GemmTile(args, thread, scaled, let(origin + thread.block[0] * TILE_SIZE), let(origin + tokens))
        for products, row, column in tile.multiply([op.matrix], let((head * outputs + start) // PANEL)):
            with when(start + column < outputs):
                store(args[op.outputs[0]], row - origin, head * outputs + start + column, value=products[op.matrix])
