"""Gather a build's sample text: the user's, filled up with what the model writes itself."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from precast.compiler.cache.entries import Entry
from precast.compiler.frontend.tokenizer import checked_tokenizer_files
from precast.compiler.lower.program import read_program
from precast.compiler.plan.build import Build
from precast.compiler.progress import Progress
from precast.compiler.quantization.calibration.given import tokenize_given
from precast.compiler.quantization.calibration.sampled import sample_text
from precast.compiler.source.text_file import spread
from precast.quantize.formats import NEAR_LOSSLESS
from precast.quantize.graph import find_weights
from precast.runtime.errors import OptionError
from precast.runtime.text.tokenizer import Tokenizer
from precast.targets import ops
from precast.targets.registry import find_targets

LENGTH = 256
USUAL_TOKENS = 8192
TOKENS_PER_INPUT = (3, 16)  # of the widest matrix: too few to pin down its inputs' moments, and more than enough
PROBE_COUNT, PROBE_LENGTH = 6, 96  # sensitivity takes about one pass over these for each layer


@dataclass(frozen=True)
class GivenText:
    """The content of `--calibration-text`."""

    path: Path
    content: str


def calibration_text_for(build: Build, given: GivenText | None, scratch: Path) -> list[list[int]]:
    """Token ids to calibrate on. Too few would fit the weights to those tokens alone, hence the filling up."""
    graph, context = build.model.read()
    program, length = read_program(graph, context), min(LENGTH, context)
    if all(weight.at_edge for weight in find_weights(graph.graph)):
        raise OptionError("This model's layers are already quantized. Leave out --calibrate.", field="calibrate")
    tokenizer = Tokenizer(checked_tokenizer_files(build.model.source, program.vocab_size))
    widest = max(matrix.inputs for matrix in program.constants if isinstance(matrix, ops.MatrixOperand))
    fewest, most = (count * widest for count in TOKENS_PER_INPUT)
    wanted, own = max(min(USUAL_TOKENS, most), fewest), []
    if given:
        own = spread(tokenize_given(given.path, given.content, tokenizer, length, program.vocab_size), wanted)
    count = sum(map(len, own))
    missing = 0 if count > 0.9 * wanted else -((count - wanted) // length)
    parts = [f"{count:,} tokens of {given.path.name}"] if given else []
    parts += [f"{missing * length:,} tokens that the model sampled itself"] if missing else []
    sampled = _sample(build, missing, length, scratch) if missing else []
    build.display.note(f"Calibrated on {' and '.join(parts)}.")
    return own + sampled


def probe_text(build: Build, scratch: Path) -> list[list[int]]:
    """A few sequences of one length to measure sensitivity on: from the calibration text if there is any."""
    length = min(PROBE_LENGTH, build.model.read()[1])
    if not build.calibration:
        return _sample(build, PROBE_COUNT, length, scratch)
    length = min(length, max(map(len, build.calibration)))
    long_enough = [list(tokens[:length]) for tokens in build.calibration if len(tokens) >= length]
    return spread(long_enough, PROBE_COUNT * length)


def _sample(build: Build, count: int, length: int, scratch: Path) -> list[list[int]]:
    """From a throwaway int8 plan for this machine, which writes many times faster than the reference could."""

    def sample() -> bytes:
        build.display.say("Sampling text from the model")
        quick = Build(build.model, find_targets(["cpu"]), {"kv_dtype": "fp16"}, Progress(visible=False))
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            quick.write(Path(folder), NEAR_LOSSLESS.name)
            return json.dumps(sample_text(Path(folder), count, length)).encode()

    sampled: list[list[int]] = json.loads(
        Entry("samples", build.model.key(), count, length).fetch(sample, build.display)
    )
    return sampled
