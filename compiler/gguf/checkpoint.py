"""A GGUF file, shown to the families as a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from precast.compiler.export.checkpoint import Checkpoint
from precast.compiler.export.quantized.stored import Stored
from precast.compiler.files import ModelFolder
from precast.compiler.gguf.architectures import Fields, Tensors
from precast.compiler.gguf.tensor import EXACT_FORMATS, GgufTensor
from precast.quantize.formats import GROUP


class GgufConfig(ModelFolder):
    """Its config.json is the one made from the metadata."""

    def __init__(self, path: Path, config: Fields) -> None:
        super().__init__(path)
        self._config = config

    def read_json(self, name: str) -> dict[str, Any]:
        return self._config


class GgufCheckpoint(Checkpoint):
    """A quantized matrix is float32 to whoever takes it, unless `read_exact` takes it first."""

    def __init__(self, path: Path, tensors: Tensors, note: Callable[[str], object]) -> None:
        self._folder, self.note, self._tensors, self._unused = ModelFolder(path), note, dict(tensors), set(tensors)


def read_exact(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Stored | None:
    """The `Scheme` of every GGUF file."""
    if f"{module}.weight" not in checkpoint:
        return None
    tensor = checkpoint.take(f"{module}.weight", (outputs, inputs))
    assert isinstance(tensor, GgufTensor)
    if (format := EXACT_FORMATS.get(tensor.type)) is None:
        return None
    zeros = tensor.zeros if format == "int4" else None
    return Stored(format, tensor.codes, tensor.scales, zeros, np.arange(inputs) // GROUP)
