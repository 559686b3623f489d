"""The check itself, on the emulated GPU, so that it is known to work before a real one is at hand."""

import json
import platform
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path
from unittest import mock

import emulated
import numpy as np
import pytest
import tiny
from oracles import onnx_logits

from precast.compiler.plan.kernels import Library
from precast.runtime.plan.folder import Plan
from precast.targets.registry import find_targets

sys.path.insert(0, str(HERE := Path(__file__).parent))

SIZES = {"text": 44, "batches": [1, 3], "context": 5, "decode": 3, "prompts": [9]}


def bundle_code(folder):
    """Put the bundle's code in a folder, with links for its wheels. Returns a command whose Python has nothing else."""
    import bundle

    bundle.copy_code(folder)
    for wheel in map(metadata.distribution, bundle.WHEELS):
        for name in {file.parts[0] for file in wheel.files} - {"..", "__pycache__"}:
            (folder / name).symlink_to(wheel.locate_file(name))
    venv.create(folder / "python", symlinks=True)
    return [folder / "python/bin/python", folder / "check.py"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64")
def test_the_check_goes_on_past_wrong_logits_and_a_crash_to_verify_time_and_sweep(
    drivers, tiny_onnx, emulated_int4, tmp_path
):
    from weightless import write_weightless_plan

    with emulated.standing_in(emulated_int4.with_name(f"{emulated_int4.name}.so")):  # whose kernels are in the cache
        targets = find_targets(["cuda-sm90", "cpu"])
    write_weightless_plan(tmp_path / "sweep/tiny", (tiny.LLAMA, "int4", "fp16"), targets, tmp_path / "scratch")
    shutil.copytree(tmp_path / "sweep", tmp_path / "timed")
    tokens = tiny.TOKENS[: SIZES["text"]]
    logits = onnx_logits(tiny_onnx("int4") / "model.onnx", tokens)
    logits[42] *= 1.5  # a position that is reached only by decoding
    for name in ("crashing", "wrong"):
        shutil.copytree(emulated_int4, tmp_path / "small" / name)
    np.savez(tmp_path / "small/wrong.npz", tokens=tokens, logits=logits, tolerance=(0.06, 0.2))

    command = [*bundle_code(tmp_path), "--sizes", json.dumps(SIZES), "-o", tmp_path / "all.json"]

    def check(gpu):
        environment = {**emulated.environment(drivers, gpu), "PYTHONPATH": ""}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    result = check("sm_80")
    assert (result.returncode, result.stdout) == (1, "") and "this one is sm_80. For another GPU" in result.stderr
    result = check("sm_90")
    report = {key: value for line in result.stdout.splitlines() for key, value in json.loads(line).items()}
    assert (result.returncode, report["failed"]) == (1, ["small/crashing", "small/wrong"]), report
    wrong = report["small/wrong"]
    assert wrong["at"] == 42 and wrong["mean error"] < 0.06 and wrong["worst error"] > 0.2 and wrong["sampler agrees"]
    assert report["sweep/tiny"]["right"] and list(report["tiles, ms a step"]) == ["1 x 9", "1 x 1", "3 x 1"]
    assert [list(report["timed/tiny"][x]) for x in ("decode", "share of bandwidth", "prefill")] == [["1", "3"]] * 2 + [
        ["9"]
    ]
    assert any(
        x.startswith("attend") for x in json.loads((tmp_path / "all.json").read_text())["sweep/tiny"]["ms"]["3 x 1"]
    )
    (tmp_path / "python-version").write_text("3.0")
    assert check("sm_90").stderr.startswith("This bundle is for Python 3.0. ")


def test_the_real_shapes_cover_head_sizes_windows_experts_and_hybrids(tmp_path):
    import shapes
    import weightless

    manifests = []
    with mock.patch.object(
        weightless, "generate_code", lambda _, target, *__: Library(target, "kernels/x", b"", (), b"")
    ):
        for name, model in shapes.VERIFIED.items():
            weightless.write_weightless_plan(tmp_path / "real" / name, model, find_targets(["cpu"]), tmp_path)
            manifests.append(Plan(tmp_path / "real" / name).manifest)
    assert {cache.head_dim for x in manifests for cache in x.caches} == {64, 128, 256}
    assert any(x.windows for x in manifests) and sum(bool(x.recurrent_states) for x in manifests) == 2
    assert any(weight.share == 8 / 128 for x in manifests for layout in x.layouts.values() for weight in layout.weights)
