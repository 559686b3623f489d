"""The plan computes the graph that it was given, whatever has been done to that graph."""

import edits
import ml_dtypes
import numpy as np
import onnx
import pytest
import tiny
from edits import Editor
from harness import plan_logits
from oracles import divergence, onnx_logits, saved

from precast.compiler import compile_model
from precast.compiler.graph.onnx_file import load_onnx, save_onnx
from precast.compiler.lower.emit import emit_module
from precast.compiler.lower.program import PASSES, Program, read_program
from precast.compiler.lower.regroup import regroup_weights
from precast.compiler.progress import Progress
from precast.compiler.source.folder import ModelFolder
from precast.runtime import ModelError
from precast.runtime.plan.summary import summarize
from precast.targets import ops
from precast.targets.registry import find_targets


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
    edit.forget_names()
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


def dequantized(edit, name, kind, grid, zero, *, scale_type=np.float16, **attributes):
    """Give a node random codes for its matrix, with scales of the shape `grid`."""
    random, node = np.random.default_rng(0), edit.node(name)
    number = int(node.op_type == "MatMul")
    shape = next(tuple(x.dims) for x in edit.graph.initializer if x.name == node.input[number])
    codes = (random.integers(-7, 8, shape) + (zero or 0)).astype(kind)
    scales = random.uniform(0.02, 0.04, grid).astype(scale_type).astype(np.float32)
    zeros = [] if zero is None else [np.full(grid, zero).astype(kind)]
    edit.rewire(name, number, lambda op, _: op("DequantizeLinear", codes, scales, *zeros, **attributes))


def test_other_forms_of_quantized_weights_keep_their_values_and_their_width(tiny_onnx, tmp_path):
    edit, layer = Editor(tiny_onnx(), tmp_path / "onnx"), "model.layers.0"
    dequantized(edit, "model.embed_tokens", np.int8, (259,), None, axis=0)
    dequantized(edit, f"{layer}.self_attn.q_proj", ml_dtypes.int4, (2, 72), None, axis=0, block_size=64)
    dequantized(edit, f"{layer}.self_attn.k_proj", ml_dtypes.uint4, (3, 24), 7, axis=0, block_size=32)
    dequantized(edit, f"{layer}.self_attn.v_proj", np.uint8, (), 128, scale_type=np.float32)
    dequantized(edit, f"{layer}.self_attn.o_proj", np.uint8, (72,), 100)
    dequantized(edit, f"{layer}.mlp.gate_proj", np.int8, (72,), None, axis=0)
    dequantized(edit, f"{layer}.mlp.up_proj", np.int8, (3, 172), 0, scale_type=np.float32, axis=0, block_size=32)
    dequantized(edit, "lm_head", np.int8, (259,), 0, scale_type=np.float32)
    expected, model = onnx_logits(edit.save(), tiny.TOKENS), load_onnx(ModelFolder(edit.path.parent), "model.onnx")
    regroup_weights(model)
    formats = [x.format.name for x in read_program(model, 1024).constants if isinstance(x, ops.MatrixOperand)]
    assert formats == ["int8-g32", "int4-g32", "int4-g32", "int8-g32", *["float32"] * 11, "int8-g32"]
    save_onnx(model, tmp_path, Progress(visible=False))
    assert divergence(expected, onnx_logits(tmp_path / "model.onnx", tiny.TOKENS)).max() < 1e-8


def test_attention_that_is_not_causal_is_refused(tiny_onnx, tmp_path):
    edit = Editor(tiny_onnx(), tmp_path / "onnx")
    edit.set("model.layers.1.self_attn", is_causal=0)
    with pytest.raises(ModelError, match=r"model\.layers\.1\.self_attn.*causal"):
        compile_model(edit.save(), tmp_path / "plan")


def test_a_layer_fuses_into_five_calls_and_only_the_rows_of_logits_indices_pass_the_last_attention(tiny_onnx):
    program = read_program(load_onnx(ModelFolder(tiny_onnx("int4")), "model.onnx"), 1024)
    assert " ".join(type(op).__name__ for op in program.calls) == (
        "Embed Linear Sinusoid Sinusoid Attend Linear Linear Linear "
        "Linear Attend GatherRows GatherRows Linear Linear Linear Linear"
    )


def test_a_dump_shows_the_operations_one_a_line_after_each_pass(tiny_onnx):
    dumps = {}
    program = read_program(load_onnx(ModelFolder(tiny_onnx("int4")), "model.onnx"), 1024, dump=dumps.__setitem__)
    assert list(dumps) == ["lowered", *(rewrite.__name__ for rewrite in PASSES)]
    first, *_, last = (text.splitlines() for text in dumps.values())
    assert len(first) > len(last) == len(program.calls)
    assert last[0].startswith("value0[72] = Embed(table=constant0:int")
    assert "Sigmoid(constant" in dumps["fuse_epilogues"] and "Sigmoid(constant" not in dumps["lowered"]


@pytest.mark.parametrize("name", ["cpu", "rocm-gfx1100"])
def test_a_dump_shows_the_module_after_each_relax_pass_and_changes_no_code(name, tmp_path):
    (target,) = find_targets([name])
    table = ops.Array("frequencies", (4,))
    rows = ops.Rows("rows", 4)
    calls = [ops.Sinusoid((rows,), "Cos", table), ops.GatherRows((ops.Rows("logits", 4),), rows)]
    program = Program(calls, {table: None}, 4)
    dumps = {}
    target.build(emit_module(program, target), tmp_path / "dumped.so", dumps.__setitem__)
    target.build(emit_module(program, target), tmp_path / "plain.so")
    assert (tmp_path / "dumped.so").read_bytes() == (tmp_path / "plain.so").read_bytes()
    assert list(dumps)[:2] == ["emitted", "LegalizeOps"] and list(dumps)[-1] == "AttachGlobalSymbol"
    assert "def sinusoid_0" in dumps["emitted"] and "call_tir" in dumps["emitted"]
    assert "call_tir(" not in dumps["CallTIRRewrite"]


@pytest.mark.parametrize("quant", ["int8", "int4", "fp8"])
def test_a_quantized_plan_matches_its_quantized_graph(quant, tiny_onnx, tiny_plan):
    expected = onnx_logits(tiny_onnx(quant) / "model.onnx", tiny.TOKENS)
    bound = 1e-3 if quant == "fp8" else 2.5e-3  # a token has one scale, and this model has no outliers to smooth
    assert divergence(expected, plan_logits(tiny_plan(quant), tiny.TOKENS)).mean() < bound
