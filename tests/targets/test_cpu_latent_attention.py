"""The kernels of latent attention, against NumPy."""

import dataclasses

import numpy as np
import pytest
from single_kernels import (
    Kernels,
    aligned,
    attention,
    build_library,
    fake_quantize_activations,
    random_weights,
    scattered_tables,
)

from precast.quantize.formats import FORMATS
from precast.targets import ops
from precast.targets.cpu import isa
from precast.targets.cpu.target import CpuTarget
from precast.targets.layout.panels import PanelLayout

SHAPES = {"float16": (27, 40), "int8": (5, 48), "int4": (3, 24)}  # heads, and the size of one
MATRIX = ops.MatrixOperand("w", FORMATS["int4-g32"], 3 * 64, 40)
HOST = next(instructions for instructions in isa.INSTRUCTION_SETS if instructions.needs.unmet() is None)


def attend_op(dtype):
    heads, head_dim = SHAPES[dtype]
    query, key = ops.Rows("q", heads * head_dim), ops.Rows("k", head_dim)
    cache = ops.Cache("cache", 1, head_dim, dtype, latent=True)
    return ops.Attend((ops.Rows("y", query.width),), query, key, key, cache, 0.3)


OPS = {dtype: attend_op(dtype) for dtype in SHAPES}
OPS["heads"] = ops.HeadLinear((ops.Rows("y", MATRIX.outputs),), ops.Rows("x", 3 * 40), MATRIX, 3)


@pytest.fixture(scope="module", params=[HOST, isa.AVX512], ids=["host", "wide"])
def pools(request, once):
    """This CPU's kernels, or ones with AVX-512's tiles, in pools that each get the work cut another way."""
    sizes = {name: getattr(request.param, name) for name in ("lanes", "accumulators", "tiles")}
    dots = HOST.dots if request.param is HOST else dict.fromkeys(HOST.dots, isa.PortableDot())
    target = CpuTarget(dataclasses.replace(HOST, dots=dots, **sizes))
    library = once(f"latent-{request.param.name}.so", lambda path: build_library(target, OPS, path))
    loaded = [Kernels(library, threads) for threads in (1, 16)]
    yield loaded
    for pool in loaded:
        pool.close()


def attend_in_chunks(kernels, dtype, queries, keys, random):
    """Feed one sequence in random chunks, to scattered pages that start full of NaN."""
    tables, _ = scattered_tables([len(keys)], random)
    page = PanelLayout().page(OPS[dtype].cache)
    cache = aligned(np.full((len(tables), page.nbytes), 255, np.uint8).view(page.dtype).reshape(-1, *page.shape))
    cuts = np.cumsum(random.choice([1, 1, 5, 21, 70], len(keys)))
    results = []
    for positions in np.split(np.arange(len(keys), dtype=np.int32), cuts[cuts < len(keys)]):
        query, key = (x[positions].reshape(len(positions), -1) for x in (queries, keys))
        inputs = [query, key, cache, positions, np.zeros_like(positions), tables]
        results.append(kernels.call(dtype, inputs, query.shape))
    return np.vstack(results)


@pytest.mark.parametrize("dtype", SHAPES)
def test_attention_matches_numpy_and_has_the_same_bits_however_it_is_cut(pools, dtype):
    random = np.random.default_rng(0)
    heads, head_dim = SHAPES[dtype]
    queries, keys = (random.normal(size=(550, count, head_dim)).astype(np.float32) for count in (heads, 1))
    whole, split = (attend_in_chunks(kernels, dtype, queries, keys, random) for kernels in pools)
    np.testing.assert_allclose(whole, attention(queries, keys, keys, 0.3, None, None, dtype), atol=3e-5)
    assert np.array_equal(whole, split)


def test_each_head_has_its_own_matrix_and_a_token_the_same_bits_in_any_batch(pools):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(70, 3 * 40)).astype(np.float32), random_weights(MATRIX, random)
    rounded = fake_quantize_activations(x.reshape(-1, 40)).reshape(-1, 3, 40)
    expected = np.einsum("thi,hoi->tho", rounded, weight.dequantize().reshape(3, 64, 40)).reshape(70, -1)
    packed = PanelLayout().pack(MATRIX, weight)
    actual = pools[0].call("heads", [x, *packed], expected.shape)
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
    assert np.array_equal(pools[0].call("heads", [x[66:67], *packed], (1, MATRIX.outputs)), actual[66:67])
