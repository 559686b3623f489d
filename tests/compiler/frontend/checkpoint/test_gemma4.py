"""What only Gemma 4 does: layers that read another's cache, and heads of 512 features."""

import json
import platform

import emulated
import families
import gpu_runs
import numpy as np
import pytest
import tiny
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.frontend.model import read_model
from precast.compiler.lower.program import read_program
from precast.compiler.source.find import local_source
from precast.runtime import ModelError
from precast.targets import ops

FAMILY = "gemma4_text"
PROMPT = (tiny.TOKENS * 2)[:300]


def write_wide_heads(folder):
    """The tiny model with the real models' heads of 512 features in its full layers."""
    shapes = json.loads(families.reference(FAMILY)["shapes"].item())
    for name, shape in shapes.items():
        if name.startswith(("model.layers.1.self_attn", "model.layers.4.self_attn")):
            shapes[name] = [size if size == tiny.LLAMA["hidden_size"] else size // 24 * 512 for size in shape]
    weights = families.tensors(FAMILY, shapes)
    weights |= {name: x / 4 for name, x in weights.items() if "q_norm" in name}  # scores as large as a trained model's
    tiny.edit_json(families.write_checkpoint(folder, FAMILY, weights) / "config.json", global_head_dim=512)
    return folder


@pytest.fixture(scope="module")
def wide(once):
    return once("gemma4-wide", write_wide_heads)


@pytest.fixture(scope="module")
def wide_plan(once, wide):
    return once("gemma4-wide-plan", lambda path: compile_model(wide, path, quant="none", evaluate=False))


def test_layers_that_share_a_cache_store_nothing_and_run_only_for_the_rows_of_the_logits(wide):
    model = read_model(local_source(wide, None), None)
    program = read_program(model.graph, 1024)
    first_gather = next(i for i, op in enumerate(program.calls) if isinstance(op, ops.GatherRows))
    owners, readers = (
        [op for op in part if isinstance(op, ops.Attend)] for part in np.split(program.calls, [first_gather])
    )
    assert [op.key is None for op in owners + readers] == [False] * 3 + [True] * 2
    assert [op.cache for op in readers] == [owners[2].cache, owners[1].cache] and len(program.caches) == 3


def test_wide_heads_match_onnx_runtime(wide, wide_plan, tmp_path):
    expected = onnx_logits(export_model(wide, tmp_path / "onnx"), PROMPT)
    assert divergence(expected, plan_logits(wide_plan, PROMPT)).max() < 1e-4


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64")
def test_the_emulated_gpu_matches_the_cpu(drivers, wide_plan, tmp_path):
    plan = emulated.compile_plan(wide_plan, tmp_path / "plan")
    prompts = [tiny.TOKENS[:3], tiny.TOKENS[9:10], tiny.TOKENS[5:40]]
    target, sequences, logits, _, replays = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_runs.mixed_batch, plan, prompts, [3, 3, 3]
    )
    assert target == "cuda-sm90" and replays
    for sequence, actual in zip(sequences, logits, strict=True):
        assert divergence(plan_logits(plan, sequence, target="cpu"), actual).max() < 1e-3


def test_keys_and_values_that_a_sharing_layer_stores_unused_are_passed_over(tmp_path):
    weights = families.tensors(FAMILY)
    for part in ("k_proj", "v_proj", "k_norm"):
        weights[f"model.layers.3.self_attn.{part}.weight"] = weights[f"model.layers.0.self_attn.{part}.weight"]
    graph = export_model(families.write_checkpoint(tmp_path / "model", FAMILY, weights), tmp_path / "onnx")
    logits = onnx_logits(graph, tiny.TOKENS)[families.POSITIONS]
    assert divergence(families.reference(FAMILY)["logits"], logits).max() < 1e-5


@pytest.mark.parametrize(
    "changes",
    [
        {"use_bidirectional_attention": "all"},
        {"num_kv_shared_layers": 4},
        {"vocab_size_per_layer_input": 100},
        {"per_layer_config": {"1": {"head_dim": 24}, "4": {"head_dim": 32}}},
        {"attn_logit_softcapping": 50.0},
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(changes, tmp_path):
    tiny.edit_json(families.write_checkpoint(tmp_path / "model", FAMILY) / "config.json", **changes)
    with pytest.raises(ModelError, match=f"sets {next(iter(changes))} to"):
        export_model(tmp_path / "model", tmp_path / "onnx")
