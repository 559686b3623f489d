"""Quantize a graph's float weights, by RTN, by low-rank GPTQ or with calibration, through the build cache."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import xxhash

from precast.compiler.cache.entries import Entry, digest
from precast.compiler.frontend.model import Model
from precast.compiler.graph.weights import replace_weights
from precast.compiler.progress import Progress
from precast.compiler.quantization.smoothing import ModelSmoothing, load_matrix
from precast.quantize.calibrate import Calibrator
from precast.quantize.formats import Format, QuantizeError, find_format
from precast.quantize.forward import Batch, split_at_matrices
from precast.quantize.graph import WeightSite, default_format, find_weights
from precast.quantize.low_rank import LowRankHessian, measure_hessians, quantize_low_rank
from precast.quantize.rtn import quantize_rtn
from precast.quantize.session import StageError
from precast.quantize.smoothing import share_inputs
from precast.quantize.store import WeightStore
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError
from precast.runtime.system import hardware

Sequences = Sequence[Sequence[int]]
Formats = dict[WeightSite, Format]  # a weight that is left out keeps its float type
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
    model: Model,
    graph: ir.Model,
    formats: Formats,
    display: Progress,
    calibration: Calibration | None = None,
    low_rank_text: Sequences = (),
) -> Iterator[None]:
    """Rewrite a copy of the model's graph. Without `calibration`, weights are quantized as the block reads them."""
    if not formats:
        yield
        return
    smoothing = ModelSmoothing(model, graph.graph, display, for_gptq=bool(calibration or low_rank_text))
    hessians = _find_hessians(model, graph.graph, smoothing, low_rank_text, display) if low_rank_text else {}
    with _quantizer(smoothing, hessians, display) as quantize, ExitStack() as stack:
        makers: dict[WeightSite, Callable[[], Weight]] = {x: partial(quantize, x, formats[x]) for x in formats}
        if calibration:
            store = WeightStore(Path(stack.enter_context(tempfile.TemporaryDirectory(dir=calibration.scratch))))
            calibrator = Calibrator(graph.graph, formats, store, smoothing.scales, quantize, load_matrix)
            _calibrate(calibrator, formats, calibration, store, display)
            makers = {site: partial(store.__getitem__, site) for site in formats}
        latest: dict[WeightSite, Weight] = {}  # a weight's parts are read one after another, so one is enough to keep
        stack.callback(latest.clear)

        def make(site: WeightSite) -> Weight:
            if site not in latest:
                latest.clear()
                latest[site] = makers[site]()
            return latest[site]

        def deferred(site: WeightSite, format: Format) -> Weight:
            if not format.is_rotated:
                return Weight.deferred(format, site.shape, partial(make, site))
            weight = Weight.deferred(format, site.shape, partial(make, site), site.segments)
            return replace(weight, smoothing=smoothing.readers[site])

        replace_weights(graph.graph, {site: deferred(site, format) for site, format in formats.items()})
        yield


def _calibrate(
    calibrator: Calibrator, formats: Formats, calibration: Calibration, store: WeightStore, display: Progress
) -> None:
    """Fill `store`. The cache gives all of its weights or none."""
    key = digest(calibration.model_key, calibration.sequences, {x.name: format.name for x, format in formats.items()})
    entries = {site: Entry("calibration", list[np.ndarray], key, site.name) for site in formats}
    for site, entry in entries.items():
        if (arrays := entry.read()) is None:
            break
        store[site] = Weight.of(formats[site], *arrays, inputs=site.shape[1])
    display.count("calibration", reused=len(store) == len(formats))
    if len(store) < len(formats):
        store.clear()
        with display.bar("Calibrating", len(calibrator.stages)) as bar:
            calibrator.run(calibration.sequences, bar.update)
        for site, entry in entries.items():
            entry.write(store[site].arrays())


def _find_hessians(
    model: Model, graph: ir.Graph, smoothing: ModelSmoothing, sequences: Sequences, display: Progress
) -> dict[WeightSite, LowRankHessian]:
    """Return the Hessian of each matrix's input. The cache has it once for the matrices that share it."""
    groups = share_inputs(smoothing.scales)

    def measure() -> dict[int, np.ndarray]:
        stages = split_at_matrices(graph)
        firsts = {first: smoothing.scales[first] for first, *_ in groups}
        with display.bar("Measuring inputs", len(stages)) as bar:
            found = measure_hessians(stages, firsts, Batch.of(graph, sequences), load_matrix, bar.update)
        return {number: found[first] for number, first in enumerate(firsts) if first in found}

    entry = Entry("sensitivity", dict[int, np.ndarray], "hessians", model.cache_key(), sequences)
    return {site: x for number, x in entry.fetch(measure, display).items() for site in groups[number]}


@contextmanager
def _quantizer(
    smoothing: ModelSmoothing, hessians: Mapping[WeightSite, LowRankHessian], display: Progress
) -> Iterator[Quantizer]:
    """Yield a function that quantizes a weight by itself: by low-rank GPTQ if it has a Hessian, and else by RTN."""
    with ThreadPoolExecutor(hardware.usable_cpus()) as workers:

        def quantize(site: WeightSite, format: Format) -> Weight:
            matrix = np.ascontiguousarray(site.read())
            scales = smoothing.scales[site] if format.is_rotated else None
            inputs = [x for x in (matrix, scales) if x is not None]
            make = partial(quantize_rtn, matrix, format, scales, workers)
            if scales is not None and site in hessians:
                inputs.append(hessians[site])
                make = partial(quantize_low_rank, matrix, format, scales, hessians[site], workers)
            hashes = [(x.shape, xxhash.xxh3_128_hexdigest(x.view(np.uint8).data)) for x in inputs]
            entry = Entry("weights", list[np.ndarray], format.name, matrix.dtype.name, hashes)
            try:
                arrays = entry.fetch(lambda: make().arrays(), display)
            except QuantizeError as error:
                raise QuantizeError(f"{site.name} {error}") from None
            return Weight.of(format, *arrays, inputs=matrix.shape[1])

        try:
            yield quantize
        except QuantizeError as error:
            raise ModelError(f"{error}. Use an undamaged copy of the model.") from error
        except StageError as error:
            raise ModelError(f"{error}. Compile without --calibrate.") from error
