"""Real embedders, a reranker and a classifier, against sentence-transformers and transformers."""

import os

import encoders
import numpy as np
import pytest

from precast.compiler import compile_model
from precast.runtime import Engine

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(not os.environ.get("PRECAST_LARGE_TESTS"), reason="set PRECAST_LARGE_TESTS to fetch 1.1 GB"),
]
EXPORTED = "Xenova/all-MiniLM-L6-v2"  # it has no sentence-transformers files, so its length is given


@pytest.mark.parametrize(("quant", "least_cosine"), [("none", 0.99999), ("int8", 0.999)])
@pytest.mark.parametrize("model", [*encoders.REAL, EXPORTED])
def test_a_real_model_gives_the_references_rows_in_the_references_order(model, quant, least_cosine, tmp_path):
    expected = np.load(encoders.REFERENCES / "real.npz")[model.rpartition("/")[2]].astype(np.float64)
    plan = compile_model(model, tmp_path, quant=quant, max_context=256 if model == EXPORTED else None, evaluate=False)
    texts = [*encoders.real_texts(), encoders.REAL_QUERY][: len(expected)]
    with Engine(plan) as engine:
        found = encoders.outputs(engine, texts, encoders.REAL_QUERY)
        assert np.array_equal(encoders.outputs(engine, texts[12:8:-1], encoders.REAL_QUERY), found[12:8:-1])
        task = engine.task
    # A reranker's scores are one vector together.
    cosine = encoders.cosines(*(x.T if task == "rerank" else x for x in (found, expected))).min()
    if task == "embed":
        found, expected = (encoders.cosines(x[:-1], x[-1:])[:, None] for x in (found, expected))
    orders = [x.argmax(axis=1) if task == "classify" else np.argsort(-x[:, 0]) for x in (found, expected)]
    print(f"\n{model} {quant}: cosine {cosine:.7f}, scores within {np.abs(found - expected).max():.2g}", *orders)
    assert cosine >= least_cosine
    assert np.array_equal(*orders)
