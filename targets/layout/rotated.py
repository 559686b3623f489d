"""The layout of a rotated format, in the panels of `panels.py`.

    codes      [panels, blocks, 2, bits, 32] int32   each half of a block of 64 inputs, in bit planes
    scales     [panels, 32] float32
    steps      [panels, blocks, 32] uint16 or uint8  the indices of a block's four steps, the first in the lowest bits
    smoothing  [experts, blocks * 64] float16

A code of 8 bits is stored as it is, and a narrower one less its lowest level, so that it is unsigned. Its bits are cut
into planes of 8, 4, 2 or 1, the lowest bits first: 3 is 2 + 1, 5 is 4 + 1 and 6 is 4 + 2. A plane of p bits takes p
words for 32 inputs. The four bytes of a word belong to four consecutive inputs, a quad, and each byte holds the fields
of 8 / p consecutive quads, the first in the lowest bits. So a shift and a mask give what a byte dot product takes.

A format without steps has no such tensor. The outputs that fill a short panel have a scale of zero.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, STEP_GROUP, Format
from precast.quantize.rotation import BLOCK, count_blocks
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError
from precast.runtime.plan.manifest import TensorType
from precast.targets.layout.arrays import PANEL, count_panels, from_panels, to_panels, translate
from precast.targets.ops import MatrixOperand

STEPS_PER_BLOCK = BLOCK // STEP_GROUP


def planes(bits: int) -> list[tuple[int, int]]:
    """Return the lowest bit and the width of each plane of a code. The first is also the plane's first word."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(sum(widths[:i]), width) for i, width in enumerate(widths)]


def code_offset(format: Format) -> int:
    """Return what a stored code is more than the code."""
    return 0 if format.bits == 8 else -format.levels[0]


def join_planes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Turn unsigned [outputs, inputs] into [outputs, groups * bits] words."""
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, GROUP // 4)
    words = np.zeros((len(quads), bits), np.uint32)
    for low, width in planes(bits):
        fields = quads >> low & _each_byte(width)
        for i in range(8 // width):
            words[:, low : low + width] |= fields[:, i :: 8 // width] << i * width
    return words.reshape(len(codes), -1)


def split_planes(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    """Undo `join_planes`."""
    by_group = words.reshape(-1, bits)
    quads = np.zeros((len(by_group), GROUP // 4), np.uint32)
    for low, width in planes(bits):
        for i in range(8 // width):
            quads[:, i :: 8 // width] |= (by_group[:, low : low + width] >> i * width & _each_byte(width)) << low
    return quads.view(np.uint8).reshape(len(words), -1)


def tensor_types(matrix: MatrixOperand) -> list[TensorType]:
    """Return the types of a rotated matrix's tensors, in the order of `Weight.parts`."""
    format = matrix.format
    panels = count_panels(matrix.outputs)
    blocks = count_blocks(matrix.inputs)
    steps = TensorType((panels, blocks, PANEL), f"uint{STEPS_PER_BLOCK * format.step_bits}")
    return [
        TensorType((panels, blocks, BLOCK // GROUP, format.bits, PANEL), "int32"),
        TensorType((panels, PANEL), "float32"),
        *([steps] if format.steps else []),
        TensorType((matrix.experts, blocks * BLOCK), "float16"),
    ]


def pack(matrix: MatrixOperand, weight: Weight) -> list[NDArray[Any]]:
    """Rearrange a weight of one segment. Refuse one whose numbers the kernels would misread."""
    format = matrix.format
    codes, scales, *steps, smoothing = weight.arrays()
    if codes.min() < format.levels[0] or codes.max() > format.levels[1]:
        raise mislabelled(format, f"codes outside {format.levels[0]} to {format.levels[1]}")
    by_output = [join_planes(codes.view(np.uint8) + np.uint8(code_offset(format)), format.bits), scales]
    by_output += [_join_steps(x, format) for x in steps]
    arrays = [*map(to_panels, by_output), np.ascontiguousarray(smoothing)]
    return [x.view(tensor.dtype).reshape(tensor.shape) for x, tensor in zip(arrays, tensor_types(matrix), strict=True)]


def unpack(matrix: MatrixOperand, tensors: list[NDArray[Any]]) -> Weight:
    """Undo `pack`."""
    format = matrix.format
    words, scales, *steps = (from_panels(tensor)[: matrix.outputs] for tensor in tensors[:-1])
    codes = (split_planes(words.view(np.uint32), format.bits) - np.uint8(code_offset(format))).view(np.int8)
    arrays = codes, scales, *(_split_steps(x, format) for x in steps), tensors[-1]
    return Weight.of(format, *arrays, inputs=matrix.inputs)


def _each_byte(width: int) -> int:
    return ((1 << width) - 1) * 0x01010101


def _join_steps(steps: NDArray[np.int8], format: Format) -> NDArray[Any]:
    table = np.full(256, len(format.steps), np.uint8)
    table[list(format.steps)] = range(len(format.steps))
    indices = translate(steps, table).reshape(len(steps), -1, STEPS_PER_BLOCK)
    if indices.max() == len(format.steps):
        raise mislabelled(format, f"steps besides {sorted(format.steps)}")
    joined = np.zeros(indices.shape[:2], f"uint{STEPS_PER_BLOCK * format.step_bits}")
    for i in range(STEPS_PER_BLOCK):
        joined |= indices[:, :, i].astype(joined.dtype) << i * format.step_bits
    return joined


def _split_steps(joined: NDArray[Any], format: Format) -> NDArray[np.int8]:
    shifts = np.arange(STEPS_PER_BLOCK, dtype=joined.dtype) * format.step_bits
    indices = (joined[:, :, None] >> shifts & (1 << format.step_bits) - 1).astype(np.uint8)
    table = np.resize(np.array(format.steps, np.int8), 256)
    return translate(indices, table).view(np.int8).reshape(len(joined), -1)


def mislabelled(format: Format, fault: str) -> ModelError:
    """Return the error for a weight whose numbers its format cannot hold."""
    return ModelError(
        f"A weight that is labelled {format.name} has {fault}. "
        "Undo the edit, or remove its DequantizeLinear's precast.format metadata."
    )
