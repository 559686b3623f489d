"""The causal depthwise convolution on a CPU.

    input, output   [tokens, features] float32
    state           [slots, taps - 1, features]: a sequence's latest inputs, oldest first
    window          those inputs for one task's features, on its stack

A task takes `TASK_FEATURES` features through all of the step's tokens, so it needs no list of the segments.
"""

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import Arguments, Buffer, Expr, index, let, load, loop, store, when
from precast.targets.cpu.rowwise import write_epilogue
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, fma, load_padded, parallel, prefetch, store_clipped
from precast.targets.layout.tiling import ceil_div

TASK_FEATURES = 256
TOKENS_AHEAD = 2  # rows are further apart than the hardware's prefetcher looks


def convolve(op: ops.Convolve, args: Arguments, lanes: int) -> None:
    """Write the body of the convolution kernel."""
    taps, width = op.weight.shape
    rows = args[op.input]
    state = args[op.state]
    output = args[op.outputs[0]]

    def read(buffer: Buffer, *position: Expr) -> Expr:
        return let(load_padded(buffer, *position, lanes=lanes, end=width))

    with parallel(ceil_div(width, TASK_FEATURES)) as task:
        window = allocate_lines((taps - 1, TASK_FEATURES))
        first = let(task * TASK_FEATURES)
        vectors = let(ceil_div(tirx.min(index(TASK_FEATURES), width - first), lanes))
        with loop(args.tokens) as token:
            source, destination = (let(index(load(args[slots], token))) for slots in op.slots)
            with when(source >= 0), loop(taps - 1) as tap, loop(vectors) as v:
                store(window, tap, v * lanes, value=read(state, source, tap, first + v * lanes))
            with when(token + TOKENS_AHEAD < args.tokens), loop(4 * TASK_FEATURES // CACHE_LINE) as line:
                for buffer in (rows, output):
                    prefetch(buffer, token + TOKENS_AHEAD, first + line * (CACHE_LINE // 4))
            with loop(vectors) as v:
                column = let(first + v * lanes)
                inputs = [let(load(window, tap, v * lanes, lanes=lanes)) for tap in range(taps - 1)]
                inputs.append(read(rows, token, column))
                total = read(args[op.bias], column)
                for tap, value in enumerate(inputs):
                    total = fma(read(args[op.weight], tap, column), value, total)
                for tap, value in enumerate(inputs[1:]):
                    store(window, tap, v * lanes, value=value)
                write_epilogue(op.outputs[0], op.epilogue, {op.weight: let(total)}, args, token, column, lanes)
            with when(destination >= 0), loop(taps - 1) as tap, loop(vectors) as v:
                kept = load(window, tap, v * lanes, lanes=lanes)
                store_clipped(state, destination, tap, first + v * lanes, value=kept, end=width)
