"""The formats that hold GGUF's and NVFP4's values, on the emulated GPU, against NumPy.

An embedding checks each format exactly. `test_gpu_matmul.py` multiplies by each, and here one has a ragged last span.
"""

import platform

import emulated
import numpy as np
import pytest
from single_kernels import random_weights

from precast.quantize.formats import FOREIGN_FORMATS
from precast.targets import ops
from precast.targets.layout.panels import PanelLayout

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")

OUTPUTS, INPUTS = 70, 304
MATRICES = {format.name: ops.MatrixOperand("w", format, OUTPUTS, INPUTS) for format in FOREIGN_FORMATS}
OPS = {
    **{name: ops.Embed((ops.Rows("y", INPUTS),), matrix) for name, matrix in MATRICES.items()},
    "multiply": ops.Linear((ops.Rows("y", OUTPUTS),), ops.Rows("x", INPUTS), (MATRICES["q5_k"],)),
}


@pytest.fixture(scope="module")
def kernels(drivers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    with emulated.single_kernels(drivers, folder, "cuda-sm90", OPS, **emulated.ONE_TILE) as loaded:
        yield loaded


@pytest.mark.parametrize("name", MATRICES)
def test_an_embedding_is_the_dequantized_row(kernels, name):
    weights, tokens = random_weights(MATRICES[name], np.random.default_rng(0)), np.array([0, 31, 32, 69], np.int32)
    actual = kernels.call(name, [*PanelLayout().pack(MATRICES[name], weights), tokens], (4, INPUTS))
    assert np.array_equal(actual, weights.dequantize()[tokens])


@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_a_product_matches_numpy(kernels, tokens):
    random = np.random.default_rng(tokens)
    weights, rows = random_weights(MATRICES["q5_k"], random), random.normal(size=(tokens, INPUTS)).astype("f4")
    actual = kernels.call("multiply", [rows, *PanelLayout().pack(MATRICES["q5_k"], weights)], (tokens, OUTPUTS))
    expected = rows @ weights.dequantize().T
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
