"""The weight layout of every target: panels of 32 outputs, each read from memory front to back.

Outputs lie along the lanes of a CPU's vector or a GPU's warp, so a product needs no sum across lanes and is added up
in one order whatever the vector width. Dot-product instructions take four bytes to a lane, hence the words below.

    PLAIN    codes  [panels, inputs, 32]
    BYTES    codes  [panels, groups, 8, 32] int32   a word is four consecutive inputs
    NIBBLES  codes  [panels, groups, 4, 32] int32   four inputs in the low nibbles, the next four in the high

A quantized format adds its scales, and its zero points if it has them:

             scales [panels, groups, 32] float16, or the bits of E8M0
             zeros  [panels, groups / 2, 32] uint8  an even group in the low nibble, the next in the high

A format with a codebook has each code's index in its nibbles. Short panels and groups are filled with zeros.
`rotated.py` has the layout of the rotated formats.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from precast.quantize.formats import GROUP, Format, Packing, count_groups
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError
from precast.runtime.plan.manifest import TensorType
from precast.targets.layout import rotated
from precast.targets.layout.arrays import PANEL, count_panels, from_panels, pad, to_panels, translate
from precast.targets.layout.kv_pages import page_type
from precast.targets.layout.tiling import ceil_div
from precast.targets.ops import Cache, MatrixOperand

WORDS_PER_GROUP = {Packing.BYTES: GROUP // 4, Packing.NIBBLES: GROUP // 8}

DECODED = {
    (Packing.PLAIN, DataType.FLOAT, None, False),
    (Packing.PLAIN, DataType.FLOAT16, None, False),
    (Packing.PLAIN, DataType.BFLOAT16, None, False),
    (Packing.BYTES, DataType.INT8, DataType.FLOAT16, False),
    (Packing.BYTES, DataType.FLOAT8E4M3FN, DataType.FLOAT16, False),
    (Packing.NIBBLES, DataType.UINT4, DataType.FLOAT16, True),
    (Packing.NIBBLES, DataType.INT8, DataType.FLOAT8E8M0, False),
    (Packing.PLANES, DataType.INT4, DataType.FLOAT, False),
    (Packing.PLANES, DataType.INT8, DataType.FLOAT, False),
}
"""Each packing, code type, scale type and presence of zero points that the kernels' loads decode."""


def packing_of(format: Format) -> Packing:
    """Return a format's packing. Refuse a format that the loads would misread as another."""
    properties = (format.packing, format.code_type, format.scale_type, format.has_zeros)
    if format.packing is None or properties not in DECODED:
        raise NotImplementedError(f"No kernel decodes the weight format {format.name}.")
    return format.packing


class PanelLayout:
    """The `Layout` that packs weights into panels."""

    name = "panels"
    version = 1

    def matrix_tensors(self, matrix: MatrixOperand) -> list[TensorType]:
        format = matrix.format
        packing = packing_of(format)
        if format.is_rotated:
            return rotated.tensor_types(matrix)
        panels = count_panels(matrix.outputs)
        groups = count_groups(matrix.inputs)
        if packing is Packing.PLAIN:
            # bfloat16 travels as its bits, so that the runtime needs no type that NumPy lacks.
            dtype = "uint16" if format.code_type == DataType.BFLOAT16 else format.code_dtype.name
            return [TensorType((panels, matrix.inputs, PANEL), dtype)]
        codes = TensorType((panels, groups, WORDS_PER_GROUP[packing], PANEL), "int32")
        scales = TensorType((panels, groups, PANEL), "uint8" if format.scale_type == DataType.FLOAT8E8M0 else "float16")
        zeros = TensorType((panels, ceil_div(groups, 2), PANEL), "uint8")
        return [codes, scales, zeros] if format.has_zeros else [codes, scales]

    def pack(self, matrix: MatrixOperand, weight: Weight) -> list[NDArray[Any]]:
        assert weight.format == matrix.format
        packing = packing_of(matrix.format)
        if matrix.format.is_rotated:
            return rotated.pack(matrix, weight)
        by_output = weight.arrays()
        if matrix.format.codebook:
            by_output[0] = _to_indices(by_output[0], matrix.format)
        if packing is not Packing.PLAIN:
            by_output[0] = pad(by_output[0], 1, GROUP)
        if packing is Packing.NIBBLES:
            by_output[0] = _join_nibbles(by_output[0], run=4)
        if matrix.format.has_zeros:
            by_output[2] = _join_nibbles(pad(by_output[2], 1, 2), run=1)
        return [
            to_panels(np.ascontiguousarray(array).view(tensor.dtype)).reshape(tensor.shape)
            for array, tensor in zip(by_output, self.matrix_tensors(matrix), strict=True)
        ]

    def unpack(self, matrix: MatrixOperand, tensors: list[NDArray[Any]]) -> Weight:
        format = matrix.format
        if format.is_rotated:
            return rotated.unpack(matrix, tensors)
        codes, *by_group = (from_panels(tensor)[: matrix.outputs] for tensor in tensors)
        if packing_of(format) is Packing.NIBBLES:
            codes = _split_nibbles(codes.view(np.uint8), run=4)
        if format.codebook:
            codes = translate(codes, np.resize(np.array(format.codebook, np.int8), 256))
        codes = codes.view(format.code_dtype)
        if format.scale_type:
            by_group[0] = by_group[0].view(format.scale_type.numpy())
        if format.has_zeros:
            by_group[1] = _split_nibbles(by_group[1], run=1)[:, : count_groups(matrix.inputs)]
        return Weight.of(format, codes[:, : matrix.inputs], *by_group)

    def page(self, cache: Cache) -> TensorType:
        return page_type(cache)


def _to_indices(codes: NDArray[np.int8], format: Format) -> NDArray[np.uint8]:
    """Return each code's first place in the format's codebook."""
    table = np.full(256, len(format.codebook), np.uint8)
    for code in set(format.codebook):
        table[code] = format.codebook.index(code)
    indices = translate(codes, table)
    if indices.max() == len(format.codebook):
        raise ModelError(
            f"A weight that is labelled {format.name} has codes besides {sorted(set(format.codebook))}. "
            "Undo the edit, or remove its DequantizeLinear's precast.format metadata."
        )
    return indices


def _join_nibbles(codes: NDArray[np.uint8], run: int) -> NDArray[np.uint8]:
    """Put each `run` codes in low nibbles and the next `run` in the high nibbles of the same bytes."""
    runs = np.ascontiguousarray(codes).view(f"u{run}")
    joined: NDArray[np.uint8] = (runs[:, 0::2] | runs[:, 1::2] << 4).view(np.uint8)
    return joined


def _split_nibbles(joined: NDArray[np.uint8], run: int) -> NDArray[np.uint8]:
    runs = joined.reshape(len(joined), -1, 1, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2).reshape(len(joined), -1).astype(np.uint8)
