"""The Hadamard transform of the rotated formats on a GPU, and their embedding kernel.

A warp takes one block of 64 inputs, with inputs `lane` and `lane + 32` in each lane.
"""

from collections.abc import Sequence

from tvm import tirx

from precast.quantize.formats import STEP_GROUP
from precast.quantize.rotation import BLOCK, count_blocks
from precast.targets import ops
from precast.targets.codegen.loads import codebook_value
from precast.targets.codegen.tir import Arguments, Buffer, Expr, Variable, cast, index, let, load, splat, store, when
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.rotated import code_offset, planes

HADAMARD_SCALE = BLOCK**-0.5


def hadamard(thread: Thread, pair: Sequence[Expr]) -> list[Expr]:
    """Rotate a block, but for its factor of `HADAMARD_SCALE`. The whole warp must call it."""
    low, high = map(let, pair)
    values = [Variable(low + high), Variable(low - high)]
    for distance in (1, 2, 4, 8, 16):
        sign = let(tirx.Select(thread.lane & distance == 0, splat(1.0, 1), splat(-1.0, 1)))
        for value in values:
            value.set(value.get() * sign + let(thread.vendor.shuffle_xor(value.get(), distance)))
    return [value.get() for value in values]


def embed_rotated(op: ops.Embed, args: Arguments, vendor: Vendor) -> None:
    """Write the embedding kernel, with a warp for each block of each token's row."""
    table = op.table
    tensors = args.packed(table)
    with launch(vendor, [args.tokens, count_blocks(table.inputs)], WARP_SIZE) as thread:
        token, block = thread.block
        row = let(index(load(args[op.tokens], token)))
        pair = [cast("float32", _integer(table, tensors, row, block, half, thread.lane)) for half in range(2)]
        scale = let(load(tensors[1], row // PANEL, row % PANEL) * splat(HADAMARD_SCALE, 1))
        for half, value in enumerate(hadamard(thread, pair)):
            with when((i := block * BLOCK + half * WARP_SIZE + thread.lane) < table.inputs):
                store(args[op.outputs[0]], token, i, value=value * scale * cast("float32", load(tensors[-1], 0, i)))


def _integer(table: ops.MatrixOperand, tensors: list[Buffer], row: Expr, block: Expr, half: int, i: Expr) -> Expr:
    """Return code `i` of half a block, times its step."""
    format = table.format
    field = splat(0, 1, "int32")
    for low, width in planes(format.bits):
        word = load(tensors[0], row // PANEL, block, half, low + i // (32 // width), row % PANEL)
        field |= (word >> cast("int32", i % 4 * 8 + i // 4 % (8 // width) * width) & (1 << width) - 1) << low
    if not format.steps:
        return field << 24 >> 24
    indices = cast("int32", load(tensors[2], row // PANEL, block, row % PANEL))
    shift = cast("int32", (half * WARP_SIZE + i) // STEP_GROUP * format.step_bits)
    step = codebook_value(format.steps, let(indices >> shift & (1 << format.step_bits) - 1))
    return (field - code_offset(format)) * step
