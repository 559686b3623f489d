"""A tensor in one of ggml's types: its values, and those same values in a format of ours where one holds them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.quantized.microscaling import microscaled_weight
from precast.compiler.frontend.checkpoint.quantized.nvfp4 import nvfp4_weight
from precast.compiler.frontend.gguf.blocks import PARTS, Part, fields
from precast.compiler.graph.file_tensor import FileTensor
from precast.compiler.graph.foreign_weights import integer_weight
from precast.quantize.formats import GROUP, find_format, format_of
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError

FLOAT_TYPES = {Type.F32: ir.DataType.FLOAT, Type.F16: ir.DataType.FLOAT16, Type.BF16: ir.DataType.BFLOAT16}
EXACT_TYPES = (*PARTS, Type.MXFP4, Type.NVFP4)
"""The types that a format of the kernels holds exactly."""
OTHER_QUANTIZATION = "Use another quantization of the model, such as Q8_0 or Q4_K_M."
Q4_ZERO = 8
E4M3_NAN = 0x7F


@dataclass(frozen=True)
class GgufTensor(FileTensor):
    """A tensor in a GGUF file. `dtype` is the type that `read` returns, which is float32 if it is quantized."""

    type: Type
    interleaved_head: int | None = None  # the rows of each head of this size alternate between its two halves
    added: float = 0  # what the converter added to each value
    tensor_scale: float = 1  # on each value of NVFP4, which a file stores as a tensor of its own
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
                values = dequantize(self._rows(), self.type).reshape(self.shape) * np.float32(self.tensor_scale)
            except NotImplementedError:
                cause = f"{self.path} has {self.type.name} tensors, which the gguf package cannot unpack"
                raise ModelError(f"{cause}. {OTHER_QUANTIZATION}") from None
        return values - self.added if self.added else values

    def as_weight(self) -> Weight:
        """Return a matrix of one of `EXACT_TYPES` with its own codes and scales, without reading it."""
        outputs, inputs = self.shape

        def reader(part: Part) -> Reader:
            return lambda: part(self._blocks()).reshape(outputs, -1)

        if self.type == Type.MXFP4:
            return microscaled_weight(
                self.shape, reader(lambda x: x[:, 1:]), reader(lambda x: x[:, 0]), alternating=False
            )
        if self.type == Type.NVFP4:
            return nvfp4_weight(self.shape, reader(fields(4, 36, 4, 8)), reader(_nvfp4_steps), self.tensor_scale)
        parts: dict[str, Any] = {role: reader(part) for role, part in PARTS[self.type].items()}
        if self.type == Type.Q4_0:
            zeros = partial(np.full, (outputs, inputs // GROUP), Q4_ZERO, np.uint8)
            return integer_weight(4, (outputs, inputs), **parts, zeros=zeros, g_idx=np.arange(inputs) // GROUP)
        if self.type == Type.Q8_0:
            return Weight(format_of(ir.DataType.INT8, ir.DataType.FLOAT16), self.shape, **parts)
        return Weight(find_format(self.type.name.lower()), self.shape, **parts)

    def _blocks(self) -> NDArray[np.uint8]:
        return self._rows().reshape(-1, GGML_QUANT_SIZES[self.type][1])

    def _rows(self) -> NDArray[np.uint8]:
        content = self.read_bytes()
        if head := self.interleaved_head:
            content = content.reshape(self.shape[0] // head, head // 2, 2, -1).swapaxes(1, 2)
        return np.ascontiguousarray(content).reshape(math.prod(self.shape[:-1]), -1)


def _nvfp4_steps(blocks: NDArray[np.uint8]) -> NDArray[Any]:
    """Return each block's four e4m3 scales. ggml reads a NaN as zero."""
    bits = blocks[:, :4]
    steps: NDArray[Any] = np.where(bits == E4M3_NAN, 0, bits & 0x7F).view(ir.DataType.FLOAT8E4M3FN.numpy())
    return steps
