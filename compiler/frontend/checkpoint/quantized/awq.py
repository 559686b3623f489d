"""AWQ's GEMM layout: [inputs, outputs / 8] words, each with eight outputs interleaved."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import WORDS, Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.stored import Scheme, Stored, count_words, unpack_words

NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its outputs is


def describe(settings: Config) -> Scheme:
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

    def read(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Stored | None:
        if f"{module}.qweight" not in checkpoint:
            return None
        groups, words = np.arange(inputs) // (group_size or inputs), count_words(outputs, 4)
        codes = checkpoint.take(f"{module}.qweight", (inputs, words), WORDS)
        zeros = checkpoint.take(f"{module}.qzeros", (int(groups[-1]) + 1, words), WORDS)
        scales = checkpoint.take(f"{module}.scales", (int(groups[-1]) + 1, outputs))

        def by_output(packed: NDArray[Any]) -> NDArray[np.uint8]:
            return (
                unpack_words(packed, 4).reshape(len(packed), -1, 8)[..., NIBBLES].reshape(len(packed), -1).T[:outputs]
            )

        return Stored(
            "int4", lambda: by_output(codes.read()), lambda: scales.read().T, lambda: by_output(zeros.read()), groups
        )

    return read
