"""The check itself, on the emulated GPU, so that it is known to work before a real one is at hand."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import emulated
import numpy as np
import pytest
import tiny
from oracles import onnx_logits

sys.path.insert(0, str(HERE := Path(__file__).parent))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64")
def test_the_check_times_a_plan_whose_logits_are_right_and_fails_one_whose_are_not(
    drivers, tiny_onnx, emulated_int4, tmp_path
):
    import bundle

    with emulated.standing_in(tmp_path / "kernels.so"):
        shapes = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 32, "vocab_size": 32}
        bundle.write_weightless_plan(tmp_path / "large/int4", shapes, "int4", ["cuda-sm90"], tmp_path / "scratch")
    shutil.copytree(emulated_int4, tmp_path / "small/int4")
    tokens = (tiny.TOKENS * 2)[:300]
    logits = onnx_logits(tiny_onnx("int4") / "model.onnx", tokens)

    def check(expected):
        np.savez(tmp_path / "small/int4.npz", tokens=tokens, logits=expected)
        script = "import check; check.DECODE_TOKENS = 3; raise SystemExit(check.main())"
        command = [sys.executable, "-c", script, tmp_path, "--rounds", "1"]
        result = subprocess.run(
            command, capture_output=True, text=True, env=emulated.environment(drivers, "sm_90"), cwd=HERE
        )
        assert not result.stderr
        return result.returncode, {
            key: value for line in result.stdout.splitlines() for key, value in json.loads(line).items()
        }

    status, report = check(logits)
    assert (status, report["logits"]) == (0, "right") and "share of bandwidth" in report["int4 tokens/s"]
    logits[292] *= 1.1  # a position that one request reaches by decoding
    status, report = check(logits)
    assert (status, report["logits"]) == (1, "WRONG")
