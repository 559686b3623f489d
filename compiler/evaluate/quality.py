"""Compute the figures that compare a plan's logits with the reference's."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from precast.quantize.divergence import SLAB_ROWS, divergence, log_softmax
from precast.runtime.errors import ModelError
from precast.runtime.plan.report import Quality

BANDS = (0, 256, 1024)  # the first position of each range that gets a KLD of its own
MAX_NLL = 700  # its exponential still fits a float


class LogitComparison:
    """Accumulates the comparison a few positions at a time, so that no more logits than those are held."""

    def __init__(self) -> None:
        self._positions: list[int] = []
        self._divergences: list[float] = []
        self._agreements: list[bool] = []
        self._nlls: list[tuple[float, float]] = []  # the plan's and the reference's negative log-likelihoods

    def add(self, tokens: list[int], start: int, expected: NDArray[np.float32], actual: NDArray[np.float32]) -> None:
        """Compare the logits for the positions of `tokens` from `start` on."""
        for logits, owner in ((expected, "model"), (actual, "plan")):
            if not np.isfinite(logits).all():
                raise ModelError(f"The {owner}'s logits are NaN or infinite. Check the model's weights and config.")
        self._positions += range(start, start + len(expected))
        self._agreements += (expected.argmax(axis=-1) == actual.argmax(axis=-1)).tolist()
        for row in range(0, len(expected), SLAB_ROWS):
            log_p = log_softmax(expected[row : row + SLAB_ROWS])
            log_q = log_softmax(actual[row : row + SLAB_ROWS])
            self._divergences += np.maximum(divergence(log_p, log_q), 0).tolist()
            next_tokens = tokens[start + row + 1 :][: len(log_p)]
            self._nlls += [(-log_q[i, token], -log_p[i, token]) for i, token in enumerate(next_tokens)]

    def result(self, text: str, target: str | None, *, reference_is_quantized: bool) -> Quality:
        """Return the figures for all that was added."""
        positions = np.array(self._positions)
        divergences = np.array(self._divergences)
        lowest, highest = positions.min(), positions.max()
        edges = [lowest, *(first for first in BANDS if lowest < first <= highest), highest + 1]
        bands = {f"{a}-{b - 1}": divergences[(a <= positions) & (positions < b)].mean() for a, b in pairwise(edges)}
        perplexity, reference_perplexity = np.exp(np.mean(self._nlls or [(0, 0)], axis=0).clip(max=MAX_NLL)).tolist()
        return Quality(
            kld=float(divergences.mean()),
            kld_p99=float(np.percentile(divergences, 99)),
            kld_by_position={band: float(kld) for band, kld in bands.items()},
            top_token_agreement=float(np.mean(self._agreements)),
            perplexity=perplexity,
            reference_perplexity=reference_perplexity,
            tokens=len(positions),
            text=text,
            target=target,
            reference_is_quantized=reference_is_quantized,
        )
