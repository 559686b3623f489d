"""MXFP4: 4-bit floats (E2M1) in groups of 32, each group with a power of two (E8M0) for its scale."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme
from precast.quantize.formats import GROUP, format_of
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError

BYTES = (ir.DataType.UINT8,)
NAN_EXPONENT = 255


def describe(settings: Config) -> Scheme:
    """Return a reader that finds no quantized module: only experts are quantized, and `take_experts` reads those."""
    return lambda checkpoint, module, outputs, inputs: None


def take_experts(checkpoint: Checkpoint, name: str, experts: int, outputs: int, inputs: int) -> list[Weight]:
    """Return each expert's weight from the tensors `name_blocks` and `name_scales`."""
    if inputs % GROUP:
        raise ModelError(f"{name}_blocks cannot hold rows of {inputs}. Check that config.json is this checkpoint's.")
    groups = (experts, outputs, inputs // GROUP)
    blocks = checkpoint.take(f"{name}_blocks", (*groups, GROUP // 2), BYTES).unstack()
    exponents = checkpoint.take(f"{name}_scales", groups, BYTES).unstack()
    return [
        microscaled_weight((outputs, inputs), own.read, scales.read, alternating=True)
        for own, scales in zip(blocks, exponents, strict=True)
    ]


def microscaled_weight(shape: tuple[int, ...], blocks: Reader, exponents: Reader, *, alternating: bool) -> Weight:
    """Return the weight whose `blocks` are bytes [outputs, groups, 16], and whose `exponents` are [outputs, groups].

    A group's inputs are `alternating` between low and high nibbles, or else its first half is in the low ones.
    """
    format = format_of(ir.DataType.INT8, ir.DataType.FLOAT8E8M0)
    codebook = np.array(format.codebook, np.int8)
    tables = np.tile(codebook, 16).tobytes(), codebook.repeat(16).tobytes()

    def codes() -> NDArray[Any]:
        packed = blocks().tobytes()
        halves = [np.frombuffer(packed.translate(table), np.int8).reshape(-1, GROUP // 2) for table in tables]
        return np.stack(halves, axis=2 if alternating else 1).reshape(shape)

    def scales() -> NDArray[Any]:
        # The codes are twice the 4-bit floats, so each scale is halved. The least, 2**-127, has no half, and stays.
        stored = exponents()
        halved: NDArray[Any] = stored - ((stored > 0) & (stored < NAN_EXPONENT))
        return halved.view(ir.DataType.FLOAT8E8M0.numpy())

    return Weight(format, shape, codes, scales)
