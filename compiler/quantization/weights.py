"""Quantize a graph's float weights, by RTN or with calibration, through the build cache."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import xxhash

from precast.compiler.cache.entries import Entry, digest
from precast.compiler.frontend.model import Model
from precast.compiler.graph.onnx_file import tensor_of
from precast.compiler.graph.weights import replace_weight
from precast.compiler.progress import Progress
from precast.quantize.calibrate import Calibrator
from precast.quantize.formats import Format, QuantizeError, find_format
from precast.quantize.graph import WeightSite, default_format, find_weights
from precast.quantize.mixed_precision import Formats
from precast.quantize.rtn import quantize_rtn
from precast.quantize.sensitivity import measure_sensitivity, split_layers
from precast.quantize.session import StageError
from precast.quantize.store import WeightStore
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError
from precast.runtime.system import hardware

Sequences = Sequence[Sequence[int]]
Quantizer = Callable[[WeightSite, Format], Weight]


def default_formats(model: ir.Model, quant: str) -> Formats:
    """Return the format that `--quant` gives each float weight."""
    if quant == "none":
        return {}
    return {site: default_format(site, find_format(quant)) for site in find_weights(model.graph)}


@dataclass(frozen=True)
class Calibration:
    """Calibration text, the key of the model that it runs through, and a folder to work in."""

    sequences: Sequences
    model_key: str
    scratch: Path


@contextmanager
def quantized(
    model: ir.Model, formats: Formats, display: Progress, calibration: Calibration | None = None
) -> Iterator[None]:
    """Rewrite the graph. Its weights are quantized as the block reads them, or beforehand if there is `calibration`."""
    with _rtn_quantizer(display) as rtn, ExitStack() as stack:
        makers: dict[WeightSite, Callable[[], Weight]] = {x: partial(rtn, x, formats[x]) for x in formats}
        if calibration:
            store = WeightStore(Path(stack.enter_context(tempfile.TemporaryDirectory(dir=calibration.scratch))))
            _calibrate(model, formats, calibration, store, rtn, display)
            makers |= {site: partial(store.__getitem__, site) for site in store}
        latest: dict[WeightSite, Weight] = {}  # a weight's parts are read one after another, so one is enough to keep
        stack.callback(latest.clear)

        def make(site: WeightSite) -> Weight:
            if site not in latest:
                latest.clear()
                latest[site] = makers[site]()
            return latest[site]

        for site, format in formats.items():
            replace_weight(model.graph, site, Weight.deferred(format, site.shape, partial(make, site)))
        yield


def _calibrate(
    model: ir.Model,
    formats: Formats,
    calibration: Calibration,
    store: WeightStore,
    rtn: Quantizer,
    display: Progress,
) -> None:
    """Fill `store`, and change the norms that calibration folds scales into. The cache gives all or none."""
    sites = {site.name: site for site in formats}
    initializers = model.graph.initializers
    key = digest(calibration.model_key, calibration.sequences, {name: formats[x].name for name, x in sites.items()})
    index = Entry("calibration", tuple[list[str], dict[str, np.ndarray]], key)
    listed = index.read()
    names, norms = listed or ([], {})
    for name in names:
        if arrays := Entry("calibration", list[np.ndarray], key, name).read():
            store[sites[name]] = Weight.of(formats[sites[name]], *arrays)
    reused = listed is not None and len(store) == len(names)
    display.count("calibration", reused=reused)
    if reused:
        for name, array in norms.items():
            initializers[name].const_value = ir.Tensor(array, name=name)
        return
    store.clear()
    before = {name: value.const_value for name, value in initializers.items()}
    calibrator = Calibrator(model.graph, formats, store, rtn, hardware.usable_cpus())
    with display.bar("Calibrating", len(calibrator.stages)) as bar:
        calibrator.run(calibration.sequences, bar.update)
    for site, weight in store.items():
        Entry("calibration", list[np.ndarray], key, site.name).write(list(weight.arrays()))
    changed = {name: value for name, value in initializers.items() if value.const_value is not before[name]}
    norms = {name: tensor_of(value).numpy() for name, value in changed.items()}
    index.write(([site.name for site in store], norms))


def measure_weights(model: Model, sequences: Sequences, display: Progress) -> dict[WeightSite, float]:
    """Return the KL divergence that each float weight would add in the narrow format of a mix."""
    graph = model.copy_graph().graph
    layers = split_layers(graph)
    sites = find_weights(graph)

    def measure() -> dict[str, float]:
        with _rtn_quantizer(display) as rtn, display.bar("Measuring sensitivity", len(layers)) as bar:
            found = measure_sensitivity(layers, sites, sequences, rtn, hardware.usable_cpus(), bar.update)
        return {site.name: float(kld) for site, kld in found.items()}

    by_name = {site.name: site for site in sites}
    found = Entry("sensitivity", dict[str, float], model.cache_key(), sequences).fetch(measure, display)
    return {by_name[name]: kld for name, kld in found.items()}


@contextmanager
def _rtn_quantizer(display: Progress) -> Iterator[Quantizer]:
    with ThreadPoolExecutor(hardware.usable_cpus()) as workers:

        def rtn(site: WeightSite, format: Format) -> Weight:
            matrix = np.ascontiguousarray(site.read())
            entry = Entry(
                "weights",
                list[np.ndarray],
                format.name,
                matrix.shape,
                matrix.dtype.name,
                xxhash.xxh3_128_hexdigest(matrix.view(np.uint8).data),
            )
            try:
                return Weight.of(
                    format, *entry.fetch(lambda: list(quantize_rtn(matrix, format, workers).arrays()), display)
                )
            except QuantizeError as error:
                raise QuantizeError(f"{site.name} {error}") from None

        try:
            yield rtn
        except QuantizeError as error:
            raise ModelError(f"{error}. Use an undamaged copy of the model.") from error
        except StageError as error:
            raise ModelError(f"{error}. Compile without --calibrate and --quant auto.") from error
