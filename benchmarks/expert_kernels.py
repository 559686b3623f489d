"""Multiply-adds a second in a full prefill step, for the MoE kernel at real models' shapes beside a dense MLP's two.

Weights and routing are random, so tokens spread over all the experts, which is the slowest case. The dense MLP is
SmolLM2-1.7B's, in the same format. Each figure is the best of several rounds of CPU time, on one thread.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tvm import relax

from precast.quantize.formats import FORMATS, Format
from precast.runtime.executor import native
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.system.memory import reserve
from precast.targets import ops
from precast.targets.registry import find_targets

TOKENS, ROUNDS = 256, 7
DENSE_HIDDEN, DENSE_INTERMEDIATE = 2048, 8192
MODELS = {  # experts, top k, hidden size, an expert's intermediate size, and the format if it is not --quant's
    "granite-3.1-1b-a400m": (32, 8, 1024, 512, None),
    "gpt-oss-20b": (32, 4, 2880, 2880, "mxfp4"),
    "GLM-4.7-Flash": (64, 4, 2048, 1536, None),
    "Qwen3-30B-A3B": (128, 8, 2048, 768, None),
    "Qwen3.5-35B-A3B": (256, 8, 2048, 512, None),
    "Qwen3-Next-80B-A3B": (512, 10, 2048, 512, None),
}
(TARGET,) = find_targets(["cpu"])


def swiglu(format: Format, outputs: int, inputs: int) -> ops.Epilogue:
    gate, up = (ops.MatrixOperand(name, format, outputs, inputs) for name in ("gate", "up"))
    return ops.Apply("Mul", (ops.Apply("Mul", (gate, ops.Apply("Sigmoid", (gate,)))), up))


def dense_mlp(format: Format) -> list[ops.Op]:
    x, hidden = ops.Rows("x", DENSE_HIDDEN), ops.Rows("hidden", DENSE_INTERMEDIATE)
    down = ops.MatrixOperand("down", format, DENSE_HIDDEN, DENSE_INTERMEDIATE)
    widen = ops.Linear((hidden,), x, (swiglu(format, DENSE_INTERMEDIATE, DENSE_HIDDEN),))
    return [widen, ops.Linear((ops.Rows("y", DENSE_HIDDEN),), hidden, (down,))]


def moe_block(format: Format, experts: int, top_k: int, hidden_size: int, size: int) -> list[ops.Op]:
    x, y, routing = ops.Rows("x", hidden_size), ops.Rows("y", hidden_size), ops.Rows("routing", experts)
    down = ops.MatrixOperand("down", format, experts * hidden_size, size, experts if format.is_rotated else 1)
    hidden = swiglu(format, experts * size, hidden_size)
    route = ops.Route((routing,), ops.Rows("scores", experts), top_k, normalized=True)
    return [route, ops.MoE((y,), x, routing, top_k, hidden, down, down)]


def random_tensors(operand: ops.Operand, random: np.random.Generator) -> list[np.ndarray]:
    if isinstance(operand, ops.Rows):
        rows = reserve((TOKENS, operand.width), "float32")
        rows[:] = random.normal(size=rows.shape)
        return [rows]
    assert isinstance(operand, ops.MatrixOperand)
    codes, scales, *zeros = (reserve(x.shape, x.dtype) for x in TARGET.layout.matrix_tensors(operand))
    codes[:] = random.integers(-(2**31), 2**31, codes.shape[1:], np.int32)
    scales[:] = 120 if operand.format.codebook else 0.002
    for array in zeros:
        array[:] = 1 if array.dtype.kind == "f" else 0x88
    return [codes, scales, *zeros]


def build(calls: list[ops.Op]) -> Callable[[], float]:
    """Return a function that runs the operations once, and returns their CPU time."""
    builder = relax.BlockBuilder()
    for i, op in enumerate(calls):
        builder.add_func(TARGET.kernel(op, TOKENS).with_attr("global_symbol", f"kernel{i}"), f"kernel{i}")
    with builder.function("main", [unused := relax.Var("x", relax.TensorType((1,), "float32"))]):
        builder.emit_func_output(unused)
    with tempfile.TemporaryDirectory() as folder:
        TARGET.build(builder.get(), path := Path(folder) / "kernels.so")
        library = native.load_library(path.read_bytes(), str(path))
    pool = ThreadPool(library, 1)
    random = np.random.default_rng(0)
    tensors = {operand: random_tensors(operand, random) for operand in ops.operands(tuple(calls))}

    def run() -> float:
        pool.attach()
        start = time.thread_time()
        for i, op in enumerate(calls):
            arguments = [native.share(array) for x in (*ops.inputs(op), *op.outputs) for array in tensors[x]]
            library.module.get_function(f"kernel{i}", True)(*arguments)
        return time.thread_time() - start

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--quant", default="int4", choices=["int4", "int8", "int4-g32", "int8-g32"])
    args = parser.parse_args()
    dense = build(dense_mlp(FORMATS[args.quant]))
    for name in args.models:
        experts, top_k, hidden_size, size, own_format = MODELS[name]
        format = own_format or args.quant
        moe = build(moe_block(FORMATS[format], experts, top_k, hidden_size, size))
        moe_seconds, dense_seconds = np.min([(moe(), dense()) for _ in range(ROUNDS)], axis=0)  # by turns
        moe_rate = 3 * TOKENS * top_k * hidden_size * size / moe_seconds / 1e9
        dense_rate = 3 * TOKENS * DENSE_HIDDEN * DENSE_INTERMEDIATE / dense_seconds / 1e9
        print(
            f"{name}, {format}, {TOKENS * top_k // experts} tokens an expert: {moe_rate:.1f} GMAC/s, "
            f"{moe_rate / dense_rate:.2f} of the dense {args.quant} MLP's {dense_rate:.1f}"
        )


if __name__ == "__main__":
    main()
