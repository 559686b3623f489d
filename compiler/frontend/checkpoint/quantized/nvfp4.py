"""NVFP4: 4-bit floats (E2M1), with an e4m3 scale for each 16 inputs and a float32 scale for the tensor."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.quantized.fp8 import E4M3
from precast.compiler.graph.foreign_weights import unpack_fields
from precast.quantize.formats import NVFP4
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError
from precast.targets.layout.arrays import translate

RUN = NVFP4.run


def take_weight(
    checkpoint: Checkpoint, module: str, shape: tuple[int, int], codes: str, tensor_scale: str, *, divides: bool
) -> Weight:
    """Return a module's weight, given the last parts of its tensors' names. Its scale `divides`, or multiplies."""
    outputs, inputs = shape
    if inputs % RUN:
        raise ModelError(f"{module} cannot hold rows of {inputs} in NVFP4. Check that config.json is its own.")
    checkpoint.skip_activation_scales(module)
    packed = checkpoint.take(f"{module}.{codes}", (outputs, inputs // 2), (ir.DataType.UINT8,))
    steps = checkpoint.take(f"{module}.weight_scale", (outputs, inputs // RUN), E4M3)
    scale = float(checkpoint.take_blocks(f"{module}.{tensor_scale}", (1, 1), (1, 1))().item())
    if not math.isfinite(scale) or (divides and not scale):
        raise ModelError(f"{module}.{tensor_scale} is {scale}. Use an undamaged copy of the model.")
    return nvfp4_weight(shape, lambda: unpack_fields(packed.read(), 4), steps.read, 1 / scale if divides else scale)


def nvfp4_weight(shape: tuple[int, ...], nibbles: Reader, steps: Reader, tensor_scale: float) -> Weight:
    """Return the weight whose `nibbles` are the bits of its 4-bit floats, a byte each."""

    def codes() -> NDArray[Any]:
        return translate(nibbles(), np.resize(np.array(NVFP4.codebook, np.int8), 256)).view(np.int8)

    def scales() -> NDArray[Any]:
        return np.full((shape[0], 1), tensor_scale / 2, np.float32)  # the codes are twice the 4-bit floats

    return Weight(NVFP4, shape, codes, scales, steps=steps)
