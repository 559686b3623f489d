"""Decode the rotated formats of `layout/rotated.py` on a GPU."""

from tvm import tirx

from precast.quantize.formats import GROUP, STEP_GROUP, Format
from precast.quantize.rotation import BLOCK
from precast.targets.codegen.loads import Panel
from precast.targets.codegen.tir import Expr, Variable, allocate, cast, let, load, splat, store
from precast.targets.layout.arrays import count_panels
from precast.targets.layout.rotated import code_offset, planes


def unrotated_group(panel: Panel, group: Expr, column: Expr) -> tuple[list[Expr], Expr]:
    """Return one output's group of weights with the rotation and the smoothing undone, and their common scale."""
    matrix = panel.matrix
    block = group // 2
    sign = let(tirx.Select(group % 2 == 0, splat(1.0, 1), splat(-1.0, 1)))
    first, second = (_integers(panel, block, half, column) for half in range(2))
    values = allocate((GROUP,), "float32")  # as bound values, the butterflies take TVM's simplifier minutes
    for i in range(GROUP):
        store(values, i, value=cast("float32", first[i]) + cast("float32", second[i]) * sign)
    for stride in (1, 2, 4, 8, 16):
        for i in (i for i in range(GROUP) if not i & stride):
            low = Variable(load(values, i))
            store(values, i, value=low.get() + load(values, i + stride))
            store(values, i + stride, value=low.get() - load(values, i + stride))
    expert = panel.number // (count_panels(matrix.outputs) // matrix.experts)
    smoothing = [cast("float32", load(panel.tensors[-1], expert, group * GROUP + i)) for i in range(GROUP)]
    scale = let(load(panel.tensors[1], panel.number, column) * splat(BLOCK**-0.5, 1))
    return [load(values, i) * factor for i, factor in enumerate(smoothing)], scale


def _integers(panel: Panel, block: Expr, half: int, column: Expr) -> list[Expr]:
    """Return each code of half a block times its step."""
    format = panel.matrix.format
    words = [Variable(load(panel.tensors[0], panel.number, block, half, i, column)).get() for i in range(format.bits)]
    if not format.steps:
        return [words[i // 4] << 24 - 8 * (i % 4) >> 24 for i in range(GROUP)]
    indices = let(cast("int32", load(panel.tensors[2], panel.number, block, column)))
    steps = [_step(format, indices >> (2 * half + run) * format.step_bits) for run in range(GROUP // STEP_GROUP)]
    integers = []
    for i in range(GROUP):
        code = splat(-code_offset(format), 1, "int32")
        for low, width in planes(format.bits):
            word, field = divmod(i // 4, 8 // width)
            code += (words[low + word] >> 8 * (i % 4) + field * width & (1 << width) - 1) << low
        integers.append(code * steps[i // STEP_GROUP])
    return integers


def _step(format: Format, index: Expr) -> Expr:
    """Return the step that the low bits of `index` stand for."""
    index = Variable(index & (1 << format.step_bits) - 1).get()
    table = bytes(step % 256 for step in format.steps).ljust(16, b"\0")
    words = [splat(int.from_bytes(table[i : i + 4], "little", signed=True), 1, "int32") for i in range(0, 16, 4)]
    word = tirx.Select(index < 8, tirx.Select(index < 4, *words[:2]), tirx.Select(index < 12, *words[2:]))
    return Variable(word << 24 - 8 * (index & 3) >> 24).get()
