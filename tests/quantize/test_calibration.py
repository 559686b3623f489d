from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from oracles import divergence

from precast.compiler.frontend.model import read_model
from precast.compiler.graph.weights import find_matrix
from precast.compiler.progress import Progress
from precast.compiler.quantization.weights import Calibration, default_formats, quantized
from precast.compiler.source.find import find_source
from precast.quantize.formats import FP8, ROTATED_INT4, ROTATED_INT8
from precast.quantize.gptq import FactoredHessian, quantize_gptq, sink_weights
from precast.quantize.low_rank import estimate_hessian, quantize_low_rank
from precast.quantize.rtn import quantize_rtn
from precast.quantize.smoothing import round_smoothing
from precast.quantize.stages import StageRunner, first_state, split_stages

QUIET = Progress(visible=False)
SAMPLE = np.random.RandomState(1).randint(0, 256, (8, 200)).tolist()


def read(folder):
    return read_model(find_source(folder, None, vet=print, progress=False))


def logits(model, tokens=tiny.TOKENS):
    states = [first_state(model.graph, tokens)]
    for stage in split_stages(model.graph):
        states = StageRunner(stage, 1).run(states)
    return next(iter(states[0].values()))[0]


@pytest.mark.parametrize("format", [ROTATED_INT4, ROTATED_INT8, FP8], ids=lambda format: format.name)
def test_gptq_cuts_the_error_on_correlated_inputs(format):
    random = np.random.RandomState(0)
    inputs = random.normal(size=(999, 20)) @ random.normal(size=(20, 100)) + random.normal(size=(999, 100))
    matrix = random.normal(size=(600, 100)).astype(np.float32)
    smoothing = round_smoothing(random.uniform(-0.2, 0.2, (1, 100))) if format.is_rotated else None
    with ThreadPoolExecutor(1) as workers:
        plain = quantize_rtn(matrix, format, smoothing, workers)
    fed = quantize_gptq(matrix, format, FactoredHessian.of((inputs.T @ inputs).astype(np.float32), smoothing))
    errors = [np.square(inputs @ (x.dequantize() - matrix).T).sum() for x in (plain, fed)]
    assert errors[1] < 0.4 * errors[0] and fed.codes().dtype == plain.codes().dtype


@pytest.mark.parametrize("format", [ROTATED_INT4, ROTATED_INT8], ids=lambda format: format.name)
def test_low_rank_gptq_cuts_the_error_on_other_tokens_and_most_on_the_first(format):
    random = np.random.RandomState(0)
    tokens = random.normal(size=(600, 8)) @ random.normal(size=(8, 1000)) / 2 + random.normal(size=(600, 1000))
    tokens[0] = random.normal(size=1000)
    matrix = random.normal(size=(1100, 1000)).astype(np.float32)
    smoothing = round_smoothing(random.uniform(-0.2, 0.2, (1, 1000)))
    hessian = estimate_hessian(tokens[:300].astype(np.float32), smoothing, sink_weights([slice(0, 300)]))
    with ThreadPoolExecutor(2) as workers:
        plain = quantize_rtn(matrix, format, smoothing, workers)
        fitted = quantize_low_rank(matrix, format, smoothing, hessian, workers)
    before, after = (np.square(tokens @ (x.dequantize() - matrix).T).sum(axis=1) for x in (plain, fitted))
    assert after[300:].sum() < 0.5 * before[300:].sum() and after[0] < 0.2 * before[0]
    assert [(x.shape, x.dtype) for x in fitted.arrays()] == [(x.shape, x.dtype) for x in plain.arrays()]


def test_low_rank_gptq_loses_less_than_rtn_in_a_model(checkpoint):
    model = read(checkpoint)
    expected, losses = logits(model.graph, SAMPLE[0]), []
    for text in ((), SAMPLE[1:]):
        graph = model.copy_graph()
        with quantized(model, graph, default_formats(graph, "int4"), QUIET, low_rank_text=text):
            losses.append(divergence(expected, logits(graph, SAMPLE[0])).mean())
    assert losses[1] < losses[0]


@pytest.mark.parametrize(("variant", "quant"), [("plain", "int8"), ("tied_wide_heads", "int8"), ("plain", "fp8")])
def test_calibration_fits_the_head_and_leaves_the_norms(variant, quant, tmp_path):
    """At 8 bits the rounding is too fine to hide a scale that went to the wrong place."""
    model = read(tiny.write_checkpoint(tmp_path, tiny.VARIANTS[variant][0]))
    expected, losses, heads = logits(model.graph), [], []
    for calibration in (None, Calibration(SAMPLE, variant, tmp_path)):
        graph = model.copy_graph()
        with quantized(model, graph, default_formats(graph, quant), QUIET, calibration):
            losses.append(divergence(expected, logits(graph)).mean())
            heads.append(find_matrix(graph.graph.node("lm_head").inputs[1], transposed=True).load().codes())
    assert losses[1] < losses[0] and not np.array_equal(*heads)
    norm = "model.layers.1.input_layernorm.weight"
    assert graph.graph.initializers[norm].const_value is model.graph.graph.initializers[norm].const_value
