"""The kernels of a mixture of experts, against NumPy."""

import numpy as np
import pytest
from single_kernels import MAX_TOKENS, Kernels, build_library, random_weights, round_activations

from precast.quantize.formats import FORMATS
from precast.targets import ops
from precast.targets.registry import find_targets

EXPERTS, CHOSEN, WIDTH, INNER = 7, 3, 40, 96
X, SCORES, ROUTING = ops.Rows("x", WIDTH), ops.Rows("scores", EXPERTS), ops.Rows("routing", EXPERTS)
UP, DOWN = (
    ops.MatrixOperand("up", FORMATS["float32"], EXPERTS * INNER, WIDTH),
    ops.MatrixOperand("down", FORMATS["int4"], EXPERTS * 64, INNER),
)
OPS = {
    "route": ops.Route((ROUTING,), SCORES, CHOSEN, normalized=True),
    "mix": ops.Experts((ops.Rows("y", WIDTH),), X, ROUTING, CHOSEN, ops.Apply("Max", (UP, 0.0)), DOWN, DOWN),
}
(TARGET,) = find_targets(["cpu"])


@pytest.fixture(scope="module")
def kernels(once):
    built = Kernels(once("experts.so", lambda path: build_library(TARGET, OPS, path)))
    yield built
    built.close()


def route(kernels, scores):
    return kernels.call("route", [np.array(scores, np.float32)], (len(scores), EXPERTS))


def test_exactly_the_chosen_number_win_whatever_the_scores(kernels):
    weights = route(kernels, [[0, 1, 1, 1, 1, -3, 0], [-1, -500, -2, -900, -700, -800, -600], [np.nan] * 7])
    assert [np.flatnonzero(row).tolist() for row in weights] == [[1, 2, 3], [0, 1, 2], [0, 1, 2]]
    assert np.allclose(weights[:2, :4], [[0, 1 / 3, 1 / 3, 1 / 3], [0.7310586, 0, 0.2689414, 0]])


def test_only_chosen_experts_count_and_a_token_has_the_same_bits_in_any_batch(kernels):
    random = np.random.default_rng(0)
    x, scores = (random.normal(size=(MAX_TOKENS, width)).astype(np.float32) for width in (WIDTH, EXPERTS))
    scores[:, 1], scores[:, 4] = 3, -9  # all take one expert, and none another
    up, down, routing = random_weights(UP, random), random_weights(DOWN, random), route(kernels, scores)
    hidden = np.maximum(x @ up.codes().T, 0).reshape(MAX_TOKENS, EXPERTS, INNER)
    matrices = down.dequantize().reshape(EXPERTS, 64, INNER)[:, :WIDTH]
    expected = sum(routing[:, [e]] * (round_activations(hidden[:, e]) @ matrices[e].T) for e in range(EXPERTS))
    up.codes()[4 * INNER : 5 * INNER] = down.scales()[4 * 64 : 5 * 64] = np.nan
    packed = [*TARGET.layout.pack(UP, up), *TARGET.layout.pack(DOWN, down)]

    def mix(rows):
        return kernels.call("mix", [x[rows], routing[rows], *packed], (len(x[rows]), WIDTH))

    together = mix(slice(None))
    assert np.linalg.norm(together - expected) < 1e-3 * np.linalg.norm(expected)
    for rows in (slice(5, 6), slice(3, 12), slice(40, 9, -1)):
        assert mix(rows).tobytes() == together[rows].tobytes()
