import json
import re

import pytest

from precast.cli.main import main
from precast.compiler import QualityError, compile_model
from precast.compiler.evaluate.texts import Text
from precast.compiler.evaluate.trials import TrialPlans
from precast.runtime.plan.summary import summarize


def test_auto_keeps_the_mix_that_it_measured(checkpoint, tiny_plan, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("precast.compiler.quantization.choose.TRIALS", 2)
    plan = tmp_path / "plan"
    assert main(["compile", str(checkpoint), "-o", str(plan), "--quant", "auto", "--max-kld", "0.02"]) == 0
    summary, shown = summarize(plan), capsys.readouterr().out
    assert len(summary["formats"]) > 1 and "model.layers.*.mlp.up_proj.weight: int" in shown
    assert summary["quality"]["kld"] <= 0.02 and summary["weight_bytes"] < summarize(tiny_plan("int8"))["weight_bytes"]
    assert main(["eval", str(plan), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == summary["quality"]
    assert summary["quality"]["tokens"] > len(Text.builtin().content) and "not comparable" in shown


def test_a_size_is_filled_without_a_trial_plan(checkpoint, tiny_plan, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(TrialPlans, "kld")
    monkeypatch.delattr(TrialPlans, "sampling_plan")
    most = 1.2 * summarize(tiny_plan())["weight_bytes"]
    arguments = ["compile", str(checkpoint), "-o", str(tmp_path / "plan"), "--quant", "auto", "--no-eval"]
    assert main([*arguments, "--max-size-mib", str(most / 2**20)]) == 0
    summary = summarize(tmp_path / "plan")
    assert 0.97 * most < summary["weight_bytes"] <= most and len(summary["formats"]) > 1
    assert summary["options"]["max_size_mib"] == most / 2**20  # so a new limit makes the plan stale


def test_a_size_that_no_mix_meets_is_refused_before_any_work(checkpoint, tiny_plan, tmp_path, monkeypatch):
    int4 = summarize(tiny_plan())["weight_bytes"] / 2**20
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(QualityError, match=r"over --max-size-mib 0\.01") as refusal:
        compile_model(checkpoint, tmp_path / "plan", quant="auto", max_size_mib=0.01, max_kld=1, calibrate=True)
    assert 0.6 * int4 < float(re.search(r"at least (\S+) MiB", str(refusal.value))[1]) < int4
    assert not list(tmp_path.iterdir())
