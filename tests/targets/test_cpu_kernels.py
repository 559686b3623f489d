"""Each instruction set's kernels against NumPy. Arm's run under QEMU, and others that this CPU lacks
run with their dot product emulated.
"""

import re

import numpy as np
import pytest
import qemu
from hypothesis import given, settings
from hypothesis import strategies as st
from large import by_default, large_only
from single_kernels import (
    MAX_TOKENS,
    Kernels,
    aligned,
    attend_in_steps,
    attend_op,
    attention,
    build_library,
    fake_quantize_activations,
    random_weights,
    runnable,
)

from precast.quantize import formats
from precast.quantize.weight import Weight
from precast.targets import ops
from precast.targets.cpu import isa
from precast.targets.cpu.target import CpuTarget
from precast.targets.layout.panels import PanelLayout

# The foreign and the rotated formats have test files of their own.
FORMATS = {name: x for name, x in formats.FORMATS.items() if x not in formats.FOREIGN_FORMATS and not x.is_rotated}
MATRICES = {name: ops.MatrixOperand("w", format, 100, 172) for name, format in FORMATS.items()}
WIDE = (
    ops.MatrixOperand("a", FORMATS["int4-g32"], 13 * 32 - 20, 40),
    ops.MatrixOperand("b", FORMATS["int8-g32"], 5 * 32, 40),
)
HEAD_SHAPES = {
    "grouped": (6, 2, 64, None, None, "float16"),
    "odd": (2, 2, 20, 5.0, 270, "float16"),
    "many": (14, 1, 16, None, 3, "float16"),
}
USUAL = isa.AVX512_VNNI, isa.AVX2, isa.ARM64  # the others have cases in the rotated and foreign formats' files
seeds = st.integers(0, 2**32 - 1)


OPS = {
    **{f"mul_{f}": ops.Linear((ops.Rows("y", 100),), ops.Rows("x", 172), (m,)) for f, m in MATRICES.items()},
    **{f"embed_{f}": ops.Embed((ops.Rows("y", 172),), m) for f, m in MATRICES.items()},
    "wide": ops.Linear(tuple(ops.Rows(f"y{m.name}", m.outputs) for m in WIDE), ops.Rows("x", 40), WIDE),
    **{name: attend_op(*shape) for name, shape in HEAD_SHAPES.items()},
    **{f: ops.Map((ops.Rows("y", 100),), ops.Apply(f, (ops.Rows("x", 100),))) for f in ("Sigmoid", "Tanh")},
    **{f: ops.Sinusoid((ops.Rows("y", 67),), f, ops.Array("frequencies", (67,))) for f in ("Cos", "Sin")},
}


@pytest.fixture(
    scope="module", params=by_default(USUAL, isa.INSTRUCTION_SETS), ids=lambda instructions: instructions.name
)
def kernels(request, once):
    under_qemu = request.param is isa.ARM64 and isa.ARM64.needs.unmet()
    if under_qemu and not qemu.AVAILABLE:
        pytest.skip("needs qemu-aarch64 and an Arm C library: apt-get install qemu-user libc6-arm64-cross")
    target = CpuTarget(request.param if under_qemu else runnable(request.param))
    library = once(f"{request.param.name}-on-{target.name}.so", lambda path: build_library(target, OPS, path))
    loaded = qemu.ArmKernels(library, once("arm-host", qemu.build_host)) if under_qemu else Kernels(library)
    yield loaded
    loaded.close()


def multiply(kernels, format, rows, weights):
    return kernels.call(f"mul_{format}", [rows, *PanelLayout().pack(MATRICES[format], weights)], (len(rows), 100))


@given(st.sampled_from(list(MATRICES)), st.integers(1, 70), st.sampled_from([1e-6, 1, 30000]), seeds)
def test_a_product_matches_numpy_and_is_the_same_alone(kernels, format, tokens, scale, seed):
    random = np.random.default_rng(seed)
    weights, rows = random_weights(MATRICES[format], random), random.normal(size=(tokens, 172)) * scale
    rows = (0.1 * rows + 0.9 * fake_quantize_activations(rows)).astype(
        np.float32
    )  # clear of ties, which may round either way
    rows[0, :32] = 0
    actual = multiply(kernels, format, rows, weights)
    expected = (
        fake_quantize_activations(rows) if FORMATS[format].is_integer else rows
    ) @ weights.dequantize().T.astype("f8")
    assert np.linalg.norm(actual - expected) < 2e-6 * np.linalg.norm(expected)
    for token in (0, tokens // 2, tokens - 1):
        assert np.array_equal(multiply(kernels, format, rows[token : token + 1], weights)[0], actual[token])


@pytest.mark.parametrize(
    ("format", "code"), [("int8-g32", np.int8(-128)), ("int8-g32", np.int8(127)), ("int4-g32", np.uint8(15))]
)
def test_the_largest_codes_do_not_saturate(kernels, format, code):
    zeros = [np.zeros((100, 6), np.uint8)] if format == "int4-g32" else []
    weights = Weight.of(FORMATS[format], np.full((100, 172), code), np.ones((100, 6), np.float16), *zeros)
    rows = np.repeat(np.array([[1], [-1], [1], [-1], [-1]], np.float32), 172, axis=1)
    np.testing.assert_allclose(multiply(kernels, format, rows, weights), rows[:, :100] * 172.0 * code, rtol=1e-6)


@pytest.mark.parametrize("code", [-12, 12])
def test_the_largest_codes_of_a_codebook_do_not_saturate(kernels, code):
    format = FORMATS["mxfp4"]
    weights = Weight.of(format, np.full((100, 172), code, np.int8), np.ones((100, 6), format.scale_type.numpy()))
    rows = np.array([[1], [-1], [1], [-1], [-1]], np.float32) * np.resize(np.float32([1, 1, -1, -1]), 172)
    rows[:2] = np.abs(rows[:2]) * [[1], [-1]]
    expected = rows @ weights.dequantize().T
    np.testing.assert_allclose(multiply(kernels, "mxfp4", rows, weights), expected, rtol=1e-6, atol=1e-4)


def test_a_nan_survives_the_quantization_of_activations(kernels):
    rows = np.ones((2, 172), np.float32)
    rows[1, 40] = np.nan
    result = multiply(kernels, "int4-g32", rows, random_weights(MATRICES["int4-g32"], np.random.default_rng(0)))
    assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@pytest.mark.parametrize("format", MATRICES)
def test_an_embedding_is_the_dequantized_row(kernels, format):
    weights, tokens = random_weights(MATRICES[format], np.random.default_rng(0)), np.array([0, 31, 32, 99], np.int32)
    actual = kernels.call(f"embed_{format}", [*PanelLayout().pack(MATRICES[format], weights), tokens], (4, 172))
    assert np.array_equal(actual, weights.dequantize()[tokens])


def test_activations_are_accurate_everywhere(kernels):
    x = np.concatenate([np.linspace(-20, 20, 996), [-1e30, -200, 200, 1e30]]).reshape(10, 100).astype(np.float32)
    np.testing.assert_allclose(kernels.call("Tanh", [x], x.shape), np.tanh(x), atol=3e-7)
    np.testing.assert_allclose(
        kernels.call("Sigmoid", [x], x.shape), np.exp(-np.logaddexp(0, -x.astype("f8"))), 1e-6, 1e-37
    )


@settings(max_examples=15)
@given(
    st.sampled_from(list(HEAD_SHAPES)), st.lists(st.sampled_from([1, 16, 17, 257, 560]), min_size=1, max_size=3), seeds
)
def test_attention_matches_numpy_however_it_is_chunked(kernels, name, lengths, seed):
    random, (heads, kv_heads, head_dim, *options) = np.random.default_rng(seed), HEAD_SHAPES[name]
    sequences = [
        [random.normal(size=(n, h, head_dim)).astype("f4") for h in (heads, kv_heads, kv_heads)] for n in lengths
    ]
    first, second = (attend_in_steps(kernels, name, OPS[name], sequences, random) for _ in range(2))
    for sequence, actual, again in zip(sequences, first, second, strict=True):
        np.testing.assert_allclose(actual, attention(*sequence, 0.3, *options), atol=2e-5)
        assert np.array_equal(actual, again)


@pytest.fixture(scope="module")
def by_threads(once):
    """The matmuls and attention of this CPU, in pools that each get the work cut another way."""
    host = next(instructions for instructions in isa.INSTRUCTION_SETS if instructions.needs.unmet() is None)
    library = once(f"{host.name}-on-{host.name}.so", lambda path: build_library(CpuTarget(host), OPS, path))
    pools = [Kernels(library, threads) for threads in (1, 3, 64)]
    yield pools
    for pool in pools:
        pool.close()


@given(st.sampled_from([1, 2, 3, 4, 7, 12, 13, 64, 65, 129, MAX_TOKENS]), seeds)
def test_a_product_is_the_same_however_it_is_cut_into_tasks(by_threads, tokens, seed):
    random = np.random.default_rng(seed)
    rows, weights = random.normal(size=(tokens, 40)).astype("f4"), [random_weights(m, random) for m in WIDE]
    packed = [tensor for m, w in zip(WIDE, weights, strict=True) for tensor in PanelLayout().pack(m, w)]
    results = []
    for kernels in by_threads:
        first = aligned(np.full((tokens, WIDE[0].outputs), np.nan, "f4"))
        results.append(np.hstack([first, kernels.call("wide", [rows, *packed, first], (tokens, WIDE[1].outputs))]))
    expected = fake_quantize_activations(rows) @ np.vstack([w.dequantize() for w in weights]).T
    assert np.linalg.norm(results[0] - expected) < 1e-3 * np.linalg.norm(expected)
    assert all(np.array_equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("name", ["grouped", "odd"])
def test_attention_is_the_same_however_it_is_cut_into_tasks(by_threads, name):
    random, (heads, kv_heads, head_dim, *_) = np.random.default_rng(0), HEAD_SHAPES[name]
    sequences = [
        [random.normal(size=(n, h, head_dim)).astype("f4") for h in (heads, kv_heads, kv_heads)] for n in (700, 300)
    ]
    whole, *others = (np.vstack(attend_in_steps(kernels, name, OPS[name], sequences, random)) for kernels in by_threads)
    assert all(np.array_equal(whole, other) for other in others)


@pytest.mark.parametrize("spoiled", [41, 42, 43])
def test_an_infinite_value_does_not_reach_the_tokens_before_it(by_threads, spoiled):
    random, (heads, _, head_dim, *_) = np.random.default_rng(0), HEAD_SHAPES["odd"]
    qkv = random.normal(size=(3, 64, heads * head_dim)).astype("f4")
    qkv[2, spoiled] = np.inf
    cache = aligned(np.zeros((4, *PanelLayout().page(OPS["odd"].cache).shape), np.float16))
    paging = [np.arange(64, dtype="i4"), np.zeros(64, "i4"), np.arange(4, dtype="i4")]
    output = by_threads[0].call("odd", [*qkv, cache, *paging], qkv[0].shape)
    assert np.isfinite(output[:spoiled]).all() and not np.isfinite(output[spoiled:]).any()


@pytest.mark.parametrize(
    ("instructions", "encoding"),
    [
        (isa.AVX512_VNNI, rb"\x62[\x02\x12-\xf2].[\x40\x48\x50\x58]\x50"),
        pytest.param(isa.AVX512, rb"\x62[\x02\x12-\xf2].[\x40\x48]\x04", marks=large_only),
        (isa.AVX2, rb"\xc4[\x02-\xe2].\x04"),
    ],
    ids=["vpdpbusd", "wide vpmaddubsw", "vpmaddubsw"],
)
def test_every_kernel_builds_with_the_real_dot_product_instruction(instructions, encoding, once):
    library = once(
        f"{instructions.name}-on-{instructions.name}.so", lambda path: build_library(CpuTarget(instructions), OPS, path)
    )
    assert len(re.findall(encoding, library.read_bytes(), re.DOTALL)) >= 256


@pytest.mark.parametrize("function", ["Cos", "Sin"])
def test_sinusoids_keep_float32s_precision_at_any_position_and_their_bits_in_any_batch(function, kernels):
    positions = np.r_[0, 1, 2**24 - 1, np.geomspace(2, 2**24 - 1, 200)].astype(np.int32)
    frequencies = np.r_[-1, 3, 0, np.geomspace(1, 1e-7, 64)].astype(np.float32)
    angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
    result = kernels.call(function, [frequencies, positions], angles.shape)
    assert np.abs(result - getattr(np, function.lower())(angles)).max() < 6e-8
    assert np.array_equal(kernels.call(function, [frequencies, positions[2:3]], (1, 67)), result[2:3])
