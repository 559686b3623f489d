"""The one place that says how each weight's numbers are produced."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import onnx_ir as ir

from precast.compiler.progress import Progress
from precast.quantize.calibrate import Calibrator
from precast.quantize.formats import QuantizeError, Weights
from precast.quantize.graph import GraphQuantizer, Weight, default_format, find_weights
from precast.quantize.mix import Formats
from precast.quantize.rounding import round_matrix
from precast.quantize.sensitivity import measure_sensitivity, split_layers
from precast.quantize.stages import StageError
from precast.quantize.store import WeightStore
from precast.runtime import hardware
from precast.runtime.errors import ModelError

Sequences = Sequence[Sequence[int]]


def default_formats(model: ir.Model, quant: str) -> Formats:
    """What `--quant` gives each float weight."""
    return {} if quant == "none" else {weight: default_format(weight, quant) for weight in find_weights(model.graph)}


@contextmanager
def quantized(
    model: ir.Model, formats: Formats, display: Progress, calibration: Sequences = (), scratch: Path | None = None
) -> Iterator[None]:
    """Rewrite the graph. Its weights are rounded as the block reads them, or beforehand if there is `calibration`."""
    with _rounding() as round_plainly, ExitStack() as stack:
        makers: dict[Weight, Callable[[], Weights]] = {x: partial(round_plainly, x, formats[x]) for x in formats}
        if calibration:
            store = WeightStore(Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))))
            calibrator = Calibrator(model.graph, formats, store, round_plainly, hardware.usable_cpus())
            with display.bar("Calibrating", len(calibrator.stages)) as bar:
                calibrator.run(calibration, bar.update)
            makers |= {weight: partial(store.__getitem__, weight) for weight in store}
        quantizer = GraphQuantizer(model.graph)
        for weight, format in formats.items():
            quantizer.replace(weight, format, makers[weight])
        yield


def measure_weights(model: ir.Model, sequences: Sequences, display: Progress) -> dict[Weight, float]:
    """The KL divergence that each float weight would add as int4."""
    layers, weights = split_layers(model.graph), find_weights(model.graph)
    with _rounding() as round_plainly, display.bar("Measuring sensitivity", len(layers)) as bar:
        return measure_sensitivity(layers, weights, sequences, round_plainly, hardware.usable_cpus(), bar.update)


@contextmanager
def _rounding() -> Iterator[Callable[[Weight, str], Weights]]:
    with ThreadPoolExecutor(hardware.usable_cpus()) as workers:

        def round_plainly(weight: Weight, format: str) -> Weights:
            try:
                return round_matrix(weight.read(), format, workers)
            except QuantizeError as error:
                raise QuantizeError(f"{weight.name} {error}") from None

        try:
            yield round_plainly
        except QuantizeError as error:
            raise ModelError(f"{error}. Use an undamaged copy of the model.") from error
        except StageError as error:
            raise ModelError(f"{error}. Compile without --calibrate and --quant auto.") from error
