"""Gather a build's calibration text: the user's, filled up with the excerpts and what the model writes itself."""

import math

from precast.compiler.cache.entries import Entry
from precast.compiler.frontend.model import Model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.options import CompileOptions
from precast.compiler.progress import Progress
from precast.compiler.quantization.calibration.given import tokenize_given
from precast.compiler.quantization.calibration.sampled import sample_text
from precast.compiler.quantization.excerpts import join_excerpts
from precast.compiler.quantization.recipe import Trials
from precast.compiler.source.text_file import spread
from precast.quantize.graph import find_weights
from precast.runtime.errors import OptionError
from precast.runtime.text.tokenizer import Tokenizer

LENGTH = 256
USUAL_TOKENS = 8192
TOKENS_PER_INPUT = (3, 16)  # of the widest matrix: too few to estimate its Hessian, and more than enough
EXCERPTS_SHARE = 0.25  # the most of the filling that they take. A small model writes few of the languages that it reads


def calibration_text_for(model: Model, options: CompileOptions, trials: Trials, progress: Progress) -> list[list[int]]:
    """Return token ids to calibrate on. A short text is filled up, or the weights would fit those tokens alone."""
    vocab_size, widest = trials.dimensions()
    if all(site.at_edge for site in find_weights(model.graph.graph)):
        raise OptionError("This model's layers are already quantized. Leave out --calibrate.", field="calibrate")
    tokenizer = Tokenizer(model.tokenizer_files(vocab_size))
    length = min(LENGTH, model.max_context)
    fewest, most = (count * widest for count in TOKENS_PER_INPUT)
    wanted = max(min(USUAL_TOKENS, most), fewest)
    sequences: list[list[int]] = []
    parts = []
    if path := options.calibration_text:
        given = tokenize_given(
            path, options.calibration_content or "", tokenizer, length, vocab_size, whole=model.pools
        )
        sequences += spread(given, wanted)
        parts.append(f"{sum(map(len, sequences)):,} tokens of {path.name}")
    num_tokens = sum(map(len, sequences))
    if model.pools and num_tokens < 0.9 * fewest:
        raise OptionError(
            f"This model cannot write its own text to calibrate on, and was given {num_tokens:,} tokens. "
            f"Give at least {fewest:,} with --calibration-text.",
            field="calibration_text",
        )
    if not model.pools and num_tokens <= 0.9 * wanted:
        excerpts = join_excerpts(read_tokenizer_files(model.source.folder), length)
        excerpts = spread(excerpts, int(EXCERPTS_SHARE * (wanted - num_tokens)))
        num_excerpted = sum(map(len, excerpts))
        missing = max(math.ceil((wanted - num_tokens - num_excerpted) / length), 1)
        sequences += excerpts + _sample(model, missing, length, trials, progress)
        parts.append(f"{num_excerpted:,} tokens of the smoothing text and {missing * length:,} that the model sampled")
    progress.note(f"Calibrated on {', '.join(parts)}.")
    return sequences


def _sample(model: Model, count: int, length: int, trials: Trials, progress: Progress) -> list[list[int]]:
    """Sample from a throwaway plan, which writes many times faster than ONNX Runtime could."""

    def sample() -> list[list[int]]:
        progress.say("Sampling text from the model")
        with trials.sampling_plan() as plan:
            return sample_text(plan, count, length)

    return Entry("samples", list[list[int]], model.cache_key(), count, length).fetch(sample, progress)
