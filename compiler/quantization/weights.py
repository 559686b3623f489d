"""The one place that says how each weight's numbers are produced."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir
import xxhash

from precast.compiler.cache.entries import Entry, digest
from precast.compiler.frontend.model import Model
from precast.compiler.graph.onnx_file import tensor_of
from precast.compiler.progress import Progress
from precast.quantize.calibrate import Calibrator
from precast.quantize.formats import QuantizeError, Weights
from precast.quantize.graph import GraphQuantizer, Weight, default_format, find_weights
from precast.quantize.mixed_precision import Formats
from precast.quantize.rtn import round_matrix
from precast.quantize.sensitivity import measure_sensitivity, split_layers
from precast.quantize.stages import StageError
from precast.quantize.store import WeightStore, decode_weights, encode_weights
from precast.runtime.errors import ModelError
from precast.runtime.system import hardware

Sequences = Sequence[Sequence[int]]
Rounder = Callable[[Weight, str], Weights]


def default_formats(model: ir.Model, quant: str) -> Formats:
    """What `--quant` gives each float weight."""
    return {} if quant == "none" else {weight: default_format(weight, quant) for weight in find_weights(model.graph)}


@dataclass(frozen=True)
class Calibration:
    """Text to fit the rounding to, the key of the model that it runs through, and a folder to work in."""

    sequences: Sequences
    model_key: str
    scratch: Path


@contextmanager
def quantized(
    model: ir.Model, formats: Formats, display: Progress, calibration: Calibration | None = None
) -> Iterator[None]:
    """Rewrite the graph. Its weights are rounded as the block reads them, or beforehand if there is `calibration`."""
    with _rounding(display) as round_plainly, ExitStack() as stack:
        makers: dict[Weight, Callable[[], Weights]] = {x: partial(round_plainly, x, formats[x]) for x in formats}
        if calibration:
            store = WeightStore(Path(stack.enter_context(tempfile.TemporaryDirectory(dir=calibration.scratch))))
            _calibrate(model, formats, calibration, store, round_plainly, display)
            makers |= {weight: partial(store.__getitem__, weight) for weight in store}
        quantizer = GraphQuantizer(model.graph)
        for weight, format in formats.items():
            quantizer.replace(weight, format, makers[weight])
        yield


def _calibrate(
    model: ir.Model,
    formats: Formats,
    calibration: Calibration,
    store: WeightStore,
    round_plainly: Rounder,
    display: Progress,
) -> None:
    """Fill `store`, and change the norms that calibration folds gains into. The cache gives all of that or none."""
    weights, initializers = {weight.name: weight for weight in formats}, model.graph.initializers
    key = digest(calibration.model_key, calibration.sequences, {name: formats[x] for name, x in weights.items()})
    listed = Entry("calibration", key).read()
    rounded_names, norms = msgspec.msgpack.decode(listed) if listed else ([], {})
    for name in rounded_names:
        if content := Entry("calibration", key, name).read():
            store[weights[name]] = decode_weights(content)
    display.count("calibration", reused=(whole := listed is not None and len(store) == len(rounded_names)))
    if whole:
        for name, content in norms.items():
            initializers[name].const_value = ir.Tensor(decode_weights(content).codes, name=name)
        return
    store.clear()
    before = {name: value.const_value for name, value in initializers.items()}
    calibrator = Calibrator(model.graph, formats, store, round_plainly, hardware.usable_cpus())
    with display.bar("Calibrating", len(calibrator.stages)) as bar:
        calibrator.run(calibration.sequences, bar.update)
    for weight, rounded in store.items():
        Entry("calibration", key, weight.name).write(encode_weights(rounded))
    changed = {name: value for name, value in initializers.items() if value.const_value is not before[name]}
    norms = {name: encode_weights(Weights(tensor_of(value).numpy())) for name, value in changed.items()}
    Entry("calibration", key).write(msgspec.msgpack.encode(([weight.name for weight in store], norms)))


def measure_weights(model: Model, sequences: Sequences, display: Progress) -> dict[Weight, float]:
    """The KL divergence that each float weight would add as int4."""
    graph = model.read()[0].graph
    layers, weights = split_layers(graph), find_weights(graph)

    def measure() -> bytes:
        with _rounding(display) as round_plainly, display.bar("Measuring sensitivity", len(layers)) as bar:
            found = measure_sensitivity(layers, weights, sequences, round_plainly, hardware.usable_cpus(), bar.update)
        return json.dumps({weight.name: float(kld) for weight, kld in found.items()}).encode()

    by_name = {weight.name: weight for weight in weights}
    found = json.loads(Entry("sensitivity", model.key(), sequences).fetch(measure, display))
    return {by_name[name]: kld for name, kld in found.items()}


@contextmanager
def _rounding(display: Progress) -> Iterator[Rounder]:
    with ThreadPoolExecutor(hardware.usable_cpus()) as workers:

        def round_plainly(weight: Weight, format: str) -> Weights:
            matrix = np.ascontiguousarray(weight.read())
            entry = Entry(
                "weights",
                format,
                matrix.shape,
                matrix.dtype.name,
                xxhash.xxh3_128_hexdigest(matrix.view(np.uint8).data),
            )
            try:
                return decode_weights(
                    entry.fetch(lambda: encode_weights(round_matrix(matrix, format, workers)), display)
                )
            except QuantizeError as error:
                raise QuantizeError(f"{weight.name} {error}") from None

        try:
            yield round_plainly
        except QuantizeError as error:
            raise ModelError(f"{error}. Use an undamaged copy of the model.") from error
        except StageError as error:
            raise ModelError(f"{error}. Compile without --calibrate and --quant auto.") from error
