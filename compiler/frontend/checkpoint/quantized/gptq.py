"""GPTQ's layout: words run along the inputs, and `g_idx` gives each input's group, in any order under act-order."""

import numpy as np
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import WORDS, Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme, count_words
from precast.compiler.graph.foreign_weights import integer_weight, unpack_fields
from precast.quantize.weight import Weight

ONES = {4: 0x11111111, 8: 0x01010101}  # a 1 in each field of a word


def describe(settings: Config) -> Scheme:
    """Check the settings, and return the reader of a module's weight."""
    if (bits := settings.require("bits", int)) not in ONES:
        raise settings.unsupported("bits", "GPTQ is implemented for 4 and 8 bits")
    field = "checkpoint_format" if settings.optional("checkpoint_format", str) else "format"
    if (layout := settings.get(field, "gptq").lower()) not in ("gptq", "gptq_v2"):
        raise settings.unsupported(field, "the layouts implemented are gptq and gptq_v2")
    if settings.get("is_marlin_format", False):
        raise settings.unsupported("is_marlin_format")
    group_size = settings.group_size(128)
    act_order = settings.get("desc_act", False)
    # The first version of the format stores each zero point less one.
    offset = np.uint32(ONES[bits] if layout == "gptq" else 0)

    def read(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Weight | None:
        if f"{module}.qweight" not in checkpoint:
            return None
        g_idx = np.arange(inputs) // (group_size or inputs)
        groups = int(g_idx[-1]) + 1
        if act_order or f"{module}.g_idx" in checkpoint:
            g_idx = checkpoint.take(f"{module}.g_idx", (inputs,), WORDS).read()
        packed = checkpoint.take(f"{module}.qweight", (count_words(inputs, bits), outputs), WORDS)
        packed_zeros = checkpoint.take(f"{module}.qzeros", (groups, count_words(outputs, bits)), WORDS)
        scales = checkpoint.take(f"{module}.scales", (groups, outputs))

        def codes() -> NDArray[np.uint8]:
            return unpack_fields(packed.read().T, bits)[:, :inputs]

        def zeros() -> NDArray[np.uint8]:
            return unpack_fields(packed_zeros.read().view(np.uint32) + offset, bits).T[:outputs]

        return integer_weight(bits, (outputs, inputs), codes, lambda: scales.read().T, zeros, g_idx)

    return read
