"""The reference gives ONNX Runtime's logits, although it runs experts, tables and large matrices in parts."""

import families
import numpy as np
import pytest
import tiny
from oracles import divergence, onnx_logits

from precast.compiler import export_model
from precast.compiler.evaluate import runners
from precast.compiler.evaluate.reference import GraphLogits
from precast.compiler.graph.onnx_file import load_onnx
from precast.compiler.progress import Progress
from precast.compiler.source.folder import ModelFolder
from precast.quantize.session import Session

SEQUENCES = [tiny.TOKENS[:40], tiny.TOKENS[50:53]]


@pytest.mark.parametrize(
    ("family", "quant", "blocks", "top_k"),
    [
        ("granitemoe", "int4", 2, 2),
        ("gpt_oss", "none", 2, 2),
        ("deepseek_v3", "int8", 2, 3),
        ("qwen3_next", "none", 1, 3),
    ],
)
def test_each_token_meets_only_its_own_experts(family, quant, blocks, top_k, tmp_path, monkeypatch):
    path = export_model(families.write_checkpoint(tmp_path / "model", family), tmp_path / "onnx", quant=quant)
    monkeypatch.setattr(runners, "LARGE_WEIGHTS", 18000)  # the head
    monkeypatch.setattr(runners, "SLAB_WEIGHTS", 5000)
    fed, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda session, feeds: fed.append(feeds) or run(session, feeds))
    graph = load_onnx(ModelFolder(path.parent), path.name).graph
    slabs = GraphLogits(graph, SEQUENCES, "", Progress(visible=False)).slabs()
    actual = np.concatenate([rows for *_, rows in slabs])
    assert divergence(np.concatenate([onnx_logits(path, x) for x in SEQUENCES]), actual).max() < 1e-8
    assert sum(len(feeds.get("expert/weights", ())) for feeds in fed) == blocks * top_k * len(actual)
    assert sum("slab" in feeds for feeds in fed) >= 4 * len(SEQUENCES)
