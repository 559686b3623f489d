from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import tiny
from oracles import divergence

from precast.compiler.frontend.model import read_model
from precast.compiler.graph.weights import find_matrix
from precast.compiler.progress import Progress
from precast.compiler.quantization.weights import Calibration, default_formats, measure_weights, quantized
from precast.compiler.source.find import find_source
from precast.quantize.formats import FP8, ROTATED_INT4, ROTATED_INT8
from precast.quantize.gptq import FactoredHessian, quantize_gptq
from precast.quantize.graph import WeightSite
from precast.quantize.mixed_precision import choose_mix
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


def test_sensitivity_follows_what_each_weight_alone_does(checkpoint):
    source = read(checkpoint)
    sensitivity = {weight.name: loss for weight, loss in measure_weights(source, SAMPLE[:1], QUIET).items()}
    expected = logits(source.graph, SAMPLE[0])
    for name, predicted in sensitivity.items():
        model = source.copy_graph()
        with quantized(
            source, model, {x: ROTATED_INT4 for x in default_formats(model, "int4") if x.name == name}, QUIET
        ):
            assert 0.5 < predicted / divergence(expected, logits(model, SAMPLE[0])).mean() < 2
    assert max(sensitivity.values()) > 4 * min(sensitivity.values())


def search(budget, floor=0.0):
    """Forty weights of one size, whose true losses are three times the predicted ones."""
    tensor = ir.Tensor(np.zeros((2, 2), np.float16))
    losses = {WeightSite(ir.val(f"w{i}", const_value=tensor), False, False): 0.001 * (i + 1) for i in range(40)}
    scores = []

    def score(formats):
        scores.append(
            floor + sum(3 * losses[x] / (1 if format == ROTATED_INT4 else 100) for x, format in formats.items())
        )
        return scores[-1]

    chosen = choose_mix(losses, budget, score, trials=5)
    return [chosen.get(weight) for weight in losses], score(chosen), scores[:-1]


def test_the_mix_widens_the_most_sensitive_weights_and_no_more():
    formats, reached, scores = search(0.66)
    assert formats == [ROTATED_INT4] * 20 + [ROTATED_INT8] * 20 and reached <= 0.66 and len(scores) <= 5
    assert set(search(5)[0]) == {ROTATED_INT4}
    formats, reached, _ = search(0.01)
    assert formats[-1] is None and 0.008 < reached <= 0.01


def test_a_budget_that_cannot_be_met_gives_the_best_mix():
    formats, reached, scores = search(0.001, floor=0.002)
    assert set(formats) == {None} and reached == 0.002 and len(scores) <= 8
