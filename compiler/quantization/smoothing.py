"""Find the smoothing scales of a model's float weights, through the build cache."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from precast.compiler.cache.entries import Entry
from precast.compiler.frontend.model import Model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.graph.weights import find_matrix
from precast.compiler.progress import Progress
from precast.compiler.quantization.excerpts import tokenize_excerpts
from precast.quantize.constants import read_constant
from precast.quantize.formats import FLOAT32
from precast.quantize.forward import Batch, split_at_matrices
from precast.quantize.graph import WeightSite, find_weights
from precast.quantize.rtn import Smoothing
from precast.quantize.session import StageError
from precast.quantize.smoothing import measure_smoothing, round_smoothing, share_inputs
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError


def load_matrix(value: ir.Value, transposed: bool) -> Weight:
    """Read a constant with two axes: in its own format if the kernels have that, and else in float32."""
    if found := find_matrix(value, transposed=transposed):
        return found.load()
    array = read_constant(value, {}).astype(np.float32)
    return Weight.of(FLOAT32, array.T if transposed else array)


class ModelSmoothing:
    """The smoothing scales of each float weight of `graph`, a copy of the model's that is not yet quantized."""

    def __init__(self, model: Model, graph: ir.Graph, progress: Progress, *, for_gptq: bool = False) -> None:
        self._groups = share_inputs(find_weights(graph))
        sequences = tokenize_excerpts(read_tokenizer_files(model.source.folder), model.max_context, whole=model.pools)

        def measure() -> list[np.ndarray]:
            stages = split_at_matrices(graph)
            batch = Batch.of(graph, sequences)
            with progress.bar("Smoothing", len(stages)) as bar:
                found = measure_smoothing(stages, self._groups, batch, load_matrix, bar.update, for_gptq=for_gptq)
            return list(map(round_smoothing, found))

        self._scales: list[np.ndarray] | StageError
        entry = Entry("smoothing", list[np.ndarray], model.weights_key(), sequences, for_gptq)
        try:
            self._scales = entry.fetch(measure, progress)
        except StageError as error:  # raised when the scales are read, since lowering says better what is wrong
            self._scales = error

    @cached_property
    def readers(self) -> dict[WeightSite, Reader]:
        """A function that gives each weight's scales as one row. Weights that share their scales share it."""
        shared = [(group, lambda first=group[0]: self.scales[first].reshape(1, -1)) for group in self._groups]
        return {site: read for group, read in shared for site in group}

    @cached_property
    def scales(self) -> dict[WeightSite, Smoothing]:
        if isinstance(self._scales, StageError):
            raise ModelError(f"{self._scales}, so it cannot be smoothed. Use --quant none.") from self._scales
        return {site: scales for group, scales in zip(self._groups, self._scales, strict=True) for site in group}
