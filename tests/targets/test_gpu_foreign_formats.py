"""The formats that hold GGUF's and NVFP4's values, on the emulated GPU, against NumPy.

Every kernel decodes them with one function, so an embedding checks each format, and the matmuls take one.
"""

import platform

import emulated
import numpy as np
import pytest
from gpu_kernels import GpuKernels
from single_kernels import MAX_TOKENS, build_library, random_weights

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
    target = emulated.EmulatedTarget("cuda-sm90", "sm_90", emulated.VENDORS["cuda"], folder / "kernels.so")
    scratch = {name: target.scratch(op, MAX_TOKENS) for name, op in OPS.items()}
    loaded = GpuKernels(build_library(target, OPS, folder / "host.so"), emulated.environment(drivers, "sm_90"), scratch)
    yield loaded
    loaded.close()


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
