"""The matmul kernels on the emulated GPU, against NumPy."""

import platform

import emulated
import numpy as np
import pytest
from gpu_kernels import GpuKernels
from single_kernels import MAX_TOKENS, build_library, random_weights

from precast.quantize.formats import ROTATED_FORMATS, ROTATED_INT4
from precast.targets import ops
from precast.targets.layout.panels import PanelLayout

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")

TABLES = {format.name: ops.MatrixOperand("w", format, 100, 150) for format in ROTATED_FORMATS}
UP, DOWN = ops.MatrixOperand("up", ROTATED_INT4, 3 * 96, 40), ops.MatrixOperand("down", ROTATED_INT4, 3 * 64, 96, 3)
OPS = {
    **{f"embed_{name}": ops.Embed((ops.Rows("y", 150),), table) for name, table in TABLES.items()},
    "linear": ops.Linear((ops.Rows("y", 100),), ops.Rows("x", 150), (TABLES["int4"],)),
    "moe": ops.MoE((ops.Rows("y", 40),), ops.Rows("x", 40), ops.Rows("routing", 3), 3, UP, DOWN, DOWN),
}


@pytest.fixture(scope="module")
def kernels(drivers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("matmul")
    target = emulated.EmulatedTarget("cuda-sm90", "sm_90", emulated.VENDORS["cuda"], folder / "kernels.so")
    scratch = {name: target.scratch(op, MAX_TOKENS) for name, op in OPS.items()}
    loaded = GpuKernels(build_library(target, OPS, folder / "host.so"), emulated.environment(drivers, "sm_90"), scratch)
    yield loaded
    loaded.close()


def assert_close(actual, expected, tolerance):
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("format", TABLES)
def test_an_embedding_is_the_dequantized_row(kernels, format):
    weights, tokens = random_weights(TABLES[format], np.random.default_rng(0)), np.array([0, 31, 32, 99], np.int32)
    actual = kernels.call(f"embed_{format}", [*PanelLayout().pack(TABLES[format], weights), tokens], (4, 150))
    assert_close(actual, weights.dequantize()[tokens], 1e-6)


@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_products_and_experts_match_numpy(kernels, tokens):
    random = np.random.default_rng(tokens)
    weights, up, down = (random_weights(matrix, random) for matrix in (TABLES["int4"], UP, DOWN))
    x, routing = random.normal(size=(tokens, 150)).astype("f4"), random.uniform(0.1, 1, (tokens, 3)).astype("f4")
    actual = kernels.call("linear", [x, *PanelLayout().pack(TABLES["int4"], weights)], (tokens, 100))
    assert_close(actual, x @ weights.dequantize().T, 1e-3)
    hidden = (x[:, :40] @ up.dequantize().T).reshape(tokens, 3, 96)
    expected = np.einsum("te,tei,eoi->to", routing, hidden, down.dequantize().reshape(3, 64, 96)[:, :40])
    packed = [*PanelLayout().pack(UP, up), *PanelLayout().pack(DOWN, down)]
    assert_close(kernels.call("moe", [x[:, :40], routing, *packed], (tokens, 40)), expected, 2e-3)
