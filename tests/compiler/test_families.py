"""Each family against transformers. The cases are in `tests/support/families.py`."""

import json

import families
import onnx
import pytest
import tiny
from families import FAMILIES, POSITIONS
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model


def graph_error(folder, family):
    graph = export_model(folder, folder.with_name("onnx"))
    return divergence(families.reference(family)["logits"], onnx_logits(graph, tiny.TOKENS)[POSITIONS]).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_matches_transformers_in_both_spellings_and_needs_each_feature_to(family, tmp_path):
    folder = families.write_checkpoint(tmp_path / "model", family)
    assert graph_error(folder, family) < 1e-5
    onnx.checker.check_model(tmp_path / "onnx/model.onnx", full_check=True)
    for change in families.features(family):
        (folder / "config.json").write_text(json.dumps(families.config(family) | change))
        assert graph_error(folder, family) > 1e-3, change
    (folder / "config.json").write_bytes(families.reference(family)["config"].item())
    assert graph_error(folder, family) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plan_matches_transformers(family, tmp_path):
    folder = families.write_checkpoint(tmp_path / "model", family)
    plan = compile_model(folder, tmp_path / "plan", quant="none", evaluate=False)
    assert divergence(families.reference(family)["logits"], plan_logits(plan, tiny.TOKENS)[POSITIONS]).max() < 1e-4
    assert "no part of" not in (plan / "report.json").read_text()
