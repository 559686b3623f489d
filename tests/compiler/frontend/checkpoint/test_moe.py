"""The variants of the MoE block, each put in a tiny Mixtral."""

from dataclasses import replace

import families
import numpy as np
import onnx
import pytest
import tiny
from edits import Editor
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.frontend.checkpoint.families import mixtral
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.moe import MoE
from precast.compiler.frontend.checkpoint.router import SigmoidScores
from precast.compiler.graph.onnx_file import load_onnx
from precast.compiler.lower.program import read_program
from precast.compiler.source.folder import ModelFolder
from precast.runtime import ModelError
from precast.targets import ops

BLOCK = "model.layers.0.block_sparse_moe"
VARIANTS = {
    "sigmoid": SigmoidScores(selection_bias="bias", groups=3, top_groups=2, epsilon=0.1),
    "routed_scale": 1.7,
    "expert_scales": "scales",
    "shared_expert": Mlp(intermediate_size=40, module="shared"),
    "shared_gate": "shared_gate",
}


def export_variants(folder):
    hidden_size = tiny.LLAMA["hidden_size"]
    shapes = {"bias": (6,), "scales": (6,), "shared_gate.weight": (1, hidden_size)}
    shapes = {f"block_sparse_moe.{name}": shape for name, shape in shapes.items()}
    shapes |= {f"shared.{part}_proj.weight": (40, hidden_size) for part in ("gate", "up")}
    shapes["shared.down_proj.weight"] = (hidden_size, 40)
    added = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}
    weights = families.tensors("mixtral") | families.tensors("mixtral", added)
    with pytest.MonkeyPatch.context() as patch:
        describe = mixtral.describe
        patch.setattr(mixtral, "describe", lambda config: describe(config).with_blocks(MoE, **VARIANTS))
        checkpoint = families.write_checkpoint(folder.with_suffix(".model"), "mixtral", weights)
        return export_model(checkpoint, folder)


@pytest.fixture(scope="module")
def graph(once):
    return once("moe-variants", export_variants) / "model.onnx"


def calls(path):
    return read_program(load_onnx(ModelFolder(path.parent), path.name), 256).calls


def test_a_plan_with_every_variant_matches_its_graph(graph, tmp_path):
    onnx.checker.check_model(graph, full_check=True)
    plan = compile_model(graph, tmp_path / "plan", quant="none", evaluate=False)
    assert divergence(onnx_logits(graph, tiny.TOKENS), plan_logits(plan, tiny.TOKENS)).max() < 1e-4


def test_the_router_and_the_shared_gate_stay_float_and_the_experts_are_fused(graph, tmp_path):
    program = calls(export_model(graph, tmp_path / "onnx", quant="int4"))
    routes = [op for op in program if isinstance(op, ops.Route)]
    assert [replace(op.sigmoid, bias=None) for op in routes] == [ops.SigmoidRouting(None, 3, 2, np.float32(0.1))] * 2
    assert sum(isinstance(op, ops.MoE) for op in program) == 2
    assert {x.outputs for x in ops.matrices(tuple(program)) if not x.format.is_quantized} == {1, 6}


@pytest.mark.parametrize(
    "change",
    [
        lambda edit: edit.set(f"{BLOCK}.groups.top_k", largest=0),
        lambda edit: edit.rewire(f"{BLOCK}.top_scores", 0, lambda op, scores: op("Add", scores, 1.0)),
        lambda edit: edit.rewire(f"{BLOCK}.groups.mask", 2, lambda op, zeros: op("Add", zeros, 1.0)),
    ],
)
def test_an_edited_sigmoid_router_is_refused(change, graph, tmp_path):
    change(edit := Editor(graph.parent, tmp_path / "onnx"))
    with pytest.raises(ModelError, match=BLOCK):
        calls(edit.save())


def test_experts_may_be_saved_as_two_tensors(tmp_path):
    weights = families.tensors("mixtral")
    for block in (BLOCK, BLOCK.replace("0", "1")):
        gate, down, up = (
            np.stack([weights.pop(f"{block}.experts.{expert}.{part}.weight") for expert in range(6)])
            for part in ("w1", "w2", "w3")
        )
        weights[f"{block}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        weights[f"{block}.experts.down_proj"] = down
    graph = export_model(families.write_checkpoint(tmp_path / "model", "mixtral", weights), tmp_path / "onnx")
    logits = onnx_logits(graph, tiny.TOKENS)[families.POSITIONS]
    assert divergence(families.reference("mixtral")["logits"], logits).max() < 1e-5
