"""The weight layout of every target: panels of 32 outputs, each read from memory front to back.

Outputs lie along the lanes of a CPU's vector or a GPU's warp, so a product needs no sum across lanes and is added up
in one order whatever the vector width. A float format is [panels, inputs, 32], with a short panel filled with zeros.
`grouped.py` and `rotated.py` have the layouts of the quantized formats.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from precast.quantize.formats import Format, Packing
from precast.quantize.weight import Weight
from precast.runtime.plan.manifest import TensorType
from precast.targets.layout import grouped, rotated
from precast.targets.layout.arrays import PANEL, count_panels, from_panels, to_panels
from precast.targets.layout.kv_pages import page_type
from precast.targets.ops import Cache, MatrixOperand

DECODED = {
    (Packing.PLAIN, DataType.FLOAT, None, False),
    (Packing.PLAIN, DataType.FLOAT16, None, False),
    (Packing.PLAIN, DataType.BFLOAT16, None, False),
    (Packing.BYTES, DataType.INT8, DataType.FLOAT16, False),
    (Packing.BYTES, DataType.FLOAT8E4M3FN, DataType.FLOAT16, False),
    (Packing.NIBBLES, DataType.UINT4, DataType.FLOAT16, True),
    (Packing.NIBBLES, DataType.UINT4, DataType.FLOAT16, False),
    (Packing.NIBBLES, DataType.INT8, DataType.FLOAT16, False),
    (Packing.NIBBLES, DataType.INT8, DataType.FLOAT, False),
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
        if packing_of(format) is not Packing.PLAIN:
            return rotated.tensor_types(matrix) if format.is_rotated else grouped.tensor_types(matrix)
        # bfloat16 travels as its bits, so that the runtime needs no type that NumPy lacks.
        dtype = "uint16" if format.code_type == DataType.BFLOAT16 else format.code_dtype.name
        return [TensorType((count_panels(matrix.outputs), matrix.inputs, PANEL), dtype)]

    def pack(self, matrix: MatrixOperand, weight: Weight) -> list[NDArray[Any]]:
        format = matrix.format
        assert weight.format == format
        if packing_of(format) is not Packing.PLAIN:
            return rotated.pack(matrix, weight) if format.is_rotated else grouped.pack(matrix, weight)
        (tensor,) = self.matrix_tensors(matrix)
        return [to_panels(np.ascontiguousarray(weight.codes()).view(tensor.dtype))]

    def unpack(self, matrix: MatrixOperand, tensors: list[NDArray[Any]]) -> Weight:
        format = matrix.format
        if packing_of(format) is not Packing.PLAIN:
            return rotated.unpack(matrix, tensors) if format.is_rotated else grouped.unpack(matrix, tensors)
        return Weight.of(format, from_panels(tensors[0])[: matrix.outputs].view(format.code_dtype))

    def page(self, cache: Cache) -> TensorType:
        return page_type(cache)
