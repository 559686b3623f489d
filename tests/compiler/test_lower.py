"""The plan computes the graph that it was given, whatever has been done to that graph."""

import edits
import numpy as np
import onnx
import pytest
import tiny
from edits import Editor
from harness import plan_logits
from oracles import divergence, onnx_logits, saved

from precast.compiler import compile_model
from precast.compiler.files import ModelFolder
from precast.compiler.lower.program import read_program
from precast.compiler.onnx_file import load_onnx
from precast.runtime import ModelError
from precast.runtime.summary import summarize


@pytest.mark.parametrize("change", edits.ALL)
def test_an_edit_changes_the_plan_as_it_changes_onnx_runtime(change, tiny_onnx, tmp_path):
    change(edit := Editor(tiny_onnx(), tmp_path / "onnx"))
    tokens = tiny.TOKENS * 3
    expected = onnx_logits(edit.save(), tokens)
    assert divergence(saved("tiny")["plain"], expected[:200]).mean() > 1e-2
    plan = compile_model(edit.path, tmp_path / "plan", quant="none")
    assert divergence(expected, plan_logits(plan, tokens)).max() < 1e-4
    assert summarize(plan)["quality"]["kld"] < 1e-5  # the reference, run in stages, computes the edit too


def test_names_mean_nothing(tiny_onnx, tiny_plan, tmp_path):
    edit = Editor(tiny_onnx(), tmp_path / "onnx")
    names = {x.name: x.name for x in (*edit.graph.input, *edit.graph.output)} | {"": ""}
    for tensor in edit.graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"t{len(names)}")
    for node in edit.graph.node:
        node.name = ""
        for values in (node.input, node.output):
            values[:] = [names.setdefault(name, f"t{len(names)}") for name in values]
    plan = compile_model(edit.save(), tmp_path / "plan", quant="int4", evaluate=False)
    assert np.array_equal(plan_logits(plan, tiny.TOKENS), plan_logits(tiny_plan("int4"), tiny.TOKENS))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda op, x: op("Mish", x), "Mish node 'model.norm.edit0.0.0'.*no rule"),
        (lambda op, x: op("Softmax", x, axis=1), "Softmax.*across tokens"),
        (lambda op, x: op("Add", x, np.ones((5, 72))), "Add.*vary along the tokens"),
        (lambda op, x: op("Reshape", x, [1, -1, 72]), "Reshape.*token axes"),
        (lambda op, x: op("Cast", x, to=onnx.TensorProto.FLOAT16), "Cast.*float32"),
        (lambda op, x: op("Relu", x, slope=2.0), "Relu.*slope"),
        (lambda op, x: op("Relu", x, domain="com.example"), "com.example.Relu"),
    ],
)
def test_a_node_that_cannot_be_lowered_is_refused_by_name(make, message, tiny_onnx, tmp_path):
    edit = Editor(tiny_onnx(), tmp_path / "onnx")
    edit.rewire("model.norm", 0, make)
    with pytest.raises(ModelError, match=message):
        compile_model(edit.save(), tmp_path / "plan")


def test_attention_that_is_not_causal_is_refused(tiny_onnx, tmp_path):
    edit = Editor(tiny_onnx(), tmp_path / "onnx")
    edit.set("model.layers.1.self_attn", is_causal=0)
    with pytest.raises(ModelError, match=r"model\.layers\.1\.self_attn.*causal"):
        compile_model(edit.save(), tmp_path / "plan")


def test_a_layer_fuses_into_five_calls_and_only_wanted_rows_pass_the_last_attention(tiny_onnx):
    program = read_program(load_onnx(ModelFolder(tiny_onnx("int4")), "model.onnx"), 1024)
    assert " ".join(type(op).__name__ for op in program.calls) == (
        "Embed Linear Attend Linear Linear Linear Linear Attend TakeWanted TakeWanted Linear Linear Linear Linear"
    )


@pytest.mark.parametrize("quant", ["int8", "int4", "fp8"])
def test_a_quantized_plan_matches_its_quantized_graph(quant, tiny_onnx, tiny_plan):
    expected = onnx_logits(tiny_onnx(quant) / "model.onnx", tiny.TOKENS)
    assert divergence(expected, plan_logits(tiny_plan(quant), tiny.TOKENS)).mean() < 1e-3
