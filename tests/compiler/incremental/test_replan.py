"""However a plan is brought up to date, it has the bytes of one built from nothing."""

import json
import os
import shutil
import subprocess

import pytest
import tiny
from harness import OTHER_TARGET, PRECAST, precast, snapshot
from serving import Server

from precast.compiler import compile_model
from precast.compiler.cache import entries as cache
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.incremental.freshness import check_plan
from precast.compiler.plan import writer
from precast.compiler.quantization import weights
from precast.runtime import ModelError
from precast.runtime.plan.folder import open_verified
from precast.targets.cpu.target import CpuTarget


def build(model, output, **options):
    return compile_model(model, output, **{"quant": "int4", "evaluate": False, **options})


def content(plan):
    return {name: data for name, data in snapshot(plan).items() if name != "report.json"}


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture
def plan(model, tmp_path):
    return build(model, tmp_path / "plan")


@pytest.fixture
def calls(plan, monkeypatch):
    """Which costly stages run from here on."""
    seen = []
    for owner, name in ((Decoder, "export"), (weights, "quantize_rtn"), (CpuTarget, "build")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *values, name=name, real=real: seen.append(name) or real(*values))
    return seen


def test_builds_at_once_from_other_folders_and_an_empty_cache_give_the_same_bytes(
    model, tiny_plan, new_cache, tmp_path
):
    """They also add in another order, with the BLAS kernels of an old CPU and another number of threads."""
    copy = shutil.copytree(model, tmp_path / "other/copy")
    expected = content(tiny_plan("int4"))
    environment = {**os.environ, "OPENBLAS_CORETYPE": "Nehalem", "OPENBLAS_NUM_THREADS": "3"}

    def start(source, output, cache):
        command = [PRECAST, "compile", source.name, "-o", tmp_path / output, "--quant", "int4", "--no-eval"]
        return subprocess.Popen(command, cwd=source.parent, env=environment | {"PRECAST_CACHE_DIR": str(cache)})

    rivals = [start(source, "plan", new_cache) for source in (model, copy)]
    assert [process.wait() for process in (start(copy, "cold", tmp_path / "empty"), *rivals)] == [0, 0, 0]
    assert content(tmp_path / "plan") == content(tmp_path / "cold") == expected and not list(tmp_path.glob(".*"))


def test_a_new_timestamp_is_no_change_and_loads_no_compiler(model, plan):
    for path in model.iterdir():
        os.utime(path, (1, 1))
    before = plan.stat().st_ino
    result = precast(
        "compile", model, "-o", plan, "--quant", "int4", "--no-eval", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "is up to date" in result.stderr and plan.stat().st_ino == before
    assert "xxhash" in result.stderr and " onnx" not in result.stderr and " tvm\n" not in result.stderr


def test_a_new_template_replaces_only_the_text_files(model, plan, calls, tmp_path):
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (model / "generation_config.json").unlink()
    build(model, plan)
    assert calls == [] and content(plan) == content(build(model, tmp_path / "fresh"))


def test_a_tokenizer_that_cuts_the_smoothing_text_another_way_gives_other_weights(model, plan, tmp_path):
    before = content(plan)["weights/panels.bin"]
    tiny.edit_json(model / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert content(build(model, plan))["weights/panels.bin"] != before
    assert content(plan) == content(build(model, tmp_path / "fresh"))


def test_a_broken_template_replaces_nothing(model, plan):
    before = snapshot(plan)
    (model / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(ModelError, match="chat template"):
        build(model, plan)
    assert snapshot(plan) == before


def test_new_weights_requantize_only_what_changed_and_a_running_server_takes_them_up(model, plan, calls):
    tensors = tiny.tensors(tiny.LLAMA)
    tensors["lm_head.weight"] *= -1.5
    with Server(plan) as server:
        before = server.complete(logprobs=1).choices
        build(tiny.write_checkpoint(model, weights=tensors), plan)
        after = server.complete(logprobs=1).choices
    assert sorted(set(calls)) == ["export", "quantize_rtn"] and calls.count("quantize_rtn") == 1
    assert json.loads((plan / "report.json").read_text())["cache"]["weights"] == {"reused": 15, "built": 1}
    with Server(plan) as server:
        assert server.complete(logprobs=1).choices == after != before


def test_a_new_target_exports_and_quantizes_nothing(model, plan, calls, tmp_path):
    build(model, plan, targets=["cpu", OTHER_TARGET])
    assert calls in ([], ["build"])  # the first target's kernels are in the cache, and the second's may be
    build(model, plan, targets=[OTHER_TARGET])
    assert content(plan) == content(build(model, tmp_path / "fresh", targets=[OTHER_TARGET]))


def test_a_damaged_or_misplaced_entry_is_made_again(model, plan, new_cache, tmp_path, monkeypatch):
    copy = shutil.copytree(
        cache.cache_folder() / "kernels", new_cache / "kernels", ignore=shutil.ignore_patterns("*.*")
    )
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(copy.parent))
    build(model, tmp_path / "warm")
    first, second, third, *rest = sorted(copy.parent.glob("weights/*"))
    first.write_bytes(second.read_bytes())
    second.write_bytes(b"")
    for path in (third, *copy.iterdir()):
        path.write_bytes(bytes([(data := path.read_bytes())[0] ^ 1]) + data[1:])
    again = build(model, tmp_path / "again")
    assert content(again) == content(plan)
    counts = json.loads((again / "report.json").read_text())["cache"]
    assert counts.pop("smoothing") == {"reused": 1, "built": 0}
    assert counts == {"weights": {"reused": len(rest), "built": 3}, "kernels": {"reused": 0, "built": 1}}


def test_a_calibration_from_the_cache_gives_the_same_bytes(model, tmp_path):
    first, second = (build(model, tmp_path / name, calibrate=True) for name in ("first", "second"))
    counts = json.loads((second / "report.json").read_text())["cache"]
    assert counts["calibration"] == counts["samples"] == {"reused": 1, "built": 0}
    assert content(first) == content(second)


def test_a_model_that_changes_during_a_build_is_noticed(model, tmp_path, monkeypatch):
    real = writer.write_graph
    monkeypatch.setattr(
        writer,
        "write_graph",
        lambda *x: (tiny.edit_json(model / "config.json", rope_theta=9), real(*x)),
    )
    with pytest.raises(ModelError, match=r"config\.json changed during the build"):
        build(model, tmp_path / "plan")


@pytest.mark.parametrize("point", ["write_weights", "write_manifest", "_swap", "rmtree"])
def test_a_build_killed_at_any_point_leaves_a_whole_plan(point, model, plan, tiny_plan):
    script = f"""
import os, shutil
from precast.compiler import compile_model
from precast.compiler.plan import writer
from precast.compiler.plan import staging
real = getattr(owner := next(x for x in (writer, staging, shutil) if hasattr(x, {point!r})), {point!r})
die = lambda *values, **options: os._exit(9) if {point!r} != "rmtree" or options else real(*values)
setattr(owner, {point!r}, die)
compile_model({str(model)!r}, {str(plan)!r}, quant="int8", evaluate=False)
"""
    int8 = tiny_plan("int8")
    assert subprocess.run([PRECAST.with_name("python"), "-c", script]).returncode == 9
    assert (
        content(open_verified(plan).path) in (content(tiny_plan("int4")), content(int8))
        and check_plan(plan, None, None) == []
    )
