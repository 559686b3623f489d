"""AWQ's GEMM layout: [inputs, outputs / 8] words, each with eight outputs interleaved."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import WORDS, Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme, count_words
from precast.compiler.graph.foreign_weights import integer_weight, unpack_fields
from precast.quantize.weight import Weight

NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its outputs is


def describe(settings: Config) -> Scheme:
    """Check the settings, and return the reader of a module's weight."""
    if settings.get("bits", 4) != 4:
        raise settings.unsupported("bits", "AWQ is implemented for 4 bits")
    for name in ("version", "format", "checkpoint_format"):
        if settings.get(name, "gemm").lower() != "gemm":
            raise settings.unsupported(name, "only AWQ's gemm layout is implemented")
    if settings.get("backend", "autoawq") == "llm-awq":
        raise settings.unsupported("backend", "only AutoAWQ's layout is implemented")
    if not settings.get("zero_point", True):
        raise settings.unsupported("zero_point")
    group_size = settings.group_size(128)

    def read(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Weight | None:
        if f"{module}.qweight" not in checkpoint:
            return None
        g_idx = np.arange(inputs) // (group_size or inputs)
        groups = int(g_idx[-1]) + 1
        words = count_words(outputs, 4)
        codes = checkpoint.take(f"{module}.qweight", (inputs, words), WORDS)
        zeros = checkpoint.take(f"{module}.qzeros", (groups, words), WORDS)
        scales = checkpoint.take(f"{module}.scales", (groups, outputs))

        def by_output(packed: NDArray[Any]) -> NDArray[np.uint8]:
            fields = unpack_fields(packed, 4).reshape(len(packed), -1, 8)
            return fields[..., NIBBLES].reshape(len(packed), -1).T[:outputs]

        parts = (lambda: by_output(codes.read())), (lambda: scales.read().T), (lambda: by_output(zeros.read()))
        return integer_weight(4, (outputs, inputs), *parts, g_idx)

    return read
