"""FP8 checkpoints: e4m3 weights with a scale for each tensor, output or block."""

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme
from precast.quantize.formats import format_of
from precast.quantize.weight import Weight

E4M3 = (ir.DataType.FLOAT8E4M3FN,)


def describe(settings: Config) -> Scheme:
    """Check the settings, and return the reader of a module's weight."""
    block = read_block(settings, "weight_block_size")

    def read(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Weight | None:
        # Despite its name, weight_scale_inv multiplies too.
        names = [name for name in (f"{module}.weight_scale_inv", f"{module}.weight_scale") if name in checkpoint]
        if not names:
            return None
        checkpoint.skip_activation_scales(module)
        codes = checkpoint.take(f"{module}.weight", (outputs, inputs), E4M3)
        rows, columns = block or (outputs if checkpoint.size(names[0]) == 1 else 1, inputs)
        scales = checkpoint.take_blocks(names[0], (outputs, inputs), (rows, columns))
        return Weight(format_of(codes.dtype), (outputs, inputs), codes.read, scales, None, np.arange(inputs) // columns)

    return read


def read_block(settings: Config, name: str) -> tuple[int, int] | None:
    """Return how many outputs and inputs share a scale, or None if the settings do not say."""
    if (block := settings.optional(name, list)) is None:
        return None
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise settings.unsupported(name, "it should be two positive numbers")
    return block[0], block[1]
