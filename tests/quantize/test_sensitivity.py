"""Sensitivities against the loss that each weight's error really causes."""

import os
from concurrent.futures import ThreadPoolExecutor

import families
import numpy as np
import onnx_ir as ir
import pytest
from oracles import divergence

from precast.compiler.frontend.model import read_model
from precast.compiler.progress import Progress
from precast.compiler.quantization.choose import measure_weights
from precast.compiler.quantization.smoothing import ModelSmoothing, load_matrix
from precast.compiler.source.find import local_source
from precast.quantize.formats import ROTATED_INT4
from precast.quantize.forward import Batch, Forward, split_at_matrices
from precast.quantize.mixed_precision import relative_error
from precast.quantize.recurrent import is_recurrent
from precast.quantize.rtn import quantize_rtn

QUIET = Progress(visible=False)
SEQUENCES = np.random.RandomState(1).randint(0, 256, (2, 64)).tolist()
EACH_KIND = ("gpt2", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_next")


def logits(stages, batch):
    for stage in stages:
        batch = Forward(stage, load_matrix, np.float32).run(batch)
    return next(iter(batch.state.values()))[0]


@pytest.mark.parametrize("family", [None, *(families.FAMILIES if os.environ.get("PRECAST_LARGE_TESTS") else EACH_KIND)])
def test_sensitivity_predicts_what_each_weight_alone_loses(family, checkpoint, tmp_path):
    model = read_model(local_source(families.write_checkpoint(tmp_path, family) if family else checkpoint, None))
    sensitivity = measure_weights(model, SEQUENCES, tmp_path, QUIET)
    graph = model.copy_graph().graph
    stages, batch = split_at_matrices(graph), Batch.of(graph, SEQUENCES)
    expected, ratios = logits(stages, batch), {}
    for site, smoothing in ModelSmoothing(model, graph, QUIET).scales.items():
        original = site.initializer.const_value
        matrix = site.read().astype(np.float32)
        with ThreadPoolExecutor(1) as workers:
            error = quantize_rtn(matrix, ROTATED_INT4, smoothing, workers).dequantize() - matrix
        site.initializer.const_value = ir.Tensor(site.as_stored(matrix + error / 2000))  # too little to swap experts
        loss = divergence(expected, logits(stages, batch)).mean() * 2000**2
        site.initializer.const_value = original
        ratios[site.name] = sensitivity[site.name] * relative_error(ROTATED_INT4) / loss
    # The real loss is of one draw of the error, and a recurrence's gradient has only the right size.
    within = 4 if any(map(is_recurrent, graph)) else 2.5 if family else 2
    assert not {name: ratio for name, ratio in ratios.items() if not 1 / within < ratio < within}
    assert max(sensitivity.values()) > 4 * min(sensitivity.values())
