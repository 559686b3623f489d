"""The float64 pass, and the smoothing scales that come from it."""

import os

import families
import numpy as np
import pytest
import tiny
from oracles import divergence

from precast.compiler.evaluate.reference import GraphLogits
from precast.compiler.frontend.model import read_model
from precast.compiler.progress import Progress
from precast.compiler.quantization.smoothing import load_matrix
from precast.compiler.quantization.weights import default_formats, quantized
from precast.compiler.source.find import local_source
from precast.quantize import smoothing
from precast.quantize.forward import Batch, Forward, split_at_matrices
from precast.quantize.graph import find_weights

QUIET = Progress(visible=False)
SEQUENCES = [tiny.TOKENS[:40], tiny.TOKENS[50:53]]
EACH_KIND = ("gpt2", "gemma2", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid", "lfm2")


def read(folder):
    return read_model(local_source(folder, None))


def reference(graph):
    return np.concatenate([rows for *_, rows in GraphLogits(graph.graph, SEQUENCES, "", QUIET).slabs()])


@pytest.mark.parametrize("family", families.FAMILIES if os.environ.get("PRECAST_LARGE_TESTS") else EACH_KIND)
def test_the_pass_computes_what_onnx_runtime_does_and_never_rounds_to_float32(family, tmp_path):
    model = read(families.write_checkpoint(tmp_path, family)).graph
    batch, types = Batch.of(model.graph, SEQUENCES), set()
    for stage in split_at_matrices(model.graph):
        batch = Forward(stage, load_matrix, np.float64).run(batch, lambda *seen: types.add(seen[2].dtype.name))
    (logits,) = batch.state.values()
    assert divergence(reference(model), logits[0]).max() < 1e-8 and types <= {"float64", "int64"}


def test_smoothing_undoes_an_outlier_that_a_norm_makes(tmp_path, monkeypatch):
    weights = tiny.tensors(tiny.LLAMA)
    for layer in ("model.layers.0", "model.layers.1"):
        weights[f"{layer}.post_attention_layernorm.weight"][::24] *= 50
        for name in ("gate", "up"):
            weights[f"{layer}.mlp.{name}_proj.weight"][:, ::24] /= 50
    model, losses = read(tiny.write_checkpoint(tmp_path / "model", weights=weights)), []
    for octaves in (smoothing.OCTAVES, 0):
        monkeypatch.setattr(smoothing, "OCTAVES", octaves)
        monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / str(octaves)))
        with quantized(model, graph := model.copy_graph(), default_formats(graph, "int4"), QUIET):
            losses.append(divergence(reference(model.graph), reference(graph)).mean())
    assert losses[0] < 0.2 * losses[1]


def test_an_expert_that_meets_no_token_is_smoothed_by_its_weights_alone(tmp_path):
    graph = read(families.write_checkpoint(tmp_path, "granitemoe")).graph.graph
    downs = [site for site in find_weights(graph) if site.segments > 1]
    groups, stages = smoothing.share_inputs(downs), split_at_matrices(graph)
    for logarithms in smoothing.measure_smoothing(stages, groups, Batch.of(graph, [[7]]), load_matrix, lambda: None):
        scales = np.abs(smoothing.round_smoothing(logarithms)[:, :40])
        assert len(scales) == 6 and scales.min() > 0.25 and scales.max() < 4
