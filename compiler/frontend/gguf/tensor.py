"""A tensor in one of ggml's types: its values, and those same values in a format of ours where one holds them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.quantized.microscaling import microscaled_weight
from precast.compiler.graph.file_tensor import FileTensor
from precast.compiler.graph.foreign_weights import integer_weight
from precast.quantize.formats import GROUP, format_of
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError

FLOAT_TYPES = {Type.F32: ir.DataType.FLOAT, Type.F16: ir.DataType.FLOAT16, Type.BF16: ir.DataType.BFLOAT16}
EXACT_TYPES = (Type.Q4_0, Type.Q8_0, Type.Q5_0, Type.IQ4_NL, Type.MXFP4)
"""The types that a format of the kernels holds exactly. A block of each is a scale and 32 signed integers."""
OTHER_QUANTIZATION = "Use another quantization of the model, such as Q8_0 or Q4_0."
Q4_ZERO = 8
SLAB_ROWS = 1024  # unpacked at a time


@dataclass(frozen=True)
class GgufTensor(FileTensor):
    """A tensor in a GGUF file. `dtype` is the type that `read` returns, which is float32 if it is quantized."""

    type: Type
    interleaved_head: int | None = None  # the rows of each head of this size alternate between its two halves
    added: float = 0  # what the converter added to each value
    transposed: bool = False  # `shape` is the reverse of the file's

    @property
    def nbytes(self) -> int:
        weights_in_block, bytes_in_block = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights_in_block * bytes_in_block

    def column_part(self, index: int, parts: int) -> Self:
        if self.shape[1] // parts % GGML_QUANT_SIZES[self.type][0]:
            raise ModelError(f"A block of {self.type.name} holds the embeddings of several layers")
        return super().column_part(index, parts)

    def by_input(self) -> "GgufTensor":
        """Return a float matrix as [inputs, outputs], like GPT-2's checkpoints. A `Scheme` needs no such change."""
        return self if self.type in EXACT_TYPES else replace(self, shape=self.shape[::-1], transposed=True)

    def read(self) -> NDArray[Any]:
        """Return the values as the checkpoint had them."""
        if self.transposed:
            return replace(self, shape=self.shape[::-1], transposed=False).read().T
        if self.type in FLOAT_TYPES:
            values = self._rows().view(self.dtype.numpy()).reshape(self.shape)
        else:
            try:
                values = dequantize(self._rows(), self.type).reshape(self.shape)
            except NotImplementedError:
                cause = f"{self.path} has {self.type.name} tensors, which the gguf package cannot unpack"
                raise ModelError(f"{cause}. {OTHER_QUANTIZATION}") from None
        return values - self.added if self.added else values

    def as_weight(self) -> Weight:
        """Return a matrix of one of `EXACT_TYPES` with its own codes and scales, without reading it."""
        outputs, inputs = self.shape
        if self.type == Type.MXFP4:
            parts = (lambda: self._blocks()[..., 1:]), (lambda: self._blocks()[..., 0])
            return microscaled_weight(self.shape, *parts, alternating=False)
        if self.type != Type.Q4_0:
            return Weight(format_of(ir.DataType.INT8), self.shape, self._signed_codes, self._scales)
        return integer_weight(
            4,
            (outputs, inputs),
            lambda: (self._signed_codes() + Q4_ZERO).view(np.uint8),
            self._scales,
            lambda: np.full((outputs, inputs // GROUP), Q4_ZERO, np.uint8),
            np.arange(inputs) // GROUP,
        )

    def _signed_codes(self) -> NDArray[np.int8]:
        blocks = self._blocks()
        blocks[..., :2] = np.ones(1, np.float16).view(np.uint8)  # so that the package unpacks the bare integers
        codes = np.empty((len(blocks), self.shape[-1]), np.int8)
        for rows in (slice(start, start + SLAB_ROWS) for start in range(0, len(blocks), SLAB_ROWS)):
            codes[rows] = dequantize(blocks[rows].reshape(len(codes[rows]), -1), self.type)
        return codes

    def _scales(self) -> NDArray[np.float16]:
        """Return each block's scale, which may be negative."""
        return self._blocks()[..., :2].view(np.float16)[..., 0].copy()

    def _blocks(self) -> NDArray[np.uint8]:
        rows = self._rows()
        return rows.reshape(len(rows), -1, GGML_QUANT_SIZES[self.type][1])

    def _rows(self) -> NDArray[np.uint8]:
        content = self.read_bytes()
        if head := self.interleaved_head:
            content = content.reshape(self.shape[0] // head, head // 2, 2, -1).swapaxes(1, 2)
        return np.ascontiguousarray(content).reshape(math.prod(self.shape[:-1]), -1)
