"""Whole models through the real engine and TVM's real CUDA runtime, with the kernels' source run on the CPU."""

import functools
import os
import platform

import edits
import emulated
import encoders
import families
import gpu_runs
import ml_dtypes
import numpy as np
import pytest
import tiny
from harness import plan_logits
from oracles import onnx_logits

from precast.compiler import compile_model
from precast.runtime.plan.summary import summarize

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64"
)

# The first prompts decode while the last is still being read, and then the batch shrinks through 5, 3 and 1.
PROMPTS = [tiny.TOKENS[:3], tiny.TOKENS[5:22], tiny.TOKENS[9:10], tiny.TOKENS[30:33], (tiny.TOKENS * 2)[7:290]]
HALF_TOLERANCE = 3e-3  # mean relative error of a row of logits: a few roundings to float16
LENGTHS = [3, 5, 3, 5, 7]


def assert_matches(drivers, plan, tolerance, float_graph=None, gpu_layers=None):
    target, sequences, logits, steps, replays = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_runs.mixed_batch, plan, PROMPTS, LENGTHS, gpu_layers
    )
    assert target.startswith(f"cuda-sm90 ({gpu_layers} layer") if gpu_layers else target == "cuda-sm90"
    assert replays >= 2 and any(min(step) == 1 and max(step) > 8 for step in steps)
    for sequence, actual in zip(sequences, logits, strict=True):
        assert_close(plan_logits(plan, sequence, target="cpu"), actual, tolerance)
        if float_graph:
            assert_close(onnx_logits(float_graph, sequence), actual, HALF_TOLERANCE)


def assert_close(expected, actual, tolerance):
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.mean() < tolerance and errors.max() < 5 * tolerance


@pytest.mark.parametrize(
    ("quant", "vendor"),
    [
        *(("none", "cuda"), ("fp8", "cuda-sm89"), ("int8", "cuda"), ("int4", "cuda"), ("int4", "rocm-shaped")),
        *[("fp8", "cuda"), ("int3", "cuda"), ("int5", "rocm-gfx90a"), ("int6", "rocm-gfx1100")] * emulated.LARGE,
    ],
)
def test_every_format_matches_the_cpu_plan(quant, vendor, drivers, tiny_plan, tiny_onnx, emulated_int4, tmp_path):
    """Activations are int8 for rotated weights, such as fp8's head, and round either way after the least difference.

    So only float weights are held tightly here, and `test_gpu_matmul.py` holds the others.
    """
    plan = (
        emulated_int4
        if (quant, vendor) == ("int4", "cuda")
        else emulated.compile_plan(tiny_plan(quant), tmp_path / "plan", vendor)
    )
    float_graph = tiny_onnx(quant) / "model.onnx" if quant == "none" else None
    assert_matches(drivers, plan, {"none": HALF_TOLERANCE, "fp8": 0.01}.get(quant, 0.04), float_graph)


@pytest.mark.parametrize(("family", "vendor"), [("qwen3_5_text", "cuda"), ("granite_4_mamba_only", "rocm-shaped")])
def test_recurrent_layers_match_the_cpu_plan(family, vendor, drivers, tmp_path):
    model = families.write_checkpoint(tmp_path / "model", family)
    cpu = compile_model(model, tmp_path / "cpu", quant="none", evaluate=False)
    plan = emulated.compile_plan(cpu, tmp_path / "plan", vendor)
    assert_matches(drivers, plan, HALF_TOLERANCE)
    if family == "qwen3_5_text":  # the other has one layer
        assert_matches(drivers, plan, HALF_TOLERANCE, gpu_layers=1)


def test_layers_split_between_the_gpu_and_the_cpu_match_the_cpu_plan(drivers, emulated_int4):
    assert_matches(drivers, emulated_int4, 0.06, gpu_layers=1)  # the recurrent model has the tight check


def test_a_residual_outlier_of_30000_does_no_harm(drivers, tmp_path):
    """Also with wide heads, inputs longer than a block stages at once, and both 16-bit formats."""
    changes = {"hidden_size": 40, "intermediate_size": 2100, "head_dim": 128, "num_hidden_layers": 1, "mlp_bias": True}
    weights = tiny.tensors({**tiny.LLAMA, **changes})
    weights["model.embed_tokens.weight"][:, 7] = 30000
    for name in (
        name for name in weights if "norm" in name
    ):  # as trained models do: mute the outlier, and lift the rest
        weights[name] *= np.where(np.arange(40) == 7, 0.1, 8000)
    weights = {name: x.astype(np.float16 if "mlp" in name else ml_dtypes.bfloat16) for name, x in weights.items()}
    model = tiny.write_checkpoint(tmp_path / "model", changes, weights=weights)
    plan = emulated.compile_plan(
        compile_model(model, tmp_path / "cpu", quant="none", evaluate=False), tmp_path / "plan"
    )
    assert_matches(drivers, plan, HALF_TOLERANCE)


def test_an_edited_graph_and_an_int8_cache_match_the_cpu_plan(drivers, tiny_onnx, tmp_path):
    edit = edits.Editor(tiny_onnx(), tmp_path / "onnx")
    for change in edits.ALL:
        change(edit)
    plan = emulated.compile_plan(
        compile_model(edit.save(), tmp_path / "cpu", quant="none", evaluate=False, kv_dtype="int8"), tmp_path / "plan"
    )
    assert_matches(drivers, plan, 3 * HALF_TOLERANCE)


def test_angles_of_millions_of_radians_match_onnx_runtime(drivers, tiny_onnx, tmp_path):
    """Large frequencies give a short prompt the angles of far positions."""
    edit = edits.Editor(tiny_onnx(), tmp_path / "onnx")
    edit.rewire("rope.0.angles", 1, lambda op, frequencies: op("Mul", frequencies, 50000.0))
    cpu = compile_model(edit.save(), tmp_path / "cpu", quant="none", evaluate=False)
    assert_matches(drivers, emulated.compile_plan(cpu, tmp_path / "plan"), HALF_TOLERANCE, edit.path)


def test_greedy_choice_stays_on_the_device_and_the_pool_follows_free_memory(drivers, emulated_int4):
    chosen, on_host, copied, cache_tokens = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_runs.greedy, emulated_int4, PROMPTS[:3]
    )
    assert chosen == on_host and copied == 16 * 3 * 6
    assert 0.75 < cache_tokens * summarize(emulated_int4)["kv_bytes_per_token"] / 2**27 < 0.85


def test_a_pool_that_does_not_fit_is_a_clear_error(drivers, emulated_int4):
    error = emulated.on_fake_gpu(drivers, "sm_90", gpu_runs.error_from, emulated_int4, {"kv_cache_tokens": 10**7})
    assert "the free memory holds" in error and "--kv-cache-tokens" in error


def test_code_runs_on_its_own_architecture_and_later_minor_ones(drivers):
    cuda = emulated.on_fake_gpu(drivers, "sm_86", gpu_runs.unmet, platform.machine(), ["sm_80", "sm_89", "sm_90"])
    assert cuda == [None, *(f"needs an NVIDIA sm_{number} GPU, and this one is sm_86" for number in (89, 90))]
    rocm = emulated.on_fake_gpu(drivers, "gfx90a:xnack-", gpu_runs.unmet, platform.machine(), ["gfx90a", "gfx942"])
    assert rocm == [None, "needs an AMD gfx942 GPU, and this one is gfx90a"]


@pytest.mark.parametrize(
    "name", encoders.MODELS if os.environ.get("PRECAST_LARGE_TESTS") else ["modernbert-classifier"]
)
def test_an_encoder_matches_sentence_transformers(name, drivers, encoder_plan, tmp_path):
    plan = emulated.compile_plan(encoder_plan(name), tmp_path / "plan")
    found = emulated.on_fake_gpu(drivers, "sm_90", functools.partial(encoders.plan_outputs, target="cuda"), plan)
    assert_close(encoders.expected(name), found, HALF_TOLERANCE)
