"""The MoE kernels, against NumPy."""

import numpy as np
import pytest
from single_kernels import MAX_TOKENS, Kernels, build_library, fake_quantize_activations, random_weights

from precast.quantize.formats import FORMATS
from precast.targets import ops
from precast.targets.registry import find_targets

EXPERTS, TOP_K, HIDDEN_SIZE, INTERMEDIATE_SIZE = 7, 3, 40, 96
X, SCORES, ROUTING = ops.Rows("x", HIDDEN_SIZE), ops.Rows("scores", EXPERTS), ops.Rows("routing", EXPERTS)
UP, DOWN = (
    ops.MatrixOperand("up", FORMATS["float32"], EXPERTS * INTERMEDIATE_SIZE, HIDDEN_SIZE),
    ops.MatrixOperand("down", FORMATS["int4-g32"], EXPERTS * 64, INTERMEDIATE_SIZE),
)
OPS = {
    "route": ops.Route((ROUTING,), SCORES, TOP_K, normalized=True),
    "moe": ops.MoE((ops.Rows("y", HIDDEN_SIZE),), X, ROUTING, TOP_K, ops.Apply("Max", (UP, 0.0)), DOWN, DOWN),
}
(TARGET,) = find_targets(["cpu"])


@pytest.fixture(scope="module")
def kernels(once):
    built = Kernels(once("moe.so", lambda path: build_library(TARGET, OPS, path)))
    yield built
    built.close()


def route(kernels, scores):
    return kernels.call("route", [np.array(scores, np.float32)], (len(scores), EXPERTS))


def test_exactly_top_k_experts_win_whatever_the_scores(kernels):
    weights = route(kernels, [[0, 1, 1, 1, 1, -3, 0], [-1, -500, -2, -900, -700, -800, -600], [np.nan] * 7])
    assert [np.flatnonzero(row).tolist() for row in weights] == [[1, 2, 3], [0, 1, 2], [0, 1, 2]]
    assert np.allclose(weights[:2, :4], [[0, 1 / 3, 1 / 3, 1 / 3], [0.7310586, 0, 0.2689414, 0]])


def test_only_routed_experts_count_and_a_token_has_the_same_bits_in_any_batch(kernels):
    random = np.random.default_rng(0)
    x, scores = (random.normal(size=(MAX_TOKENS, width)).astype(np.float32) for width in (HIDDEN_SIZE, EXPERTS))
    scores[:, 1], scores[:, 4] = 3, -9  # all take one expert, and none another
    up, down, routing = random_weights(UP, random), random_weights(DOWN, random), route(kernels, scores)
    hidden = np.maximum(x @ up.codes().T, 0).reshape(MAX_TOKENS, EXPERTS, INTERMEDIATE_SIZE)
    matrices = down.dequantize().reshape(EXPERTS, 64, INTERMEDIATE_SIZE)[:, :HIDDEN_SIZE]
    expected = sum(routing[:, [e]] * (fake_quantize_activations(hidden[:, e]) @ matrices[e].T) for e in range(EXPERTS))
    up.codes()[4 * INTERMEDIATE_SIZE : 5 * INTERMEDIATE_SIZE] = down.scales()[4 * 64 : 5 * 64] = np.nan
    packed = [*TARGET.layout.pack(UP, up), *TARGET.layout.pack(DOWN, down)]

    def moe(rows):
        return kernels.call("moe", [x[rows], routing[rows], *packed], (len(x[rows]), HIDDEN_SIZE))

    together = moe(slice(None))
    assert np.linalg.norm(together - expected) < 1e-3 * np.linalg.norm(expected)
    for rows in (slice(5, 6), slice(3, 12), slice(40, 9, -1)):
        assert moe(rows).tobytes() == together[rows].tobytes()
