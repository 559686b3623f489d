"""Attention on the emulated GPU, against NumPy, with each vendor's matrix instructions."""

import dataclasses
import platform

import emulated
import numpy as np
import pytest
from gpu_tiles import tile_settings
from large import large_only
from single_kernels import attend_in_steps, attend_op, attention

from precast.targets import ops
from precast.targets.registry import TARGETS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")


def latent_op(heads, head_dim, dtype):
    op = attend_op(heads, 1, head_dim, None, None, dtype)
    return dataclasses.replace(op, value=op.key, cache=dataclasses.replace(op.cache, latent=True))


OPS = {
    "grouped": attend_op(6, 2, 64, None, None, "float16"),
    "odd": attend_op(2, 2, 20, 5.0, 70, "float16"),
    "sliced": attend_op(2, 1, 136, None, 3, "float16"),  # its two slices overlap
    "bytes": attend_op(4, 2, 24, None, 90, "int8"),
    "nibbles": attend_op(3, 1, 40, None, None, "int4"),
    "latent": latent_op(20, 272, "float16"),
    "llama": attend_op(8, 2, 128, None, None, "float16"),
    "wide": attend_op(2, 1, 256, 30.0, None, "float16"),
    "widest": attend_op(2, 1, 512, None, None, "int8"),
    "many": attend_op(71, 1, 16, None, None, "float16"),
    "latent_bytes": latent_op(4, 576, "int8"),
}
CASES = {
    "cuda-sm90": ["grouped", "odd", "sliced", "bytes", "nibbles", "latent"],
    "rocm-gfx942": ["grouped", "latent"],
    "rocm-gfx1100": ["grouped", "latent"],
}


class FarPages:
    """Has a kernel find its pages at the end of a pool so large that their offsets need more than 32 bits."""

    BEFORE = 1 << 27

    def __init__(self, kernels):
        self._kernels = kernels

    def call(self, name, inputs, shape):
        *others, tables = inputs
        return self._kernels.call(name, [*others, tables + self.BEFORE], shape, skipped={len(inputs) - 4: self.BEFORE})


def check_attention(kernels, name, op):
    random = np.random.default_rng(0)
    cache = op.cache
    heads = [x.width // cache.head_dim for x in ops.inputs(op) if isinstance(x, ops.Rows)]
    # Rounding to float16 costs 2e-4: of the weights, of the values, and of scores, which spread more in a wide head.
    rounding = 2e-4 * (2 + op.scale * cache.head_dim**0.5)
    lengths = (150, 1, 17, 2, 33, 3)
    sequences = [[random.normal(size=(n, h, cache.head_dim)).astype("f4") for h in heads] for n in lengths]
    results = attend_in_steps(FarPages(kernels), name, op, sequences, random)
    for (queries, *stored), actual in zip(sequences, results, strict=True):
        expected = attention(queries, stored[0], stored[-1], op.scale, op.softcap, op.window, cache.dtype)
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.mean() < rounding and errors.max() < 2 * rounding, name


@pytest.mark.parametrize("like", CASES)
def test_mixed_steps_on_scattered_pages_of_a_huge_pool_match_numpy(like, gpu_kernels):
    """A sequence is split from 33 keys on, and a step has more items than blocks."""
    named = OPS if emulated.LARGE else {name: OPS[name] for name in CASES[like]}
    with gpu_kernels(like, named, blocks=2, attention_split_pages=2) as kernels:
        for name, op in named.items():
            check_attention(kernels, name, op)


@large_only
@pytest.mark.parametrize("setting", tile_settings(TARGETS["cuda-sm90"]))
def test_each_setting_that_the_gpu_check_sweeps_matches_numpy(gpu_kernels, setting):
    tiles = tile_settings(TARGETS["cuda-sm90"])[setting].tiles
    with gpu_kernels("cuda-sm90", {"swept": OPS["llama"]}, **vars(tiles)) as kernels:
        check_attention(kernels, "swept", OPS["llama"])


def test_a_long_sequence_is_split_even_among_a_prompts_tokens_and_a_short_one_is_not(gpu_kernels):
    op = OPS["grouped"]
    positions = np.array([3999, 20, *range(200)], np.int32)
    starts = np.array([0, 250, *[252] * 200], np.int32)
    queries, keys = (np.zeros((202, x.width), "f4") for x in (op.query, op.key))
    tensors = [queries, keys, keys, np.zeros((265, 2, 2, 1024), "f2"), positions, starts, np.arange(265, dtype="i4")]
    with gpu_kernels("cuda-sm90", {"attend": op}) as kernels:
        *_, places = kernels.scratch_after("attend", tensors, queries.shape)
    splits = places[:202, 1]
    assert splits[0] >= 8 and (splits[1:] == 1).all()
