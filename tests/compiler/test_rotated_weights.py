"""An edit to a rotated weight's nodes or scales changes the plan as it changes ONNX Runtime's result."""

import families
import numpy as np
import pytest
import tiny
from edits import Editor
from harness import plan_logits
from onnx import numpy_helper
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.frontend.model import read_model
from precast.compiler.lower.program import read_program
from precast.compiler.source.find import local_source
from precast.runtime.plan.summary import summarize
from precast.targets import ops

LAYER = "model.layers.0"


def stored(edit, name):
    return numpy_helper.to_array(next(x for x in edit.graph.initializer if x.name == name))


def smooth_another_way(edit, weight):
    """Give one of some siblings smoothing scales of its own."""
    node = edit.node(f"{weight}.wide_smoothing")
    scales = stored(edit, node.input[0])
    changed = scales * np.random.default_rng(0).choice(np.float16([-1, 0.5, 2]), scales.shape)
    edit.graph.initializer.append(numpy_helper.from_array(changed, f"{weight}.own"))
    node.input[0] = f"{weight}.own"


def test_siblings_that_are_smoothed_apart_or_widened_are_not_computed_as_one(tiny_onnx, tmp_path):
    edit = Editor(tiny_onnx("int8"), tmp_path / "onnx")
    smooth_another_way(edit, f"{LAYER}.self_attn.k_proj.weight")
    smooth_another_way(edit, f"{LAYER}.mlp.up_proj.weight")
    edit.rewire("model.layers.1.self_attn.q_proj", 1, lambda op, matrix: op("Mul", matrix, 0.5))  # quantized anew
    edit.rewire("model.layers.1.mlp.gate_proj.weight.unrotated", 1, lambda op, _: op("Identity", np.eye(64)))
    expected = onnx_logits(edit.save(), tiny.TOKENS)
    plan = compile_model(edit.path, tmp_path / "plan", evaluate=False)
    assert divergence(onnx_logits(tiny_onnx("int8") / "model.onnx", tiny.TOKENS), expected).mean() > 0.1
    assert divergence(expected, plan_logits(plan, tiny.TOKENS)).mean() < 4e-3
    assert set(summarize(plan)["formats"]) == {"int8"}


def test_experts_that_no_kernel_can_run_together_keep_their_values(tmp_path):
    graph = export_model(families.write_checkpoint(tmp_path / "model", "granitemoe"), tmp_path / "moe", quant="int4")
    edit = Editor(graph.parent, tmp_path / "onnx")
    smooth_another_way(edit, f"{LAYER}.block_sparse_moe.ups.weight")
    edit.rewire("model.layers.1.block_sparse_moe.weighted", 1, lambda op, weights: op("Add", weights, 0.1))
    expected = onnx_logits(edit.save(), tiny.TOKENS)
    calls = read_program(read_model(local_source(edit.path, None)).graph, 256).calls
    assert sum(isinstance(op, ops.MoE) for op in calls) == 1
    plan = compile_model(edit.path, tmp_path / "plan", evaluate=False)
    assert np.median(divergence(expected, plan_logits(plan, tiny.TOKENS))) < 1e-3  # rounding may swap an expert


@pytest.mark.parametrize(("quant", "values", "edge"), [("int3", "int4", "int5"), ("int6", "int6", "int8")])
def test_the_values_and_the_edges_are_wider_and_the_graph_gives_the_same_weights_back(quant, values, edge, tiny_onnx):
    model = read_model(local_source(tiny_onnx(quant) / "model.onnx", None))
    constants = read_program(model.graph, model.max_context).constants
    matrices = {x: origin for x, origin in constants.items() if isinstance(x, ops.MatrixOperand)}
    assert [x.format.name for x in matrices] == [edge, *[quant, quant, values, *[quant] * 4] * 2, edge]
    original = tiny.tensors(tiny.LLAMA)[f"{LAYER}.self_attn.q_proj.weight"]
    error = list(matrices.values())[1].read().dequantize() - original
    assert np.linalg.norm(error) < 2 ** (1 - int(quant[-1])) * np.linalg.norm(original)
