"""`precast.toml`, and the commands that a CI job runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import tiny
from harness import PRECAST, plan_logits, precast
from serving import Server

from precast.cli.main import main
from precast.compiler.incremental import freshness
from precast.compiler.source import hub

DOCS = (Path(__file__).parents[2] / "docs/ci.md").read_text()
TOML = '[plans.small]\nmodel = "models/tiny"\nquant = "int4"\nevaluate = false\n'


@pytest.fixture
def project(checkpoint, tiny_plan, tmp_path, monkeypatch):
    shutil.copytree(checkpoint, tmp_path / "models/tiny")
    shutil.copytree(tiny_plan("int4"), tmp_path / "artifacts/small")
    (tmp_path / "precast.toml").write_text(TOML)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def append(path, text):
    with Path(path).open("a") as file:
        file.write(text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: append("models/tiny/model.safetensors", " "), "weights: model.safetensors changed"),
        (lambda: tiny.edit_json(Path("models/tiny/config.json"), rope_theta=9), "config: config.json changed"),
        (lambda: append("models/tiny/tokenizer.json", " "), "tokenizer: tokenizer.json changed"),
        (
            lambda: tiny.edit_json(Path("models/tiny/tokenizer_config.json"), chat_template="a"),
            "chat template: tokenizer_config",
        ),
        (lambda: append("models/tiny/chat_template.jinja", "a"), "chat template: chat_template.jinja was added"),
        (lambda: Path("models/tiny/generation_config.json").unlink(), "generation_config.json was removed"),
        (lambda: append("precast.toml", 'kv_dtype = "int8"'), "options: kv_dtype was k16v8, and is now int8"),
        (lambda: append("precast.toml", 'targets = ["rocm-gfx942"]'), "should have rocm-gfx942"),
        (lambda: append("precast.toml", "max_size_mib = 0.01"), "over max_size_mib 0.01"),
        (lambda: Path("precast.toml").write_text(TOML.replace("evaluate = false", "max_kld = 1")), "not been measured"),
        (lambda: append("artifacts/small/graph.onnx", " "), "damaged: graph.onnx"),
        (lambda: shutil.rmtree("artifacts"), "does not exist"),
    ],
)
def test_check_names_each_cause(project, change, cause, capsys):
    assert main(["check"]) == 0
    change()
    assert main(["check"]) == main(["check", "artifacts/small"]) == 1
    assert capsys.readouterr().out.count(cause) == 2


def test_check_notices_another_compiler(project, monkeypatch, capsys):
    real = freshness.toolchain
    monkeypatch.setattr(freshness, "toolchain", lambda targets: {**real(targets), "apache-tvm": "9.0"})
    assert main(["check", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)[0]["changes"][0]["kind"] == "compiler"


def test_check_follows_the_hub_and_never_calls_an_unreachable_source_fresh(project, monkeypatch, capsys):
    Path("precast.toml").unlink()
    tiny.edit_json(Path("artifacts/small/report.json"), source="owner/model", revision="aaa")
    for commit, status in (("aaa", 0), ("bbb", 1)):
        monkeypatch.setattr(hub, "current_commit", lambda *_, commit=commit: commit)
        assert main(["check", "artifacts/small"]) == status
    assert "hub revision: owner/model is at bbb" in capsys.readouterr().out
    assert precast("check", "artifacts/small", env={**os.environ, "HF_HUB_OFFLINE": "1"}).returncode == 2
    assert [main(["check", "artifacts/small", "--model", model]) for model in ("models/tiny", "./gone")] == [0, 2]


def test_a_file_from_windows_works_from_any_folder(project, monkeypatch):
    text = TOML.replace('"models/tiny"', r"'models\tiny'")
    Path("precast.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir("models")
    assert main(["check"]) == main(["compile"]) == 0
    monkeypatch.chdir("/")
    assert main(["check", "--config", str(project / "precast.toml")]) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOML + 'target = ["cpu"]', "unknown key 'target'. Did you mean 'targets'?"),
        (TOML + "max-kld = 1", "Did you mean 'max_kld'?"),
        (TOML.replace("plans", "plan"), "Did you mean 'plans'?"),
        (TOML + 'max_context = "long"', "max_context"),
        (TOML + 'targets = ["tpu"]', "no target 'tpu'"),
        (TOML.replace("int4", "int2"), "[plans.small]: There is no quantization 'int2'"),
        (TOML.replace("models/tiny", "models/gone"), "models/gone does not exist"),
        (TOML + TOML.replace("small", "twin") + 'output = "artifacts/small"', "two plans"),
        (TOML.replace("models/tiny", r"models\tiny"), "single quotes"),
        (TOML.replace("models/tiny", r"C:\Users"), "single quotes"),
        (TOML.replace('"int4"', "\u201cint4\u201d"), "curly quotes"),
        (TOML.replace("quant", "QUANT"), "Did you mean 'quant'?"),
        ("[plans.small]", "`model`"),
        ("[[plans]]", "[plans.NAME]"),
        (TOML + "quant\n", "line 5"),
    ],
)
def test_a_bad_file_is_explained(project, text, message, capsys):
    Path("precast.toml").write_text(text)
    assert main(["compile"]) == 2 and message in capsys.readouterr().err


def test_a_plan_over_its_size_replaces_nothing_and_the_others_are_built(project, capsys):
    before = Path("artifacts/small/plan.json").read_bytes()
    Path("precast.toml").write_text(
        TOML.replace("int4", "int8") + "max_size_mib = 0.01\n" + TOML.replace("small", "other")
    )
    assert main(["compile"]) == 1 and "max_size_mib" in capsys.readouterr().err
    assert Path("artifacts/small/plan.json").read_bytes() == before and main(["check", "artifacts/other"]) == 0
    assert main(["compile", "--quant", "fp8"]) == 2


def test_diff_lists_what_changed(tiny_plan, capsys):
    assert main(["diff", str(tiny_plan("int4")), str(tiny_plan("int8")), "--speed", "--json"]) == 0
    rows = {row["name"]: (row["old"], row["new"]) for row in json.loads(capsys.readouterr().out)}
    assert rows["quant"] == rows["model.layers.0.mlp.up_proj.weight"] == ("int4", "int8")
    assert rows["lm_head.weight"] == ("int6", "int8") and "kv_dtype" not in rows
    assert rows["weights, MiB"][0] < rows["weights, MiB"][1] and min(rows["decode, tokens/s"]) > 0


def test_one_plan_is_built_and_checked_by_its_name(project, capsys):
    append("precast.toml", TOML.replace("small", "other") + TOML.replace("small", "models"))
    assert main(["check", "small"]) == 0 and main(["check", "other"]) == 1
    assert main(["compile", "other"]) == main(["check", "other"]) == 0 and not Path("artifacts/models").exists()
    assert main(["compile", "other", "--quant", "int8"]) == 2 and "set it in precast.toml" in capsys.readouterr().err
    assert main(["compile", "models"]) == 2 and "config.json" in capsys.readouterr().err  # the folder
    assert main(["compile", "models", "--config", "precast.toml"]) == main(["check"]) == 0
    assert main(["compile", "smal", "--config", "precast.toml"]) == 2 and "small, other" in capsys.readouterr().err


def test_diff_names_changed_tensors_and_fails_on_a_worse_perplexity(project, capsys):
    weights, changed = tiny.tensors(tiny.LLAMA), ["model.layers.1.mlp.down_proj.weight", "model.norm.weight"]
    tiny.write_checkpoint(project / "tuned", weights=weights | {name: 2 * weights[name] for name in changed})
    assert main(["compile", "tuned", "--quant", "int4", "--no-eval", "-o", "new"]) == 0
    Path("text").write_text(text := "A text of one's own, long enough for several slabs of rows. " * 5)
    capsys.readouterr()
    gate = ["--text", "text", "--max-perplexity-increase"]
    assert main(["diff", "artifacts/small", "new", *gate, "1", "--json"]) == 1
    out, err = capsys.readouterr()
    *rows, measured = json.loads(out)
    named = {row["name"] for row in rows if row["section"] == "tensors"}
    assert named == {*changed, "lm_head.weight"} and "may rise by 1%" in err  # the head's inputs are smoothed anew
    tokens = [256, *text.encode()]
    logits = plan_logits("new", tokens)[:-1].astype(np.float64)
    nlls = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), tokens[1:]]
    assert measured["new"] == pytest.approx(np.exp(nlls.mean()), rel=1e-4)
    rise = 100 * (measured["new"] / measured["old"] - 1)
    assert main(["diff", "artifacts/small", "new", *gate, str(rise + 0.1)]) == 0
    assert main(["diff", "new", "artifacts/small", *gate, "0"]) == main(["diff", "new", "new", *gate, "0"]) == 0
    assert main(["diff", "new", "new", gate[-1], "0"]) == 2


def test_the_documented_recipe_builds_skips_and_then_reports_a_change(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "models/assistant")
    (tmp_path / "precast.toml").write_text(re.search(r"```toml\n(.*?)```", DOCS, re.DOTALL)[1])
    recipe = re.search(r"```sh\n(.*?)```", DOCS, re.DOTALL)[1]

    def run():
        path = f"{PRECAST.parent}:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-euc", recipe], cwd=tmp_path, env={**os.environ, "PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert "does not exist" in run() and "is fresh" in run() and not (tmp_path / "comment.md").exists()
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "Reused the graph, the weights and the kernels" in run()
    comment = (tmp_path / "comment.md").read_text()
    assert "| inputs | chat_template.jinja (chat template) | - |" in comment and "| quality | kld |" in comment
    assert (tmp_path / "deploy/plan/tokenizer/chat_template.jinja").exists()


def test_the_cache_is_shown_and_pruned_oldest_first(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path))
    (tmp_path / "weights").mkdir()
    for age, name in enumerate(["notes.txt", "a" * 32, "b" * 32]):
        (tmp_path / "weights" / name).write_bytes(bytes(2**20))
        os.utime(tmp_path / "weights" / name, (age, age))
    assert main(["cache", "--prune", "1.5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["stages"]["weights"] == {"entries": 1, "bytes": 2**20}
    assert sorted(path.name[0] for path in tmp_path.glob("weights/*")) == ["b", "n"]


def link_requirements(requirements, folder):
    """An environment of those packages and what they require, and nothing else, made without a download."""
    from packaging.requirements import Requirement

    folder.mkdir(exist_ok=True)
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            found = metadata.distribution(requirement.name)
            tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"} - {x.name for x in folder.iterdir()}
            for top in tops:
                (folder / top).symlink_to(found.locate_file(top))
            link_requirements(found.requires or () if tops else (), folder)


def test_a_package_runs_and_serves_with_its_requirements_alone(tiny_plan, tmp_path):
    package = tmp_path / "package"
    assert main(["package", str(tiny_plan()), "-o", str(package)]) == 0
    link_requirements((package / "requirements.txt").read_text().split(), site := tmp_path / "site")
    assert not {"tvm", "onnx", "onnxruntime"} & {path.name for path in site.iterdir()}
    assert "Apache License" in (package / "precast/runtime/lib/LICENSE").read_text()
    command, options = [sys.executable, "-S", "-m", "precast"], {"cwd": package, "env": {"PYTHONPATH": str(site)}}
    asked = ["-p", "Hi", "--regex", "[a-z]{9}"]
    assert (
        subprocess.check_output([*command, "run", "plan", *asked], text=True, **options)
        == precast("run", tiny_plan(), *asked).stdout
    )
    listed = subprocess.check_output([*command, "--help"], text=True, **options).partition("Commands")[2]
    assert "serve" in listed and "compile" not in listed
    with Server("plan", command=command, **options) as server:
        assert server.chat().usage.completion_tokens == 12
        assert [server.send(path).getresponse().status for path in ("/", "/page/main.js")] == [200, 200]
        assert server.call("/page/markdown", {"text": "*a*"})[1]["rest"] == "<p><em>a</em></p>\n"
        load = ["--concurrency", "1", "--requests", "1", "--prompt-tokens", "4", "--output-tokens", "2"]
        assert "Time to first token" in subprocess.check_output(
            [*command, "bench", server.url, *load], text=True, **options
        )
