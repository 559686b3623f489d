"""A plan appears whole or not at all, and never at the cost of something else."""

import resource
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import tiny
from harness import PRECAST, plan_logits, precast, snapshot

from precast.compiler import compile_model, export_model
from precast.runtime import Engine, OptionError, PlanError
from precast.runtime.plan.summary import summarize


@pytest.fixture
def previous(tiny_plan, tmp_path):
    return shutil.copytree(tiny_plan(), tmp_path / "plan")


@pytest.mark.parametrize("build", [compile_model, export_model])
@pytest.mark.parametrize("name", ["thesis.txt", "tokenizer.json", "plan.json", "model.onnx", "weights/mine.bin"])
def test_a_folder_that_holds_something_else_is_left_alone(build, name, checkpoint, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(PlanError, match="holds other files"):
        build(checkpoint, tmp_path)
    assert snapshot(tmp_path) == {name: b"{}"}


def test_a_plan_with_a_file_added_is_left_alone(previous, checkpoint):
    (previous / "tokenizer/notes.txt").write_text("mine")
    with pytest.raises(PlanError, match=r"notes\.txt"):
        compile_model(checkpoint, previous)


def test_a_full_disk_leaves_the_previous_plan(previous, checkpoint):
    before = snapshot(previous.parent)
    result = precast(
        "compile",
        checkpoint,
        "-o",
        previous,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)),
    )
    assert result.returncode == 2 and "Free some space" in result.stderr and "Traceback" not in result.stderr
    assert snapshot(previous.parent) == before


def interrupt_a_build(checkpoint, plan, number):
    command = ["env", "--default-signal=INT", PRECAST, "compile", checkpoint, "-o", plan]  # a background job ignores it
    build = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not list(plan.parent.glob(".*/.scratch/*/weights/*")):
        assert build.poll() is None
        time.sleep(0.01)
    build.send_signal(number)
    return build.communicate()[1], build.returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_the_previous_plan(number, previous, checkpoint):
    before = snapshot(previous.parent)
    errors, status = interrupt_a_build(checkpoint, previous, number)
    assert status == 130 and "Interrupted" in errors and "Traceback" not in errors
    assert snapshot(previous.parent) == before


def test_the_next_build_clears_up_after_a_killed_one_and_disturbs_no_running_engine(previous, checkpoint, tiny_plan):
    interrupt_a_build(checkpoint, previous, signal.SIGKILL)
    assert len(list(previous.parent.iterdir())) == 2
    with Engine(previous) as engine:
        before = engine.logits(tiny.TOKENS)
        compile_model(checkpoint, previous, quant="int8", max_context=300)
        assert np.array_equal(engine.logits(tiny.TOKENS), before)
        assert np.array_equal(plan_logits(previous, tiny.TOKENS), plan_logits(tiny_plan("int8"), tiny.TOKENS))
    assert list(previous.parent.iterdir()) == [previous]
    assert summarize(previous)["max_context"] == 300


def test_odd_sizes_are_reported(tiny_plan):
    assert any("172, 259 are padded" in note for note in summarize(tiny_plan())["notes"])


@pytest.mark.parametrize(
    "options", [{"quant": "int2"}, {"targets": ["tpu"]}, {"max_context": 0}, {"max_context": 5000}]
)
def test_a_bad_option_is_refused(options, checkpoint, tmp_path):
    with pytest.raises(OptionError):
        compile_model(checkpoint, tmp_path / "plan", **options)
    assert not list(tmp_path.iterdir())


def test_the_output_may_be_a_link_to_another_file_system(checkpoint, tmp_path):
    if Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (folder := Path(elsewhere, "plan")).mkdir()
        (link := tmp_path / "link").symlink_to(folder)
        compile_model(checkpoint, link, evaluate=False)
        assert link.is_symlink() and summarize(folder)["layers"] == 2
