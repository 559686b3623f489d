"""The embedding kernel for a rotated table, which it reads in the matmul's layout. A task is one token."""

from precast.quantize.formats import GROUP
from precast.quantize.rotation import BLOCK, count_blocks
from precast.targets import ops
from precast.targets.codegen.tir import Arguments, bitcast, cast, index, let, load, loop, splat, store
from precast.targets.cpu.isa import PortableDot
from precast.targets.cpu.rotated_activations import HADAMARD_SCALE, hadamard
from precast.targets.cpu.rotated_dots import Block, Expanded
from precast.targets.cpu.vector import allocate_lines, parallel, store_clipped
from precast.targets.layout.arrays import PANEL


def embed_rotated(op: ops.Embed, args: Arguments) -> None:
    """Write the kernel, which undoes the rotation and the smoothing of each token's row."""
    table = op.table
    tensors = args.packed(table)
    method = Expanded(PortableDot())
    with parallel(args.tokens) as token:
        row = let(index(load(args[op.tokens], token)))
        scale = let(load(tensors[1], row // PANEL, row % PANEL) * splat(HADAMARD_SCALE, 1))
        words = allocate_lines((BLOCK // 4,), "int32")
        with loop(count_blocks(table.inputs)) as number:
            block = Block(table.format, tensors, row // PANEL, number, row % PANEL, lanes=1)
            steps = block.steps(method.dot)
            with loop(2) as half:
                for quad, word in enumerate(method.unpack(block, half, steps)):
                    store(words, half * (GROUP // 4) + quad, value=word)
            integers = cast("float32", bitcast("int8", load(words, 0, lanes=BLOCK // 4)))
            smoothing = cast("float32", load(tensors[-1], 0, number * BLOCK, lanes=BLOCK))
            values = hadamard(integers) * splat(scale, BLOCK) * smoothing
            store_clipped(args[op.outputs[0]], token, number * BLOCK, value=values, end=table.inputs)
