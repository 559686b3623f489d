"""The formats that hold GGUF's and NVFP4's values, on each instruction set, against NumPy.

Each instruction set takes the few that differ most for its dot product, or all of them with PRECAST_LARGE_TESTS=1.
"""

import os

import numpy as np
import pytest
import qemu
from single_kernels import Kernels, build_library, fake_quantize_activations, random_weights, runnable

from precast.quantize.formats import FOREIGN_FORMATS
from precast.quantize.weight import Weight
from precast.targets import ops
from precast.targets.cpu import isa
from precast.targets.cpu.target import CpuTarget
from precast.targets.layout.panels import PanelLayout

OUTPUTS, INPUTS = 9 * 32 - 20, 304  # enough panels to be paired; the last panel, span and group are short
MATRICES = {format.name: ops.MatrixOperand("w", format, OUTPUTS, INPUTS) for format in FOREIGN_FORMATS}
CHOSEN = {
    "cpu-avx2": ("q2_k", "q5_k", "q6_k", "iq4_xs"),
    "cpu-avx512": ("nvfp4",),
    "cpu-avx512vnni": ("q3_k",),
    "cpu-arm64": ("iq4_nl",),
    "cpu-portable": ("q4_k",),
}
CASES = [
    pytest.param((instructions, name), id=f"{instructions.name}-{name}")
    for instructions in isa.INSTRUCTION_SETS
    for name in (MATRICES if os.environ.get("PRECAST_LARGE_TESTS") else CHOSEN[instructions.name])
]


@pytest.fixture(scope="module", params=CASES)
def case(request, once):
    instructions, name = request.param
    under_qemu = instructions is isa.ARM64 and isa.ARM64.needs.unmet()
    if under_qemu and not qemu.AVAILABLE:
        pytest.skip("needs qemu-aarch64 and an Arm C library: apt-get install qemu-user libc6-arm64-cross")
    target = CpuTarget(instructions if under_qemu else runnable(instructions))
    matrix = MATRICES[name]
    calls = {
        "multiply": ops.Linear((ops.Rows("y", OUTPUTS),), ops.Rows("x", INPUTS), (matrix,)),
        "embed": ops.Embed((ops.Rows("y", INPUTS),), matrix),
    }
    library = once(f"{name}-{instructions.name}.so", lambda path: build_library(target, calls, path))
    kernels = qemu.ArmKernels(library, once("arm-host", qemu.build_host)) if under_qemu else Kernels(library)
    yield kernels, matrix
    kernels.close()


def multiply(case, rows, weights):
    kernels, matrix = case
    return kernels.call("multiply", [rows, *PanelLayout().pack(matrix, weights)], (len(rows), OUTPUTS))


def test_a_product_matches_numpy_and_is_the_same_alone(case):
    for tokens in (2, 7, 19):
        random = np.random.default_rng(tokens)
        weights = random_weights(case[1], random)
        rows = fake_quantize_activations(random.normal(size=(tokens, INPUTS))).astype(np.float32)
        actual = multiply(case, rows, weights)
        expected = rows @ weights.dequantize().T.astype("f8")
        assert np.linalg.norm(actual - expected) < 2e-6 * np.linalg.norm(expected)
        for token in (0, tokens - 1):
            assert np.array_equal(multiply(case, rows[token : token + 1], weights)[0], actual[token])


def test_the_largest_codes_do_not_overflow(case):
    format = case[1].format
    _, *levels = random_weights(case[1], np.random.default_rng(0)).arrays()
    signs = [1], [-1], [1, 1, -1, -1], [-1, -1, 1, 1], [1, -1]
    rows = np.stack([np.resize(np.float32(pattern), INPUTS) for pattern in signs])
    extremes = [f(format.codebook or format.levels) for f in (min, max)]
    patterns = [extremes[:1], extremes[1:], np.repeat(extremes, 2), extremes]
    codes = np.stack([np.resize(patterns[i % 4], INPUTS) for i in range(OUTPUTS)]).astype(format.code_dtype)
    weights = Weight.of(format, codes, *levels)
    values = weights.dequantize().astype("f8")
    assert (np.abs(multiply(case, rows, weights) - rows @ values.T) < 1e-5 * np.abs(values).sum(axis=1) + 1e-4).all()


def test_an_embedding_is_the_dequantized_row(case):
    kernels, matrix = case
    weights, tokens = random_weights(matrix, np.random.default_rng(0)), np.array([0, 31, 32, OUTPUTS - 1], np.int32)
    actual = kernels.call("embed", [*PanelLayout().pack(matrix, weights), tokens], (4, INPUTS))
    assert np.array_equal(actual, weights.dequantize()[tokens])
