"""How far one model's predictions are from another's."""

import numpy as np
from numpy.typing import NDArray

SLAB_ROWS = 8  # widened to float64 at a time


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return log-probabilities in float64: small divergences are differences between nearly equal sums."""
    shifted = logits.astype(np.float64)
    shifted -= logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def divergence(expected: NDArray[np.float64], actual: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return KL(expected ‖ actual) in nats for each row of log-probabilities."""
    rows: NDArray[np.float64] = np.einsum("ij,ij->i", np.exp(expected), expected - actual)
    return rows
