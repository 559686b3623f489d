"""Turn a build's options into a recipe, by calibrating and searching where they ask for that."""

from dataclasses import replace

from precast.compiler.frontend.model import Model
from precast.compiler.options import CompileOptions
from precast.compiler.progress import Progress
from precast.compiler.quantization.calibration.text import calibration_text_for, probe_text
from precast.compiler.quantization.recipe import Recipe, Trials
from precast.compiler.quantization.weights import measure_weights
from precast.quantize.mixed_precision import Formats, choose_mix

TRIALS = 5
CALIBRATED_TRIALS = 3  # each one calibrates again


def choose_recipe(model: Model, options: CompileOptions, trials: Trials, progress: Progress) -> Recipe:
    """Return the recipe that the options ask for."""
    recipe = Recipe(str(options.quant))
    if options.calibrates:
        sequences = calibration_text_for(model, options, trials, progress)
        recipe = Recipe(recipe.formats, sequences, model.cache_key())
    if options.quant == "auto" and options.max_kld is not None:
        return _smallest_mix(model, recipe, options.max_kld, trials, progress)
    return recipe


def _smallest_mix(model: Model, recipe: Recipe, max_kld: float, trials: Trials, progress: Progress) -> Recipe:
    """Score mixes of formats as real plans, and return the smallest that meets the budget, or else the best."""

    def with_mix(formats: Formats) -> Recipe:
        return replace(recipe, formats={site.name: format for site, format in formats.items()})

    sensitivity = measure_weights(model, probe_text(model, recipe.calibration, trials, progress), progress)
    count = CALIBRATED_TRIALS if recipe.calibration else TRIALS
    return with_mix(choose_mix(sensitivity, max_kld, lambda formats: trials.kld(with_mix(formats)), count))
