"""Attention over each quantized KV cache, against NumPy, on this CPU, on the other instruction sets and on a GPU."""

import dataclasses
import platform
import re

import numpy as np
import pytest
import qemu
from large import LARGE, by_default, large_only
from single_kernels import Kernels, attend_in_steps, attend_op, attention, build_library, runnable

from precast.targets.cpu import isa
from precast.targets.cpu.target import CpuTarget

HOST = next(instructions for instructions in isa.INSTRUCTION_SETS if instructions.needs.unmet() is None)
SHAPES = {  # heads, KV heads, head size, soft cap, window, type
    "k16v8": (6, 2, 40, None, None, "k16v8"),
    "capped": (7, 1, 16, 5.0, 1100, "k16v8"),
    "int8": (4, 2, 24, None, 300, "int8"),
    "int4": (2, 2, 56, None, 70, "int4"),
}
OPS = {name: attend_op(*shape) for name, shape in SHAPES.items()}
BYTE_WEIGHTS = 8e-3  # the relative error that rounding the softmax's weights may leave in a whole result


def build(instructions, names, path):
    return build_library(CpuTarget(instructions), {name: OPS[name] for name in names}, path)


@pytest.fixture(scope="module")
def library(once):
    return once("quantized-caches.so", lambda path: build(HOST, OPS, path))


@pytest.fixture(scope="module")
def pools(library):
    """This CPU's kernels, in pools that each get the work cut another way."""
    loaded = [Kernels(library, threads) for threads in (1, 3, 64)]
    yield loaded
    for pool in loaded:
        pool.close()


def random_sequence(name, length, random):
    heads, kv_heads, head_dim, *_ = SHAPES[name]
    return [random.normal(size=(length, count, head_dim)).astype("f4") for count in (heads, kv_heads, kv_heads)]


def attend(kernels, name, sequence):
    return attend_in_steps(kernels, name, OPS[name], [sequence], np.random.default_rng(0))[0]


def error(actual, expected, axis=None):
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


@pytest.mark.parametrize("name", SHAPES)
def test_it_matches_numpy_and_has_the_same_bits_however_it_is_cut(pools, name):
    random = np.random.default_rng(0)
    longest = 1400 if SHAPES[name][-1] == "k16v8" else 600  # past the change of block size, and then the window
    sequences = [random_sequence(name, length, random) for length in (longest, 1, 17, 257)]
    whole, *others = (attend_in_steps(kernels, name, OPS[name], sequences, random) for kernels in pools)
    for i, sequence in enumerate(sequences):
        errors = error(whole[i], attention(*sequence, 0.3, *SHAPES[name][3:]), axis=1)
        assert errors.mean() < BYTE_WEIGHTS and errors.max() < 3 * BYTE_WEIGHTS
        assert all(np.array_equal(whole[i], other[i]) for other in others)


@pytest.mark.parametrize(("name", "bound"), [("k16v8", 0.015), ("int4", 0.1)])
def test_an_offset_that_all_keys_and_values_share_costs_little(pools, name, bound):
    """Qwen's biases make a few features of every key hundreds of times the others."""
    random = np.random.default_rng(0)
    queries, keys, values = sequence = random_sequence(name, 200, random)
    keys[..., [3, 11]] += [400, -250] if name == "k16v8" else [8, -5]
    values[..., 5] += 8
    exact = attention(queries, keys - keys[0], values, 0.3, *SHAPES[name][3:5], "float32")
    assert error(attend(pools[0], name, sequence), exact) < bound


@pytest.mark.parametrize("name", ["k16v8", "int8", "int4"])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_no_sum_overflows_when_every_product_is_the_largest(pools, name, size):
    queries, keys, values = sequence = [np.ones_like(x) for x in random_sequence(name, 1300, np.random.default_rng(0))]
    if name != "int8":  # a rotation spreads one feature evenly over a run of 16 or more
        values[..., np.arange(values.shape[-1]) % 16 > 0] = 0
    keys[:3] = -1  # a score that wrapped around would put these first
    values[:3] *= -1
    queries *= 10
    values *= size
    expected = np.broadcast_to(values[-1, 0], queries[3:].shape).reshape(1297, -1)
    assert error(attend(pools[0], name, sequence)[3:].astype("f8"), expected.astype("f8"), axis=1).max() < 0.05


@pytest.mark.parametrize("name", ["k16v8", "int8", "int4"])
@pytest.mark.parametrize(("part", "spoiled", "poison"), [(1, 32, np.inf), (1, 43, np.nan), (2, 41, -np.inf)])
def test_a_number_that_is_not_finite_spoils_the_tokens_that_see_it_and_none_before(pools, name, part, spoiled, poison):
    sequence = random_sequence(name, 64, np.random.default_rng(0))
    sequence[part][spoiled, :, 7] = poison
    output = attend(pools[0], name, sequence)
    assert np.isfinite(output[:spoiled]).all() and not np.isfinite(output[spoiled:]).any()


@pytest.mark.parametrize(
    ("instructions", "names"),
    [
        pytest.param(isa.AVX512, by_default(["k16v8"], ["k16v8", "int4"]), id="wide"),
        pytest.param(isa.ARM64, by_default(["k16v8", "int8"], ["k16v8", "int8", "int4"]), id="arm"),
        pytest.param(isa.PORTABLE, ["k16v8"], id="portable"),
    ],
)
def test_other_instruction_sets_give_the_same_result(pools, instructions, names, once, tmp_path):
    under_qemu = instructions is isa.ARM64 and isa.ARM64.needs.unmet()
    if under_qemu and not qemu.AVAILABLE:
        pytest.skip("needs qemu-aarch64 and an Arm C library: apt-get install qemu-user libc6-arm64-cross")
    library = build(instructions if under_qemu else runnable(instructions), names, tmp_path / "kernels.so")
    kernels = qemu.ArmKernels(library, once("arm-host", qemu.build_host)) if under_qemu else Kernels(library)
    for name in names:
        sequence = random_sequence(name, 200, np.random.default_rng(0))
        assert error(attend(kernels, name, sequence), attend(pools[0], name, sequence)) < 3e-4
    kernels.close()


def test_avx512_builds_with_its_own_products(request, tmp_path):
    if HOST is isa.AVX512_VNNI and not LARGE:
        code = request.getfixturevalue("library").read_bytes()
    else:
        code = build(isa.AVX512_VNNI, ["int4"], tmp_path / "kernels.so").read_bytes()
    for wide_instruction in (rb"\x62[\x02\x12-\xf2].[\x40\x48]\x04", rb"\x62[\x02\x12-\xf2].[\x40\x48]\x00"):
        assert re.search(wide_instruction, code, re.DOTALL)  # vpmaddubsw and vpshufb


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")
@pytest.mark.parametrize("name", ["own", pytest.param("latent", marks=large_only)])
def test_a_gpu_stores_and_reads_an_int4_cache(name, gpu_kernels):
    own = OPS["int4"]
    latent = attend_op(3, 1, 72, None, None, "int4")
    latent = dataclasses.replace(latent, value=latent.key, cache=dataclasses.replace(latent.cache, latent=True))
    op = {"own": own, "latent": latent}[name]
    random = np.random.default_rng(0)
    counts = (op.gqa_ratio * op.cache.heads, op.cache.heads, op.cache.heads)[: 2 if op.cache.latent else 3]
    sequence = [random.normal(size=(90, count, op.cache.head_dim)).astype("f4") for count in counts]
    with gpu_kernels("cuda-sm90", {name: op}) as kernels:
        (actual,) = attend_in_steps(kernels, name, op, [sequence], random)
    assert error(actual, attention(*sequence[:2], sequence[-1], 0.3, None, op.window, "int4")) < 3e-3
