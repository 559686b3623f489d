"""A GGUF file, shown to the families as a checkpoint."""

from collections.abc import Callable
from pathlib import Path

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.gguf.fields import Tensors
from precast.compiler.frontend.gguf.tensor import EXACT_TYPES, GgufTensor
from precast.compiler.graph.file_tensor import FileTensor
from precast.quantize.weight import Weight


class GgufCheckpoint(Checkpoint):
    """`take` gives a quantized tensor as float32. `read_quantized` gives it as it is, where a format holds it."""

    def __init__(self, path: Path, tensors: Tensors, note: Callable[[str], object]) -> None:
        super().__init__(path, tensors, note)
        self._exact = {name: tensor for name, tensor in tensors.items() if tensor.type in EXACT_TYPES}

    def read_quantized(self, _: Checkpoint, module: str, outputs: int, inputs: int) -> Weight | None:
        """Return a module's weight, or None unless one of the kernels' formats holds it. This is a `Scheme`."""
        if (tensor := self._exact.get(f"{module}.weight")) is None:
            return None
        self.take(f"{module}.weight", (outputs, inputs))
        return tensor.as_weight()

    def keeps_order(self, module: str) -> bool:
        """Return False for the gated delta rule, whose heads llama.cpp's converter reorders."""
        return ".linear_attn." not in module

    def as_table(self, tensor: FileTensor) -> Weight:
        """Keep a quantized table as it is, where a format holds it."""
        if isinstance(tensor, GgufTensor) and tensor.type in EXACT_TYPES:
            return tensor.as_weight()
        return super().as_table(tensor)
