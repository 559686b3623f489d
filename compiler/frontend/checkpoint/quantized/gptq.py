"""GPTQ's layout: words run along the inputs, and `g_idx` gives each input's group, in any order under act-order."""

import numpy as np
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import WORDS, Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.stored import (
    Scheme,
    Stored,
    asymmetric_int8,
    count_words,
    signed,
    unpack_words,
)

ONES = {4: 0x11111111, 8: 0x01010101}  # a 1 in each field of a word


def describe(settings: Config) -> Scheme:
    if (bits := settings.require("bits", int)) not in ONES:
        raise settings.unsupported("bits", "GPTQ is implemented for 4 and 8 bits")
    field = "checkpoint_format" if settings.optional("checkpoint_format", str) else "format"
    if (layout := settings.get(field, "gptq").lower()) not in ("gptq", "gptq_v2"):
        raise settings.unsupported(field, "the layouts implemented are gptq and gptq_v2")
    if settings.get("is_marlin_format", False):
        raise settings.unsupported("is_marlin_format")
    group_size, act_order = settings.group_size(128), settings.get("desc_act", False)
    # The first version of the format stores each zero point less one.
    offset = np.uint32(ONES[bits] if layout == "gptq" else 0)

    def read(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Stored | None:
        if f"{module}.qweight" not in checkpoint:
            return None
        groups = np.arange(inputs) // (group_size or inputs)
        count = int(groups[-1]) + 1
        if act_order or f"{module}.g_idx" in checkpoint:
            groups = checkpoint.take(f"{module}.g_idx", (inputs,), WORDS).read()
        packed = checkpoint.take(f"{module}.qweight", (count_words(inputs, bits), outputs), WORDS)
        packed_zeros = checkpoint.take(f"{module}.qzeros", (count, count_words(outputs, bits)), WORDS)
        scales = checkpoint.take(f"{module}.scales", (count, outputs))

        def codes() -> NDArray[np.uint8]:
            return unpack_words(packed.read().T, bits)[:, :inputs]

        def zeros() -> NDArray[np.uint8]:
            return unpack_words(packed_zeros.read().view(np.uint32) + offset, bits).T[:outputs]

        if bits == 4:
            return Stored("int4", codes, lambda: scales.read().T, zeros, groups)
        if signed(zeros()).any():
            raise asymmetric_int8(module)
        return Stored("int8", lambda: signed(codes()), lambda: scales.read().T, None, groups)

    return read
