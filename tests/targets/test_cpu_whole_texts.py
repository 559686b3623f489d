"""An encoder's attention against NumPy, with each instruction set's tiles."""

import os
from contextlib import closing

import numpy as np
import pytest
from single_kernels import Kernels, build_library, runnable

from precast.targets import ops
from precast.targets.cpu import isa
from precast.targets.cpu.target import CpuTarget

SETS = isa.INSTRUCTION_SETS if os.environ.get("PRECAST_LARGE_TESTS") else [isa.AVX512]


def attend_op(heads, kv_heads, head_dim, before, after):
    query, result = (ops.Rows(name, heads * head_dim) for name in "qy")
    key, value = (ops.Rows(name, kv_heads * head_dim) for name in "kv")
    return ops.AttendWhole((result,), query, key, value, head_dim, 0.7, before, after)


OPS = {"whole": attend_op(2, 2, 32, None, None), "causal": attend_op(4, 2, 7, 60, 0)}


def reference(op, *qkv):
    queries, keys, values = (x.reshape(len(x), -1, op.head_dim).astype(np.float64) for x in qkv)
    keys, values = (x.repeat(queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    back = np.subtract.outer(np.arange(len(keys)), np.arange(len(keys)))
    seen = (back <= (len(keys) if op.before is None else op.before)) & (-back <= (len(keys) if op.after is None else 0))
    scores = np.where(seen, np.einsum("qhd,khd->hqk", queries, keys) * op.scale, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), values).reshape(len(keys), -1)


def attend(kernels, name, texts):
    lengths = np.array([len(text[0]) for text in texts], np.int32)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    qkv = list(map(np.concatenate, zip(*texts, strict=True)))
    result = kernels.call(name, [*qkv, positions, lengths.repeat(lengths)], qkv[0].shape)
    return np.split(result, lengths.cumsum()[:-1])


@pytest.mark.parametrize("instructions", SETS, ids=lambda x: x.name)
def test_each_text_matches_numpy_and_has_the_bits_that_it_has_alone(instructions, tmp_path):
    random = np.random.default_rng(0)
    with closing(Kernels(build_library(CpuTarget(runnable(instructions)), OPS, tmp_path / "kernels.so"))) as kernels:
        for name, op in OPS.items():
            texts = [
                [random.normal(size=(length, x.width)).astype(np.float32) for x in (op.query, op.key, op.value)]
                for length in random.permutation([1, 1, 2, 5, 15, 16, 17, 47, 48, 49, 97, 200])
            ]
            texts[3][2][:] = np.nan  # which must reach no other text
            for text, result in zip(texts, attend(kernels, name, texts), strict=True):
                np.testing.assert_allclose(result, reference(op, *text), atol=2e-5)
                assert np.array_equal(result, attend(kernels, name, [text])[0], equal_nan=True)
