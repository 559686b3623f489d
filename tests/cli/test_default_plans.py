"""Plans that are compiled on demand. Two models can have one name, and only a plan made for the same is replaced."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from harness import snapshot
from serving import Server

from precast.cli.main import main
from precast.compiler.cache.entries import cache_folder

COMPILE = ["compile", "--no-eval"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Has the models a/final and b/final, and the first one's plan in the default place."""
    for seed, name in enumerate("ab"):
        tiny.write_checkpoint(tmp_path / "project" / name / "final", weights=tiny.tensors(tiny.LLAMA, seed))
    monkeypatch.chdir(tmp_path / "project")
    assert main([*COMPILE, "a/final"]) == 0
    return tmp_path / "project"


def run(model, capsys):
    """The reply, and whether the model was compiled first."""
    capsys.readouterr()
    assert main(["run", model, "-p", "Hi", "--max-tokens", "9", "--ignore-eos"]) == 0
    printed = capsys.readouterr()
    return printed.out, "Compiling" in printed.err


def test_run_never_replaces_a_plan_that_it_did_not_make(project, capsys):
    before, (first, _) = snapshot("artifacts"), run("artifacts/final-int8", capsys)
    second, compiled = run("b/final", capsys)
    assert compiled and second != first
    assert run("a/final", capsys) == (first, False) and run("b/final", capsys) == (second, False)
    shutil.copy("b/final/model.safetensors", "a/final")
    assert run("a/final", capsys) == (second, True) and snapshot("artifacts") == before


def test_run_compiles_again_for_another_compiler(project, capsys, monkeypatch):
    monkeypatch.setattr("precast.compiler.incremental.freshness.toolchain", lambda _: {"precast": "9.0"})
    assert run("a/final", capsys)[1]


def test_run_does_not_answer_from_an_old_plan_when_the_model_is_damaged(project, capsys):
    Path("a/final/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert main(["run", str(project / "a/final"), "-p", "Hi"]) == 2 and "LFS" in capsys.readouterr().err


def test_the_plans_that_run_made_are_counted_and_pruned(project, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv(
        "PRECAST_CACHE_DIR", str(shutil.copytree(cache_folder() / "kernels", tmp_path / "c/kernels").parent)
    )
    run("b/final", capsys)
    assert main(["cache", "--json"]) == 0
    size = sum(map(len, snapshot(tmp_path / "c/plans").values()))
    assert json.loads(capsys.readouterr().out)["stages"]["plans"] == {"entries": 1, "bytes": size}
    assert main(["cache", "--prune", "0"]) == 0 and not snapshot(tmp_path / "c")


def test_run_replaces_its_own_plan_of_a_model_until_compile_changes_it(project, capsys):
    shutil.rmtree("artifacts")
    run("a/final", capsys)
    first = snapshot("artifacts")
    second, _ = run("b/final", capsys)
    assert first and snapshot("artifacts") == first
    shutil.copy("b/final/model.safetensors", "a/final")
    assert run("a/final", capsys) == (second, True) and run("artifacts/final-int8", capsys) == (second, False)

    assert main(["compile", "artifacts/final-int8", "--max-context", "48"]) == 0
    compiled = snapshot("artifacts")
    tiny.edit_json(Path("a/final/config.json"), rope_theta=9.0)
    assert run("a/final", capsys)[1] and snapshot("artifacts") == compiled


def test_run_serve_and_bench_share_a_cached_plan_that_is_listed_and_removed(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(checkpoint, tmp_path / "project/mine").parent)

    def listed():
        capsys.readouterr()
        assert main(["list", "--json"]) == 0
        return {
            x["quant"]: x for x in json.loads(capsys.readouterr().out) if x["model"] == str(Path("mine").absolute())
        }

    with Server("mine", "--quant", "int4") as server:
        assert server.chat().model == "mine" and "Compiling mine" in server.log
        assert "libtvm_compiler" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    load = ["--concurrency", "1", "--requests", "1", "--prompt-tokens", "4", "--output-tokens", "2"]
    assert main(["bench", "mine", "--quant", "int4", *load]) == main(["run", "mine", "Hi", "--quant", "int4"]) == 0
    assert "Compiling" not in capsys.readouterr().err and not Path("artifacts").exists()

    assert run("mine", capsys)[1]
    plans = listed()
    assert list(plans) == ["int8", "int4"]
    assert plans["int4"]["bytes"] == sum(map(len, snapshot(plans["int4"]["path"]).values()))
    assert main(["list"]) == 0 and "KiB" in capsys.readouterr().out
    shutil.rmtree("mine")
    assert main(["remove", "mine", "other"]) == 2 and listed() == plans
    assert main(["remove", "mine", "--quant", "int8"]) == 0 and list(listed()) == ["int4"]
    assert main(["remove", "mine"]) == 0 and not listed()
    assert run("artifacts/mine-int8", capsys)[0]


def test_run_answers_when_the_cache_or_the_working_folder_cannot_be_written(project, capsys, monkeypatch):
    shutil.rmtree("artifacts")
    Path("artifacts").touch()
    first, _ = run("a/final", capsys)
    Path("artifacts").unlink()
    (project / "cache").mkdir()
    (project / "cache/plans").touch()
    (project / "cache/kernels").symlink_to(cache_folder() / "kernels")
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(project / "cache"))
    assert [run("a/final", capsys) for _ in range(2)] == [(first, True), (first, False)]


def test_a_format_that_cannot_be_had_is_refused(tiny_plan, checkpoint, capsys):
    for subject, quant, cause in ((tiny_plan(), "int8", "only its int4"), (checkpoint, "auto", "precast compile")):
        assert main(["run", str(subject), "Hi", "--quant", quant]) == 2 and cause in capsys.readouterr().err
