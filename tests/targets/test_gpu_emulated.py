"""Whole models through the real engine and TVM's real CUDA runtime, with the kernels' source run on the CPU."""

import functools
import platform

import edits
import emulated
import encoders
import families
import gpu_runs
import gpu_steps
import ml_dtypes
import numpy as np
import pytest
import tiny
from harness import plan_logits
from large import large_only
from oracles import onnx_logits

from precast.compiler import compile_model, export_model
from precast.runtime.executor.step import Segment
from precast.runtime.plan.summary import summarize

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64"
)

# The first prompts decode while the last is still being read, and then the batch shrinks through 5, 3 and 1.
PROMPTS = [tiny.TOKENS[:3], tiny.TOKENS[5:22], tiny.TOKENS[9:10], tiny.TOKENS[30:33], (tiny.TOKENS * 2)[7:290]]
LENGTHS = [3, 5, 3, 5, 7]

# The most relative error of a row of logits, on average and at worst.
HALF_TOLERANCE = (3e-3, 0.015)  # a few roundings to float16
INT8_CACHE_TOLERANCE = (9e-3, 0.045)  # its codes may round either way, and a CPU attends with integers
FP8_TOLERANCE = (0.01, 0.03)  # its head is rotated
ROTATED_TOLERANCE = (0.03, 0.1)  # attention's float16 makes some int8 activations round the other way


def assert_matches(drivers, plan, tolerance, float_graph=None, gpu_layers=None):
    """The reference is the plan's CPU target, or ONNX Runtime on a `float_graph`, which spares building one."""
    target, sequences, logits, steps, replays = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_runs.mixed_batch, plan, PROMPTS, LENGTHS, gpu_layers
    )
    assert target.startswith(f"cuda-sm90 ({gpu_layers} layer") if gpu_layers else target == "cuda-sm90"
    assert replays >= 2 and any(min(step) == 1 and max(step) > 8 for step in steps)
    wanted = [onnx_logits(float_graph, x) if float_graph else plan_logits(plan, x, target="cpu") for x in sequences]
    for expected, actual in zip(wanted, logits, strict=True):
        assert_close(expected, actual, tolerance)
    if tolerance == ROTATED_TOLERANCE:  # a first token attends only to itself, which is exact, as integer sums are
        assert np.median([relative_errors(x[0], y[0]) for x, y in zip(wanted, logits, strict=True)]) < 1e-6


def assert_matches_its_graph(drivers, graph, folder, vendor="cuda"):
    plan = emulated.compile_plan(graph, folder / "plan", vendor, quant="none", evaluate=False)
    assert_matches(drivers, plan, HALF_TOLERANCE, graph)


def relative_errors(expected, actual):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_close(expected, actual, tolerance):
    errors = relative_errors(expected, actual)
    assert errors.mean() < tolerance[0] and errors.max() < tolerance[1]


@pytest.mark.parametrize(
    ("quant", "vendor"),
    [
        *(("fp8", "cuda-sm89"), ("int8", "cuda"), ("int4", "cuda")),
        *[("none", "cuda"), ("fp8", "cuda"), ("int3", "cuda"), ("int4", "rocm-shaped")] * emulated.LARGE,
        *[("int5", "rocm-gfx90a"), ("int6", "rocm-gfx1100")] * emulated.LARGE,
    ],
)
def test_every_format_matches_the_cpu_plan(quant, vendor, drivers, tiny_plan, emulated_int4, tmp_path):
    """The tests that follow have float weights, and `int4` has `int5` and `int6` matrices too."""
    plan = (
        emulated_int4
        if (quant, vendor) == ("int4", "cuda")
        else emulated.compile_plan(tiny_plan(quant), tmp_path / "plan", vendor)
    )
    tolerance = {"none": HALF_TOLERANCE, "fp8": FP8_TOLERANCE}.get(quant, ROTATED_TOLERANCE)
    assert_matches(drivers, plan, tolerance)


@pytest.fixture(scope="module")
def hybrid(once):
    """Three float layers: DeltaNet, attention and DeltaNet."""

    def build(folder):
        model = families.write_checkpoint(folder.with_name(f"{folder.name}-model"), "qwen3_5_text")
        cpu = compile_model(model, folder.with_name(f"{folder.name}-cpu"), quant="none", evaluate=False)
        emulated.compile_plan(cpu, folder)

    return once("emulated-hybrid", build)


@pytest.mark.parametrize("gpu_layers", [None, 1])
def test_a_hybrid_matches_the_cpu_plan_whole_or_split(gpu_layers, drivers, hybrid):
    assert_matches(drivers, hybrid, HALF_TOLERANCE, gpu_layers=gpu_layers)


def test_mamba_matches_onnx_runtime(drivers, tmp_path):
    model = families.write_checkpoint(tmp_path / "model", "granite_4_mamba_only")
    assert_matches_its_graph(drivers, export_model(model, tmp_path / "onnx", quant="none"), tmp_path, "rocm-shaped")


def test_a_gpu_can_be_a_first_a_middle_or_a_last_stage(drivers, hybrid):
    """A step with no logits, a mixed one, and then decoding, which is padded to four rows and replayed as a graph."""

    def segment(sequence, start, stop, num_logits, needs_logits=True):
        pages = [2 * sequence, 2 * sequence + 1][: -(-stop // 16)]
        slots = {"state_read": sequence + 1 if start else 0, "state_writes": {stop: sequence + 1}}
        return Segment(start, tiny.TOKENS[sequence:][start:stop], pages, num_logits, needs_logits, **slots)

    steps = [[segment(0, 0, 11, 0)], [segment(0, 11, 15, 1), segment(1, 0, 3, 3), segment(2, 0, 1, 1)]]
    steps += [[segment(i, n + turn, n + turn + 1, 1, turn < 2) for i, n in enumerate((15, 3, 1))] for turn in range(3)]
    placements = [
        [("cuda", None)],
        [("cuda", range(1)), ("cuda", range(1, 2)), ("cuda", range(2, 3))],
        [("cpu", range(1)), ("cuda", range(1, 3))],
        [("cpu", range(3))],
    ]
    found = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.in_stages, hybrid, steps, placements)
    (whole, staged, mixed, on_cpu), replays = zip(*found, strict=True)
    assert replays == (2, 6, 2, 0) and [len(rows) for rows in staged] == [0, 5, 3, 3, 3]
    assert all(map(np.array_equal, staged, whole))
    assert_close(np.vstack(on_cpu[1:-1]), np.vstack(mixed[1:-1]), HALF_TOLERANCE)
    assert staged[-1].tolist() == mixed[-1].tolist() == on_cpu[-1].argmax(axis=1).tolist()  # chosen on the device


def test_layers_split_between_the_gpu_and_the_cpu_match_the_cpu_plan(drivers, emulated_int4):
    assert_matches(drivers, emulated_int4, ROTATED_TOLERANCE, gpu_layers=1)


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
    assert_matches_its_graph(drivers, export_model(model, tmp_path / "onnx", quant="none"), tmp_path)


def test_an_edited_graph_with_angles_of_millions_of_radians_matches_onnx_runtime(drivers, tiny_onnx, tmp_path):
    """Large frequencies give a short prompt the angles of far positions."""
    edit = edits.Editor(tiny_onnx(), tmp_path / "onnx")
    edit.rewire("rope.0.angles", 1, lambda op, frequencies: op("Mul", frequencies, 50000.0))
    for change in edits.ALL:
        change(edit)
    assert_matches_its_graph(drivers, edit.save(), tmp_path)


@large_only
def test_an_int8_cache_matches_the_cpu_plan(drivers, checkpoint, tmp_path):
    cpu = compile_model(checkpoint, tmp_path / "cpu", quant="none", evaluate=False, kv_dtype="int8")
    assert_matches(drivers, emulated.compile_plan(cpu, tmp_path / "plan"), INT8_CACHE_TOLERANCE)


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


@pytest.mark.parametrize("name", encoders.MODELS if emulated.LARGE else ["modernbert-classifier"])
def test_an_encoder_matches_sentence_transformers(name, drivers, encoder_plan, tmp_path):
    plan = emulated.compile_plan(encoder_plan(name), tmp_path / "plan")
    found = emulated.on_fake_gpu(drivers, "sm_90", functools.partial(encoders.plan_outputs, target="cuda"), plan)
    assert_close(encoders.expected(name), found, HALF_TOLERANCE)
