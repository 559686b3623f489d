"""A GGUF file, shown to the families as a checkpoint."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.quantized.stored import Stored
from precast.compiler.frontend.gguf.architectures import Tensors
from precast.compiler.frontend.gguf.tensor import EXACT_FORMATS
from precast.quantize.formats import GROUP


class GgufCheckpoint(Checkpoint):
    """A quantized matrix is float32 to whoever takes it, unless `read_exact` takes it first."""

    def __init__(self, path: Path, tensors: Tensors, note: Callable[[str], object]) -> None:
        super().__init__(path, tensors, note)
        self._exact = {name: tensor for name, tensor in tensors.items() if tensor.type in EXACT_FORMATS}

    def read_exact(self, _: Checkpoint, module: str, outputs: int, inputs: int) -> Stored | None:
        """Its `Scheme`."""
        if (tensor := self._exact.get(f"{module}.weight")) is None:
            return None
        self.take(f"{module}.weight", (outputs, inputs))
        format = EXACT_FORMATS[tensor.type]
        zeros = tensor.zeros if format == "int4" else None
        return Stored(format, tensor.codes, tensor.scales, zeros, np.arange(inputs) // GROUP)
