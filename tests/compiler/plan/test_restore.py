import shutil

import numpy as np
import pytest
import tiny
from harness import OTHER_TARGET, plan_logits, snapshot
from large import large_only
from oracles import divergence

from precast.compiler import compile_model
from precast.runtime import OptionError
from precast.runtime.plan.summary import summarize


@pytest.mark.parametrize("quant", ["none", "int4", "fp8"])
def test_a_plan_lowered_again_is_the_same_plan(quant, tiny_plan, tmp_path):
    assert snapshot(compile_model(tiny_plan(quant), tmp_path / "again")) == snapshot(tiny_plan(quant))


@pytest.mark.parametrize(
    ("quant", "target"),
    [("int4", OTHER_TARGET), ("none", "cpu-portable"), pytest.param("int8", "cpu-portable", marks=large_only)],
)
def test_a_target_is_added_in_place(quant, target, tiny_plan, tmp_path):
    plan = shutil.copytree(tiny_plan(quant), tmp_path / "plan")
    before = plan_logits(plan, tiny.TOKENS)
    assert compile_model(plan, targets=[target]) == plan
    assert np.array_equal(plan_logits(plan, tiny.TOKENS), before) and len(list(plan.glob("weights/*"))) == 1
    assert divergence(before, plan_logits(plan, tiny.TOKENS, target=target)).mean() < 1e-3
    with pytest.raises(OptionError, match="compile from the model"):
        compile_model(plan, quant="int3")


def test_an_int8_cache_is_smaller_and_close(tiny_plan, tmp_path):
    wide, narrow = tiny_plan("none"), compile_model(tiny_plan("none"), tmp_path / "plan", kv_dtype="int8")
    assert 1e-6 < divergence(plan_logits(wide, tiny.TOKENS), plan_logits(narrow, tiny.TOKENS)).mean() < 1e-3
    assert summarize(narrow)["kv_bytes_per_token"] < 0.65 * summarize(wide)["kv_bytes_per_token"]
