"""The rotated formats on each instruction set, against NumPy.

Each instruction set takes the few that differ most for its methods, or all of them with PRECAST_LARGE_TESTS=1.
"""

import os
import re
from contextlib import closing

import numpy as np
import pytest
import qemu
from single_kernels import (
    Kernels,
    aligned,
    build_library,
    fake_quantize_activations,
    random_weights,
    rotated_product,
    runnable,
)

from precast.quantize.formats import FLOAT32, MXFP4, ROTATED_FORMATS, STEP_GROUP
from precast.quantize.rotation import BLOCK, count_blocks, rotate
from precast.quantize.weight import Weight
from precast.targets import ops
from precast.targets.cpu import isa
from precast.targets.cpu.rotated_activations import PIECES
from precast.targets.cpu.target import CpuTarget
from precast.targets.layout.panels import PanelLayout

LARGE = os.environ.get("PRECAST_LARGE_TESTS")
OUTPUTS, INPUTS = 9 * 32 - 20, 300  # enough to be paired and chunked; the last panel, chunk and block are short
BY_BITS = {format.bits: format for format in ROTATED_FORMATS}
CHOSEN = {
    "cpu-avx2": (3, 5, 6, 8),
    "cpu-avx512": (4,),
    "cpu-avx512vnni": (4, 8),
    "cpu-arm64": (6,),
    "cpu-portable": (8,),
}
CASES = [
    pytest.param((instructions, bits), id=f"{instructions.name}-int{bits}")
    for instructions in isa.INSTRUCTION_SETS
    for bits in (BY_BITS if LARGE else CHOSEN[instructions.name])
]
HOST = next(instructions for instructions in isa.INSTRUCTION_SETS if instructions.needs.unmet() is None)


def linear(matrix):
    return ops.Linear((ops.Rows("y", matrix.outputs),), ops.Rows("x", matrix.inputs), (matrix,))


def load(once, name, instructions, calls, threads=(2,)):
    """Return the kernels in a pool of each size, or once under QEMU."""
    under_qemu = instructions is isa.ARM64 and isa.ARM64.needs.unmet()
    if under_qemu and not qemu.AVAILABLE:
        pytest.skip("needs qemu-aarch64 and an Arm C library: apt-get install qemu-user libc6-arm64-cross")
    target = CpuTarget(instructions if under_qemu else runnable(instructions))
    library = once(f"rotated-{name}-{instructions.name}.so", lambda path: build_library(target, calls, path))
    if under_qemu:
        return [qemu.ArmKernels(library, once("arm-host", qemu.build_host))]
    return [Kernels(library, count) for count in threads]


@pytest.fixture(scope="module", params=CASES)
def case(request, once):
    instructions, bits = request.param
    matrix = ops.MatrixOperand("w", BY_BITS[bits], OUTPUTS, INPUTS)
    calls = {"multiply": linear(matrix), "embed": ops.Embed((ops.Rows("y", INPUTS),), matrix)}
    pools = load(once, bits, instructions, calls, threads=(2, 5))  # five have too few panels to go round
    yield pools, matrix
    for kernels in pools:
        kernels.close()


def multiply(pools, matrix, rows, weights):
    """Return the product, which must have the same bits in each pool."""
    inputs = [rows.astype("f4"), *PanelLayout().pack(matrix, weights)]
    first, *others = (kernels.call("multiply", inputs, (len(rows), matrix.outputs)) for kernels in pools)
    assert all(np.array_equal(first, other, equal_nan=True) for other in others)
    return first


def clear_of_ties(tokens, weights, random):
    """Return random rows in which nothing is so near to a tie that float32 might round it the other way."""
    rows = random.normal(size=(2 * tokens + 8, weights.shape[1])).astype("f4")
    rotated = rotate(np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))) * weights.smoothing()[0].astype("f8"))
    codes = rotated * 127 / np.abs(rotated).max(axis=1, keepdims=True)
    return rows[np.abs(codes % 1 - 0.5).min(axis=1) > 2e-4][:tokens]


def extreme_weights(matrix):
    """Return rows of the lowest and highest codes, in patterns that fill each kind of partial sum, with every step."""
    format = matrix.format
    filled = count_blocks(matrix.inputs) * BLOCK
    ends = format.levels
    patterns = [ends[:1], ends[1:], np.repeat(ends, 2), ends]
    codes = np.stack([np.resize(np.int8(patterns[i % 4]), filled) for i in range(matrix.outputs)])
    steps = np.resize(np.int8(format.steps).repeat(4), (matrix.outputs, 1)).repeat(filled // STEP_GROUP, axis=1)
    arrays = np.ones((matrix.outputs, 1), "f4"), *([steps] if format.steps else []), np.ones((1, filled), "f2")
    return Weight.of(format, codes, *arrays, inputs=matrix.inputs)


def extreme_rows(inputs):
    """Return rows whose whole blocks are all 127 or -127 once they are rotated and quantized."""
    signs = [1], [-1], [1, 1, -1, -1], [-1, -1, 1, 1], [1, -1]
    rotated = np.stack([np.resize(np.float32(pattern), inputs // BLOCK * BLOCK) for pattern in signs])
    return np.pad(rotate(rotated), ((0, 0), (0, inputs % BLOCK)))


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("tokens", "scale"), [(2, 1), (3, 2**-20), (7, 1), (9, 2**15), (17, 1), (131, 1)])
def test_a_product_matches_numpy_and_has_the_same_bits_in_any_batch_and_pool(case, tokens, scale):
    random = np.random.default_rng(tokens)
    weights = random_weights(case[1], random)
    rows = clear_of_ties(tokens, weights, random) * scale
    actual = multiply(*case, rows, weights)
    assert error(actual, rotated_product(rows, weights)) < 1e-6
    assert error(actual, rows @ weights.dequantize().T) < 0.012  # what one scale a token loses
    for token in (0, tokens - 1):
        assert np.array_equal(multiply(*case, rows[token : token + 1], weights)[0], actual[token])


def test_the_largest_codes_do_not_overflow(case):
    weights = extreme_weights(case[1])
    rows = extreme_rows(INPUTS)
    for batch in (*np.split(rows, [1, 3]), np.tile(rows, (3, 1))):
        np.testing.assert_allclose(multiply(*case, batch, weights), rotated_product(batch, weights), rtol=1e-6)


def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(case):
    weights = random_weights(case[1], np.random.default_rng(0))
    rows = np.zeros((13, INPUTS), "f4")
    rows[[1, 2, 3], [0, 70, INPUTS - 1]] = np.nan, np.inf, -np.inf
    for batch in (rows[:2], rows[:4], rows):
        result = multiply(*case, batch, weights)
        assert not np.isfinite(result[1:4]).any() and not np.delete(result, np.s_[1:4], axis=0).any()


def test_an_embedding_is_the_dequantized_row(case):
    (kernels, *_), matrix = case
    weights, tokens = random_weights(matrix, np.random.default_rng(0)), np.array([0, 31, 32, OUTPUTS - 1], np.int32)
    actual = kernels.call("embed", [*PanelLayout().pack(matrix, weights), tokens], (4, INPUTS))
    assert np.array_equal(actual, weights.dequantize()[tokens])


@pytest.mark.parametrize(
    ("instructions", "bits"),
    [(x, bits) for x in isa.INSTRUCTION_SETS for bits in (4, 8)] if LARGE else [(isa.AVX512_VNNI, 4)],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_row_that_is_too_long_for_an_int32_is_summed_in_spans(once, instructions, bits):
    matrix = ops.MatrixOperand("w", BY_BITS[bits], 64, 2**17 + 2**12 + 5)
    weights = extreme_weights(matrix)
    rows = np.tile(extreme_rows(matrix.inputs), (2, 1))
    expected = rotated_product(rows, weights)
    assert np.abs(expected).max() * 127 > 2**31
    (kernels,) = load(once, f"long-{bits}", instructions, {"multiply": linear(matrix)})
    with closing(kernels):
        actual = multiply([kernels], matrix, rows, weights)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
        assert np.array_equal(multiply([kernels], matrix, rows[1:2], weights), actual[1:2])


@pytest.mark.parametrize(
    ("instructions", "bits"),
    [(x, bits) for x in (isa.AVX512_VNNI, isa.AVX512) for bits in BY_BITS] if LARGE else [(isa.AVX512, 8)],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_kernel_builds_with_the_real_instructions_of_avx512(tmp_path, instructions, bits):
    calls = {"multiply": linear(ops.MatrixOperand("w", BY_BITS[bits], OUTPUTS, INPUTS))}
    library = build_library(CpuTarget(instructions), calls, tmp_path / "kernels.so")
    opcode = rb"\x50" if instructions is isa.AVX512_VNNI else rb"\x04"  # vpdpbusd or vpmaddubsw, on 512 bits
    assert len(re.findall(rb"\x62[\x02-\xf2].[\x40\x48\x50\x58]" + opcode, library.read_bytes(), re.DOTALL)) >= 64


def test_a_long_lone_row_has_the_same_bits_when_many_threads_share_it(once):
    random = np.random.default_rng(0)
    matrix = ops.MatrixOperand("w", BY_BITS[8], 40, 2**13 + 3 * BLOCK + 5)
    weights = random_weights(matrix, random)
    rows = random.normal(size=(5, matrix.inputs))
    rows[[1, 2], [0, -1]] = 500, np.nan  # the peak is in the first piece, and then in the last
    pools = load(once, "cut", HOST, {"multiply": linear(matrix)}, threads=(2, PIECES))
    with closing(pools[0]), closing(pools[1]):
        together = multiply(pools, matrix, rows, weights)
        alone = np.vstack([multiply(pools, matrix, row[None], weights) for row in rows])
    assert np.array_equal(alone, together, equal_nan=True) and np.isnan(alone[2]).all()
    assert error(alone[:2], rotated_product(rows[:2], weights)) < 1e-3


def test_matrices_of_any_formats_share_a_normalized_input(once):
    random = np.random.default_rng(0)
    formats = FLOAT32, BY_BITS[4], MXFP4, BY_BITS[8]
    matrices = tuple(ops.MatrixOperand(f"w{i}", format, 40, INPUTS) for i, format in enumerate(formats))
    outputs = tuple(ops.Rows(f"y{i}", 40) for i in range(len(formats)))
    op = ops.Linear(outputs, ops.Rows("x", INPUTS), matrices, ops.Norm(ops.Array("scale", (INPUTS,)), 1e-5))
    weights = [random_weights(matrix, random) for matrix in matrices]
    packed = [tensor for pair in zip(matrices, weights, strict=True) for tensor in PanelLayout().pack(*pair)]
    scale = random.uniform(0.5, 2, INPUTS).astype("f4")
    (kernels,) = load(once, "mixed", HOST, {"multiply": op})
    with closing(kernels):
        for tokens in (1, 21):
            rows = random.normal(size=(tokens, INPUTS)).astype("f4") * 9
            results = [aligned(np.zeros((tokens, 40), "f4")) for _ in formats[:-1]]
            results.append(kernels.call("multiply", [rows, *packed, scale, *results], (tokens, 40)))
            normalized = rows / np.sqrt((rows**2).mean(axis=1, keepdims=True)) * scale
            for weight, actual in zip(weights, results, strict=True):
                own = fake_quantize_activations(normalized) if weight.format is MXFP4 else normalized
                expected = rotated_product(own, weight) if weight.format.is_rotated else own @ weight.dequantize().T
                assert error(actual, expected) < 1e-3


def test_each_head_is_multiplied_by_its_own_matrix(once):
    random = np.random.default_rng(0)
    matrix = ops.MatrixOperand("w", BY_BITS[4], 3 * 64, 40)
    weights = random_weights(matrix, random)
    rows = clear_of_ties(3 * 70, weights, random).reshape(70, 3, 40)
    expected = np.hstack([rotated_product(rows[:, i], weights, slice(64 * i, 64 * i + 64)) for i in range(3)])
    (kernels,) = load(
        once, "heads", HOST, {"heads": ops.HeadLinear((ops.Rows("y", 192),), ops.Rows("x", 120), matrix, 3)}
    )
    with closing(kernels):
        together, alone = (
            kernels.call("heads", [x.reshape(-1, 120), *PanelLayout().pack(matrix, weights)], (len(x), 192))
            for x in (rows, rows[69:])
        )
    assert error(together, expected) < 1e-6 and np.array_equal(alone, together[69:])


def test_each_expert_smooths_its_own_input_and_a_token_has_the_same_bits_in_any_batch(once):
    random = np.random.default_rng(0)
    experts, tokens, hidden_size, intermediate_size = 5, 90, 40, 96
    up = ops.MatrixOperand("up", BY_BITS[8], experts * intermediate_size, hidden_size)
    down = ops.MatrixOperand("down", BY_BITS[4], experts * 64, intermediate_size, experts)
    x, routing = ops.Rows("x", hidden_size), ops.Rows("routing", experts)
    op = ops.MoE((ops.Rows("y", hidden_size),), x, routing, 2, ops.Apply("Max", (up, 0.0)), down, down)
    up_weights, down_weights = random_weights(up, random), random_weights(down, random)
    rows = clear_of_ties(tokens, up_weights, random)
    shares = np.zeros((tokens, experts), "f4")
    shares[:, 1] = 0.75  # more than a block of tokens
    shares[np.arange(tokens), random.choice([0, 2, 4], tokens)] = 0.25
    hidden = np.maximum(rotated_product(rows, up_weights), 0).reshape(tokens, experts, intermediate_size)
    expected = sum(
        shares[:, [i]] * rotated_product(hidden[:, i], down_weights, slice(64 * i, 64 * i + hidden_size), i)
        for i in range(experts)
    )
    packed = [*PanelLayout().pack(up, up_weights), *PanelLayout().pack(down, down_weights)]
    (kernels,) = load(once, "moe", HOST, {"moe": op})

    def moe(chosen):
        return kernels.call("moe", [rows[chosen], shares[chosen], *packed], (len(rows[chosen]), hidden_size))

    with closing(kernels):
        together = moe(slice(None))
        assert error(together, expected) < 1e-3
        for chosen in (slice(5, 6), slice(3, 12)):
            assert np.array_equal(moe(chosen), together[chosen])
