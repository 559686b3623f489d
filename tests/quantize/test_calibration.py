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
from precast.quantize.gptq import FactoredHessian, quantize_gptq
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
