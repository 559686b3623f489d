"""The layout of a format whose scales serve groups of inputs, in the panels of `panels.py`.

    codes   [panels, groups, bits, 32] int32    each group of 32 inputs, in the bit planes of `rotated.py`
    scales  [panels, spans, 32]                 float16, float32 or the bits of E8M0
    zeros   [panels, groups / 2, 32] uint8      an even group in the low nibble, the next in the high
    steps   [panels, runs, 32] uint8            the bits of each run's step

A format has only the tensors that it needs. One with a codebook stores each code's index. One with mins has twice the
scales and steps, each followed by the min's, except that two steps of four bits share a byte, the min's on top.
Short panels and groups are filled with zeros.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from precast.quantize.formats import GROUP, Format, count_groups, unpacked_dtype
from precast.quantize.weight import Weight
from precast.runtime.plan.manifest import TensorType
from precast.targets.layout.arrays import PANEL, count_panels, from_panels, pad, to_panels, translate
from precast.targets.layout.rotated import code_offset, join_planes, mislabelled, split_planes
from precast.targets.layout.tiling import ceil_div
from precast.targets.ops import MatrixOperand


def scale_row(format: Format, group: Any) -> Any:
    """Return where a group's scale is, along a panel's `scales`. Any min's is next."""
    return group // (format.span // GROUP) * (1 + format.has_mins) if format.span else 0


def step_row(format: Format, group: Any, run: int = 0) -> Any:
    """Return where the step of one of a group's runs is, along a panel's `steps`."""
    return (group * (GROUP // format.run) + run) * (1 + (format.has_mins and not steps_share_a_byte(format)))


def steps_share_a_byte(format: Format) -> bool:
    return format.has_mins and format.step_type == DataType.UINT4


def tensor_types(matrix: MatrixOperand) -> list[TensorType]:
    """Return the types of a grouped matrix's tensors."""
    format = matrix.format
    assert format.scale_type is not None
    panels = count_panels(matrix.outputs)
    groups = count_groups(matrix.inputs)
    scale_dtype = "uint8" if format.scale_type.bitwidth == 8 else format.scale_type.numpy().name
    types = [
        TensorType((panels, groups, format.bits, PANEL), "int32"),
        TensorType((panels, scale_row(format, groups - 1) + 1 + format.has_mins, PANEL), scale_dtype),
    ]
    if format.has_zeros:
        types.append(TensorType((panels, ceil_div(groups, 2), PANEL), "uint8"))
    if format.step_type:
        types.append(TensorType((panels, step_row(format, groups), PANEL), "uint8"))
    return types


def pack(matrix: MatrixOperand, weight: Weight) -> list[NDArray[Any]]:
    """Rearrange a weight of one segment. Refuse one whose codes the kernels would misread."""
    format = matrix.format
    if weight.segments > 1:
        raise mislabelled(format, "a scale for each expert, outside an MoE block")
    parts = dict(zip(weight.parts, weight.arrays(), strict=True))
    fields = pad(_to_fields(parts["codes"], format), 1, GROUP)
    by_output = [fields if format.bits == 8 else join_planes(fields, format.bits)]
    by_output.append(_interleave(parts["scales"], parts["mins"]) if format.has_mins else parts["scales"])
    if format.has_zeros:
        zeros = pad(parts["zeros"], 1, 2)
        by_output.append(zeros[:, 0::2] | zeros[:, 1::2] << 4)
    if format.step_type:
        steps: NDArray[Any] = parts["steps"].view(np.uint8)
        if format.has_mins:
            min_steps = parts["min_steps"].view(np.uint8)
            steps = steps | min_steps << 4 if steps_share_a_byte(format) else _interleave(steps, min_steps)
        by_output.append(pad(steps, 1, step_row(format, 1)))
    return [
        to_panels(np.ascontiguousarray(array).view(tensor.dtype)).reshape(tensor.shape)
        for array, tensor in zip(by_output, tensor_types(matrix), strict=True)
    ]


def unpack(matrix: MatrixOperand, tensors: list[NDArray[Any]]) -> Weight:
    """Undo `pack`."""
    format = matrix.format
    assert format.scale_type is not None
    words, scales, *rest = (from_panels(tensor)[: matrix.outputs] for tensor in tensors)
    fields = words.view(np.uint8) if format.bits == 8 else split_planes(words.view(np.uint32), format.bits)
    scales = scales.view(format.scale_type.numpy())
    levels = 1 + format.has_mins
    by_level = [[scales[:, i::levels]] for i in range(levels)]  # the scales, and then the mins
    if format.has_zeros:
        by_level[0].append(_split_nibbles(rest[0])[:, : count_groups(matrix.inputs)])
    if format.step_type:
        steps = (_split_nibbles(rest[-1]) if steps_share_a_byte(format) else rest[-1]).view(
            unpacked_dtype(format.step_type)
        )
        for i, parts in enumerate(by_level):
            parts.append(steps[:, i::levels][:, : ceil_div(matrix.inputs, format.run)])
    codes = _from_fields(fields, format)[:, : matrix.inputs]
    return Weight.of(format, codes, *(part for parts in by_level for part in parts))


def _to_fields(codes: NDArray[Any], format: Format) -> NDArray[np.uint8]:
    """Return what the planes hold for each code: its bits, its height above the lowest level, or its index."""
    if format.codebook:
        table = np.full(256, len(format.codebook), np.uint8)
        for code in set(format.codebook):
            table[code] = format.codebook.index(code)
        indices = translate(codes, table)
        if indices.max() == len(format.codebook):
            raise mislabelled(format, f"codes besides {sorted(set(format.codebook))}")
        return indices
    if format.bits == 8:
        return codes.view(np.uint8)
    fields = codes.view(np.uint8) + np.uint8(code_offset(format))
    if fields.max() >> format.bits:
        raise mislabelled(format, f"codes outside {format.levels[0]} to {format.levels[1]}")
    return fields


def _from_fields(fields: NDArray[np.uint8], format: Format) -> NDArray[Any]:
    if format.codebook:
        fields = translate(fields, np.resize(np.array(format.codebook, np.int8), 256))
    return (fields - np.uint8(code_offset(format))).view(format.code_dtype)


def _interleave(even: NDArray[Any], odd: NDArray[Any]) -> NDArray[Any]:
    return np.stack([even, odd], axis=2).reshape(len(even), -1)


def _split_nibbles(octets: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return _interleave(octets & 15, octets >> 4)
