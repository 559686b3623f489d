"""`compile --dump-ir`."""

import shutil

import pytest
from harness import snapshot

from precast.cli.main import main
from precast.compiler import compile_model
from precast.runtime import OptionError

INT4 = {"quant": "int4", "evaluate": False}


@pytest.fixture(scope="module")
def dumped(once, checkpoint, tiny_plan):
    """A plan and its dump, made while the cache held its kernels."""
    tiny_plan("int4")
    return once("dumped", lambda path: compile_model(checkpoint, path / "plan", dump_ir=path / "ir", **INT4))


def test_a_dump_has_each_stage_in_order_and_no_weights(dumped, tiny_plan):
    files = dict(sorted(snapshot(dumped / "ir").items()))
    names = list(files)
    assert [name[:3] for name in names] == [f"{number + 1:03}" for number in range(len(names))]
    assert names[:4] == ["001-onnx-read.txt", "002-onnx-regrouped.txt", "003-onnx-quantized.txt", "004-ops-lowered.txt"]
    assert b"DequantizeLinear" in files[names[2]] and b"DequantizeLinear" not in files[names[0]]
    assert len(files[names[0]]) < 100_000  # the weights are 560 KB
    assert sum("-ops-" in name for name in names) > 3 and sum("-cpu-" in name for name in names) > 3
    assert b"def step(" in files[names[-1]]
    (kernels,) = [text for name, text in files.items() if name.endswith("-kernels.txt")]
    assert b"def attend_" in kernels and b"T.parallel(" in kernels
    assert (dumped / "plan/plan.json").read_bytes() == (tiny_plan("int4") / "plan.json").read_bytes()


def test_a_fresh_plan_is_dumped_and_only_an_earlier_dump_is_replaced(dumped, checkpoint, tmp_path):
    shutil.copytree(dumped, tmp_path, dirs_exist_ok=True)
    (tmp_path / "ir/001-onnx-read.txt").rename(tmp_path / "ir/900-from-another-build.txt")
    (tmp_path / "ir/notes.txt").write_text("mine")
    model = shutil.copytree(checkpoint, tmp_path / "model")
    (tmp_path / "precast.toml").write_text('[plans.ir]\nmodel="model"\noutput="plan"\nquant="int4"\nevaluate=false')
    assert main(["compile", "--config", str(model.with_name("precast.toml")), "--dump-ir", str(tmp_path)]) == 0
    assert snapshot(tmp_path / "plan") == snapshot(dumped / "plan")
    assert snapshot(tmp_path / "ir").keys() == {*snapshot(dumped / "ir"), "notes.txt"}


@pytest.mark.parametrize(
    ("folder", "message"),
    [("ir", "is not one"), ("plan", "into the plan"), ("plan/ir", "into the plan"), ("ir/001-onnx-read.txt", "Cannot")],
)
def test_a_dump_never_overwrites_what_is_not_its_own(folder, message, checkpoint, tmp_path):
    (tmp_path / "ir").mkdir()
    (tmp_path / "ir/001-onnx-read.txt").write_text("mine")
    with pytest.raises(OptionError, match=message):
        compile_model(checkpoint, tmp_path / "plan", dump_ir=tmp_path / folder)
    assert snapshot(tmp_path) == {"ir/001-onnx-read.txt": b"mine"}
