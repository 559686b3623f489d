"""A matmul on a CPU in which each head has a matrix of its own.

input    [tokens, heads * inputs], which is prepared as [heads * tokens, inputs], so that a head's rows lie together
matrix   [heads * outputs, inputs], where each head has whole panels
"""

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets import ops
from precast.targets.codegen.tir import Arguments, index, let, load, loop, opaque, store, when
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.linear import PreparedInput
from precast.targets.cpu.split import BLOCK_TOKENS, Part
from precast.targets.cpu.vector import parallel
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.tiling import ceil_div


def head_linear(op: ops.HeadLinear, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the kernel. A task is one panel and a block of its head's rows."""
    tokens = args.tokens
    panels = count_panels(op.matrix.outputs)
    with when(tokens > 0):
        rows = T.decl_buffer([tokens * op.heads, index(op.matrix.inputs)], "float32", data=args[op.input].data)
        prepared = PreparedInput(
            [op.matrix],
            rows,
            tokens * op.heads,
            max_tokens * op.heads,
            args,
            isa,
            places=lambda row: [row % op.heads * tokens + row // op.heads],
        )
        with parallel(ceil_div(tokens, BLOCK_TOKENS) * panels) as task:
            panel = opaque(task % panels)
            first = opaque(task // panels * BLOCK_TOKENS)
            count = opaque(tirx.min(index(BLOCK_TOKENS), tokens - first))
            head = opaque(panel // (panels // op.heads))
            part = Part(let(head * tokens + first), count, let(2 * panel), index(2), index(1))
            products = prepared.multiply(op.matrix, args.packed(op.matrix), part)
            with loop(count) as row, loop(PANEL // isa.lanes) as v:
                product = load(products, row, v * isa.lanes, lanes=isa.lanes)
                store(args[op.outputs[0]], first + row, panel * PANEL + v * isa.lanes, value=product)
