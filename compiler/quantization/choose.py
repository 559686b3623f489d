"""Turn a build's options into a recipe, by calibrating and searching where they ask for that."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from precast.compiler.cache.entries import Entry
from precast.compiler.frontend.model import Model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.options import CompileOptions
from precast.compiler.progress import Progress
from precast.compiler.quantization.calibration.text import calibration_text_for
from precast.compiler.quantization.excerpts import join_excerpts
from precast.compiler.quantization.recipe import Recipe, Trials
from precast.compiler.quantization.smoothing import ModelSmoothing, load_matrix
from precast.compiler.quantization.weights import Sequences
from precast.compiler.source.text_file import spread
from precast.quantize.forward import Batch, split_at_matrices
from precast.quantize.graph import find_weights
from precast.quantize.mixed_precision import list_mixes, smallest_within, tie_siblings
from precast.quantize.sensitivity import measure_sensitivity

TRIALS = 5
CALIBRATED_TRIALS = 3  # each one calibrates again
PROBE_TOKENS = 1024  # that sensitivity is measured on
PROBE_LENGTH = 256


def choose_recipe(model: Model, options: CompileOptions, trials: Trials, scratch: Path, progress: Progress) -> Recipe:
    """Return the recipe that the options ask for. Only a mix that is chosen by its loss is tried as a real plan."""
    sizes = trials.weight_sizes() if options.quant == "auto" else None  # first, since it may refuse the size
    recipe = Recipe(str(options.quant))
    if options.calibrates:
        recipe = Recipe(recipe.formats, calibration_text_for(model, options, trials, progress), model.cache_key())
    if sizes is None:
        return recipe
    length = min(PROBE_LENGTH, model.max_context)
    text = recipe.calibration or join_excerpts(read_tokenizer_files(model.source.folder), length)
    probe = spread(list(map(list, text)), PROBE_TOKENS)
    if not recipe.calibration:
        recipe = replace(recipe, low_rank_text=probe)
    sensitivity = measure_weights(model, probe, scratch, progress)
    ties = tie_siblings(find_weights(model.graph.graph))
    mixes = list_mixes(ties, sensitivity, sizes, (options.max_size_mib or math.inf) * 2**20)
    if options.max_kld is None:
        return replace(recipe, formats=mixes[-1])
    count = CALIBRATED_TRIALS if recipe.calibration else TRIALS
    mix = smallest_within(mixes, options.max_kld, lambda mix: trials.kld(replace(recipe, formats=mix)), count)
    return replace(recipe, formats=mix)


def measure_weights(model: Model, sequences: Sequences, scratch: Path, progress: Progress) -> dict[str, float]:
    """Return the sensitivity of each float weight, by name."""

    def measure() -> dict[str, float]:
        graph = model.copy_graph().graph
        if not find_weights(graph):
            return {}
        smoothing = ModelSmoothing(model, graph, progress).scales  # RTN's, since the prediction is of white noise
        stages = split_at_matrices(graph)
        batches = [Batch.of(graph, [tokens]) for tokens in sequences]
        with (
            tempfile.TemporaryFile(dir=scratch) as file,
            progress.bar("Measuring sensitivity", 2 * len(stages) - 1) as bar,
        ):
            found = measure_sensitivity(stages, smoothing, batches, load_matrix, file, bar.update)
        return {site.name: float(kld) for site, kld in found.items()}

    return Entry("sensitivity", dict[str, float], model.cache_key(), sequences).fetch(measure, progress)
