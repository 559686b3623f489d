"""The figures that compare a plan's logits with the reference's, and the gate on them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from precast.quantize.divergence import SLAB_ROWS, divergence, log_softmax
from precast.runtime.errors import ModelError, PrecastError

BANDS = (0, 256, 1024)  # the first position of each


class QualityError(PrecastError):
    """A plan misses its limit on loss or on size, so it was not written."""


@dataclass(frozen=True)
class Quality:
    """As `report.json` and `precast eval --json` give it. Divergences are in nats."""

    kld: float
    kld_p99: float
    kld_by_position: dict[str, float]
    top_token_agreement: float
    perplexity: float
    reference_perplexity: float
    tokens: int
    text: str
    target: str | None  # None if no target runs here, so that the quantized graph stood in for the plan
    reference_is_quantized: bool


class Tally:
    """Adds up the comparison, a few positions at a time."""

    def __init__(self) -> None:
        self._positions: list[int] = []
        self._divergences: list[float] = []
        self._agreements: list[bool] = []
        self._surprises: list[tuple[float, float]] = []  # at the token that did come next: the plan's, the reference's

    def add(self, tokens: list[int], start: int, expected: NDArray[np.float32], actual: NDArray[np.float32]) -> None:
        """Logits for the positions of `tokens` from `start` on."""
        for logits, owner in ((expected, "model"), (actual, "plan")):
            if not np.isfinite(logits).all():
                raise ModelError(f"The {owner}'s logits are NaN or infinite. Check the model's weights and config.")
        self._positions += range(start, start + len(expected))
        self._agreements += (expected.argmax(axis=-1) == actual.argmax(axis=-1)).tolist()
        for row in range(0, len(expected), SLAB_ROWS):
            p, q = log_softmax(expected[row : row + SLAB_ROWS]), log_softmax(actual[row : row + SLAB_ROWS])
            self._divergences += np.maximum(divergence(p, q), 0).tolist()
            following = tokens[start + row + 1 :][: len(p)]
            self._surprises += [(-q[i, token], -p[i, token]) for i, token in enumerate(following)]

    def result(self, text: str, target: str | None, *, reference_is_quantized: bool) -> Quality:
        positions, divergences = np.array(self._positions), np.array(self._divergences)
        edges = [*(first for first in BANDS if first <= positions.max()), positions.max() + 1]
        bands = {f"{a}-{b - 1}": divergences[(a <= positions) & (positions < b)].mean() for a, b in pairwise(edges)}
        perplexity, reference_perplexity = np.exp(np.mean(self._surprises, axis=0).clip(max=700)).tolist()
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


def require_within(quality: Quality | None, max_kld: float | None, remedy: str) -> None:
    """The gate."""
    if quality and max_kld is not None and quality.kld > max_kld:
        raise QualityError(
            f"The best KLD reached is {quality.kld:.3g}, over --max-kld {max_kld:g}, so nothing was replaced. {remedy}."
        )
