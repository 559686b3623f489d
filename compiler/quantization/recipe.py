"""A recipe says which format each weight gets, and what text its quantization is fitted to."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from precast.compiler.frontend.model import Model
from precast.compiler.progress import Progress
from precast.compiler.quantization.weights import Calibration, Sequences, default_formats, quantized
from precast.quantize.formats import Format
from precast.quantize.graph import find_weights
from precast.quantize.mixed_precision import WeightSizes


@dataclass(frozen=True)
class Recipe:
    """How to quantize one model."""

    formats: str | Mapping[str, Format]  # a `--quant`, or the format of each initializer to quantize
    calibration: Sequences = ()  # with none, weights are quantized by RTN
    model_key: str = ""  # under which calibration's results are cached
    low_rank_text: Sequences = ()  # with some, low-rank GPTQ takes RTN's place


class Trials(Protocol):
    """What choosing a recipe needs from the later stages: throwaway plans of the model."""

    def dimensions(self) -> tuple[int, int]:
        """Return the size of the vocabulary, and the most inputs that a matrix has."""

    def weight_sizes(self) -> WeightSizes:
        """Return what each weight would take in each format. Refuse a limit on size that no mix meets."""

    def sampling_plan(self) -> AbstractContextManager[Path]:
        """Build a nearly lossless plan for this machine, which lasts as long as the block."""

    def kld(self, recipe: Recipe) -> float:
        """Build the plan that a recipe gives, and return its mean KL divergence from the model."""


def apply_recipe(
    model: Model, graph: ir.Model, recipe: Recipe, scratch: Path, progress: Progress
) -> AbstractContextManager[None]:
    """Quantize the float weights in a copy of the model's graph. They can be read until the block ends."""
    if isinstance(recipe.formats, str):
        formats = default_formats(graph, recipe.formats)
    else:
        formats = {site: recipe.formats[site.name] for site in find_weights(graph.graph) if site.name in recipe.formats}
    calibration = Calibration(recipe.calibration, recipe.model_key, scratch) if recipe.calibration else None
    return quantized(model, graph, formats, progress, calibration, recipe.low_rank_text)
