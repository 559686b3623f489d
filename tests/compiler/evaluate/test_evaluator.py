import json
import platform
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from harness import plan_logits, snapshot
from oracles import divergence, log_softmax, onnx_logits

from precast.cli.main import main
from precast.compiler import QualityError, compile_model
from precast.compiler.evaluate.evaluator import Evaluator
from precast.compiler.evaluate.texts import Text
from precast.compiler.frontend.model import read_model
from precast.compiler.progress import Progress
from precast.compiler.source.find import local_source
from precast.runtime.plan.summary import summarize
from precast.runtime.text.tokenizer import Tokenizer

TEXT = "".join(f"Line {i}: où est le 🦜?\n" for i in range(50))


@pytest.fixture
def evaluate(new_cache, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(new_cache))
    (tmp_path / "text.txt").write_text(TEXT)

    def call(plan, *arguments):
        status = main(["eval", str(plan), "--json", "--text", str(tmp_path / "text.txt"), *map(str, arguments)])
        output = capsys.readouterr()
        return json.loads(output.out) if status == 0 else (status, output.err), output.err

    return call


def test_the_figures_are_those_of_whole_runs(evaluate, tiny_plan, tiny_onnx):
    data = list(TEXT.encode())
    sequences = [[256, *data[:1023]], [256, *data[1023:]]]
    expected = [onnx_logits(tiny_onnx() / "model.onnx", tokens) for tokens in sequences]
    actual = [plan_logits(tiny_plan(), tokens) for tokens in sequences]
    divergences = divergence(np.concatenate(expected), np.concatenate(actual))

    def perplexity(logits):
        picked = [log_softmax(x)[np.arange(len(x) - 1), t[1:]] for x, t in zip(logits, sequences, strict=True)]
        return pytest.approx(np.exp(-np.concatenate(picked).mean()), rel=1e-4)

    quality, _ = evaluate(tiny_plan())
    assert quality["tokens"] == len(divergences) and quality["target"].startswith("cpu")
    assert quality["kld"] == pytest.approx(divergences.mean(), rel=1e-3)
    assert quality["kld_p99"] == pytest.approx(np.percentile(divergences, 99), rel=1e-3)
    late = np.concatenate([divergences[256:1024], divergences[1024 + 256 :]])
    assert quality["kld_by_position"]["256-1023"] == pytest.approx(late.mean(), rel=1e-3)
    agreement = (np.concatenate(expected).argmax(-1) == np.concatenate(actual).argmax(-1)).mean()
    assert quality["top_token_agreement"] == pytest.approx(agreement, abs=1e-3)
    assert (quality["perplexity"], quality["reference_perplexity"]) == (perplexity(actual), perplexity(expected))


def test_the_quick_measure_scores_the_second_halves_of_two_chunks(tiny_plan, tiny_onnx, checkpoint):
    model, text = read_model(local_source(checkpoint, None)), Text.quick(pools=False)
    quality = Evaluator(model, text, Progress(visible=False)).measure(tiny_plan())
    chunks = text.sequences(Tokenizer(tiny.tokenizer_files()), 1024, 259)
    losses = [divergence(onnx_logits(tiny_onnx() / "model.onnx", x), plan_logits(tiny_plan(), x))[256:] for x in chunks]
    assert quality.tokens == 512 and list(quality.kld_by_position) == ["256-511"]
    assert quality.kld == pytest.approx(np.mean(losses), rel=1e-3)
    assert text.content.strip() in (Path(__file__).parents[3] / "benchmarks/data/opticks.txt").read_text("utf-8")


def test_the_reference_is_cached_and_a_damaged_cache_is_only_a_miss(evaluate, tiny_plan, tmp_path):
    (first, cold), (second, warm) = evaluate(tiny_plan()), evaluate(tiny_plan())
    assert first == second and "Running the reference" in cold and "Running the reference" not in warm
    (cached,) = (tmp_path / "cache/references").iterdir()
    content = cached.read_bytes()
    cached.write_bytes(content[:5000] + bytes(100) + content[5100:])
    assert evaluate(tiny_plan()) == (first, cold)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert evaluate(tiny_plan()) == (first, warm)


def test_a_source_that_is_gone_or_changed_is_never_used_unasked(evaluate, tiny_plan, checkpoint, tmp_path):
    plan, same = shutil.copytree(tiny_plan(), tmp_path / "plan"), evaluate(tiny_plan())[0]
    tiny.edit_json(plan / "report.json", source=str(model := tmp_path / "model"))
    assert "is gone" in evaluate(plan)[0][1] and evaluate(plan, "--model", checkpoint)[0] == same
    tiny.write_checkpoint(model, weights=tiny.tensors(tiny.LLAMA, seed=1))
    assert "has changed" in evaluate(plan)[0][1]
    other, said = evaluate(plan, "--model", model)
    assert other["kld"] > 10 * same["kld"] and "not the files" in said
    tiny.write_checkpoint(model, {"vocab_size": 300})
    assert "another vocabulary" in evaluate(plan, "--model", model)[0][1]


def test_a_missed_budget_exits_1_and_replaces_nothing(tiny_plan, checkpoint, tmp_path, capsys):
    plan = shutil.copytree(tiny_plan("int8"), tmp_path / "plan")
    before = snapshot(tmp_path)
    assert main(["compile", str(checkpoint), "-o", str(plan), "--quant", "int4", "--max-kld", "0.001"]) == 1
    reached = float(re.search(r"best KLD reached is (\S+),", capsys.readouterr().err)[1])
    assert 0.06 < reached < 0.12 and snapshot(tmp_path) == before
    with pytest.raises(QualityError):
        compile_model(tiny_plan("int4"), plan, max_kld=0.001)
    assert snapshot(tmp_path) == before


def test_a_plan_that_cannot_run_here_is_measured_by_its_graph(evaluate, checkpoint, tiny_plan, tmp_path, capsys):
    foreign, plan = "cpu-arm64" if platform.machine() == "x86_64" else "cpu-avx2", tmp_path / "plan"
    assert main(["compile", str(checkpoint), "-o", str(plan), "--quant", "int4", "--target", foreign]) == 0
    shown, recorded = capsys.readouterr().out, summarize(plan)["quality"]
    assert f"KLD {recorded['kld']:.3g}" in shown and "quantized graph's loss" in shown and recorded["target"] is None
    assert "The likeliest next token is not the model's 1 time in" in shown and "4-bit file" in shown
    assert "kld" not in (plan / "plan.json").read_text()
    assert evaluate(plan)[0]["kld"] == pytest.approx(evaluate(tiny_plan())[0]["kld"], rel=0.05)
