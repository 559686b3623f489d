"""Plans from earlier releases. Each fixture is what its release wrote, and is never rebuilt."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import plan_logits, precast, snapshot
from serving import Server

from precast.compiler import compile_model
from precast.runtime.plan.folder import Plan
from precast.targets.catalog import NEEDS

FIXTURES = Path(__file__).parents[2] / "fixtures"

pytestmark = pytest.mark.skipif(NEEDS["cpu-avx2"].unmet() is not None, reason="the fixture is built for cpu-avx2")


@pytest.fixture
def plan(tmp_path):
    copy = shutil.copytree(FIXTURES / "plan-format-1", tmp_path / "plan")
    yield copy
    assert snapshot(copy) == snapshot(FIXTURES / "plan-format-1")


def test_a_plan_of_format_1_runs_and_lowers_again_to_the_same_logits(plan, tmp_path):
    saved = np.load(FIXTURES / "plan-format-1.npz")
    assert np.array_equal(plan_logits(plan, saved["tokens"]), saved["logits"])
    again = compile_model(plan, tmp_path / "again")
    assert np.array_equal(plan_logits(again, saved["tokens"]), saved["logits"])
    old, new = Plan(plan).manifest, Plan(again).manifest
    assert (old.format, new.format) == (1, 2)
    for name in ("task", "inputs", "outputs", "state", "vocab_size", "max_context"):
        assert getattr(old, name) == getattr(new, name)


def test_the_commands_open_a_plan_of_format_1_as_it_is(plan, tmp_path):
    summary = json.loads(precast("inspect", plan, "--json").stdout)
    assert (summary["format"], summary["name"], summary["quality"]["tokens"]) == (1, "tiny", 1024)
    assert precast("run", plan, "-p", "hi", "--max-tokens", 4).returncode == 0
    assert precast("package", plan, "-o", tmp_path / "package").returncode == 0
    with Server(tmp_path / "package/plan") as server:
        assert server.complete(temperature=1).usage.completion_tokens == 12
