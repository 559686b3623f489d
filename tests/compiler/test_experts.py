"""A mixture of experts from its graph to its plan."""

import platform

import emulated
import families
import gpu_runs
import numpy as np
import onnx
import pytest
import tiny
from edits import Editor
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.graph.onnx_file import load_onnx
from precast.compiler.lower.program import read_program
from precast.compiler.source.folder import ModelFolder
from precast.runtime import Engine, ModelError, SamplingParams
from precast.targets import ops

BLOCK = "model.layers.0.block_sparse_moe"


@pytest.fixture(scope="module")
def graph(once):
    checkpoint = once("granitemoe", lambda path: families.write_checkpoint(path, "granitemoe"))
    return once("granitemoe-onnx", lambda path: export_model(checkpoint, path, quant="int4")) / "model.onnx"


@pytest.fixture(scope="module")
def plan(once, graph):
    return once("granitemoe-int4", lambda path: compile_model(graph, path, quant="int4", evaluate=False))


def calls(path):
    return read_program(load_onnx(ModelFolder(path.parent), path.name), 1024).calls


def test_experts_are_found_by_their_wiring_and_only_the_router_stays_float(graph, tmp_path):
    edit = Editor(graph.parent, tmp_path / "onnx")
    edit.forget_names()
    program = calls(edit.save())
    layer = "Linear Sinusoid Sinusoid Attend Linear Normalize Linear Route MoE"
    assert " ".join(type(op).__name__ for op in program[2:11]) == layer
    formats = [[x.format.name for x in ops.inputs(op) if isinstance(x, ops.MatrixOperand)] for op in program[8:11]]
    assert formats == [["float32"], [], ["int4"] * 3]


def test_a_mixture_that_no_kernel_reads_runs_every_expert(graph, tmp_path):
    edit = Editor(graph.parent, tmp_path / "onnx")
    edit.rewire(f"{BLOCK}.weighted", 1, lambda op, weights: op("Add", weights, 0.1))
    assert sum(isinstance(op, ops.MoE) for op in calls(edit.save())) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda edit: edit.set(f"{BLOCK}.top_k", largest=0),
        lambda edit: edit.rewire(f"{BLOCK}.routing", 0, lambda op, zeros: op("Add", zeros, 1.0)),
        lambda edit: edit.set(f"{BLOCK}.routing", reduction="mul"),
    ],
)
def test_any_other_use_of_the_routing_operators_is_refused(change, graph, tmp_path):
    change(edit := Editor(graph.parent, tmp_path / "onnx"))
    with pytest.raises(ModelError, match=f"{BLOCK}.*should weight experts"):
        calls(edit.save())


def test_a_quantized_plan_matches_its_graph_and_is_the_same_in_any_batch(graph, plan):
    onnx.checker.check_model(graph, full_check=True)
    whole = plan_logits(plan, tiny.TOKENS * 2, threads=2)
    assert np.median(divergence(onnx_logits(graph, tiny.TOKENS * 2), whole)) < 1e-3  # rounding may swap an expert
    assert plan_logits(plan, tiny.TOKENS[:5], threads=1).tobytes() == whole[:5].tobytes()
    prompts, params = [tiny.TOKENS[i : 3 * i + 1] for i in range(9)], SamplingParams(max_tokens=9, seed=0, logprobs=0)
    with Engine(plan, prefix_cache=False) as engine:
        assert engine.generate(prompts, params) == [engine.generate([prompt], params)[0] for prompt in prompts]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64")
def test_lowered_again_for_an_emulated_gpu_it_matches_the_cpu(plan, drivers, tmp_path):
    """One expert gets more than a tile of the long prompt, and then the batch shrinks to one token."""
    again, prompts = emulated.compile_plan(plan, tmp_path / "plan"), [tiny.TOKENS[:3], tiny.TOKENS[9:10], tiny.TOKENS]
    assert (again / "weights/panels.bin").read_bytes() == (plan / "weights/panels.bin").read_bytes()
    _, sequences, logits, _, replays = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_runs.mixed_batch, again, prompts, [3, 3, 6]
    )
    expected, actual = np.concatenate([plan_logits(plan, x) for x in sequences]), np.concatenate(logits)
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert replays and errors.mean() < 0.04 and errors.max() < 0.5  # rounding may swap an expert
