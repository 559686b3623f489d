"""Plans from earlier releases. The fixtures are never rebuilt."""

from pathlib import Path

import numpy as np
import pytest
from harness import plan_logits
from oracles import divergence

from precast.compiler import compile_model
from precast.targets.catalog import NEEDS

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.skipif(NEEDS["cpu-avx2"].unmet() is not None, reason="the fixture is built for cpu-avx2")
def test_a_plan_of_format_1_runs_and_lowers_again_to_the_same_logits(tmp_path):
    plan, saved = FIXTURES / "plan-format-1", np.load(FIXTURES / "plan-format-1.npz")
    assert np.array_equal(plan_logits(plan, saved["tokens"]), saved["logits"])
    again = compile_model(plan, tmp_path / "again")
    assert divergence(saved["logits"], plan_logits(again, saved["tokens"])).max() < 1e-6
