"""Choose a token from a row of logits."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import EngineError
from precast.runtime.params import SamplingParams
from precast.runtime.results import TokenLogprob

Logits = NDArray[np.float32]
Draw = Callable[[Logits, float, int, float, float, float], int]
"""From logits, temperature, top-k (or 0), top-p, min-p and a uniform number to a token, or to the number of logits if
the largest is not finite."""

GREEDY_BELOW = 1e-5
DRAW_BLOCK = 256
UNIFORMS_AT_ONCE = 32
CONFIDENCE_RANGE = 8  # tokens further below the best, in units of the temperature, hardly add to the total


@dataclass(frozen=True)
class Bias:
    """A `logit_bias` as arrays."""

    tokens: NDArray[np.intp]
    values: Logits

    @classmethod
    def of(cls, params: SamplingParams) -> "Bias | None":
        """Return the parameters' bias, or None if they have none."""
        bias = params.logit_bias
        return cls(np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)) if bias else None


class Sampler:
    """One request's choices. They depend on its logits and its seed alone, never on the rest of the batch."""

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], draw: Draw | None = None, bias: Bias | None = None
    ) -> None:
        """`bias` stands for `params.logit_bias`, so that many samplers can share one."""
        self._params, self._draw, self._bias = params, draw or draw_token, bias or Bias.of(params)
        self._temperature = 1.0 if params.temperature is None else float(params.temperature)
        self._top_k, self._min_p = int(params.top_k or 0), float(params.min_p or 0)
        self._top_p = 1.0 if params.top_p is None else float(params.top_p)
        self._random: np.random.Generator | None = None
        if self._temperature >= GREEDY_BELOW:
            self._random = np.random.default_rng(None if params.seed is None else int(params.seed) % 2**64)
        self._uniforms: deque[float] = deque()  # one for each of the next tokens
        self._seen = set(prompt) if params.repetition_penalty not in (None, 1) else None
        self._counts: Counter[int] | None = Counter() if params.presence_penalty or params.frequency_penalty else None

    @property
    def is_plain_greedy(self) -> bool:
        """Whether it always takes the largest raw logit."""
        return self._random is None and self._seen is None and self._counts is None and self._bias is None

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        """The next token, from among the `allowed`. `logits` is left as it was."""
        logits = self._adjust(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        if (token := self._choose(logits, 0)) is None:
            raise _not_finite()
        if self._uniforms:
            self._uniforms.popleft()
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        return token

    def propose(self, logits: Logits, *, ahead: int) -> tuple[int, float] | None:
        """Return what a draft model's logits give for the token `ahead` of the next, and how likely they make it.

        It draws the random number that `sample` will use there, so the two agree as far as their logits do.
        """
        logits = self._adjust(logits)
        if (token := self._choose(logits, ahead)) is None:
            return None
        peak, temperature = logits[logits.argmax()], self._temperature if self._random else 1.0
        total = _weigh(logits[logits >= peak - CONFIDENCE_RANGE * temperature], peak, temperature).sum()
        return token, math.exp((logits[token] - peak) / temperature) / float(total)

    def _choose(self, logits: Logits, ahead: int) -> int | None:
        if self._random is None:
            token = int(logits.argmax())  # a NaN counts as the largest
            return token if math.isfinite(logits[token]) else None
        if ahead >= len(self._uniforms):
            self._uniforms.extend(self._random.random(ahead + UNIFORMS_AT_ONCE).tolist())
        top_k = self._top_k if self._top_k < len(logits) else 0
        token = self._draw(logits, self._temperature, top_k, self._top_p, self._min_p, self._uniforms[ahead])
        return token if token < len(logits) else None

    def _adjust(self, logits: Logits) -> Logits:
        params = self._params
        if not (self._bias or self._seen or self._counts):
            return logits
        logits = logits.copy()
        if self._bias:
            logits[self._bias.tokens] += self._bias.values
        if self._seen and (penalty := params.repetition_penalty):
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= counts * (params.frequency_penalty or 0) + (params.presence_penalty or 0)
        return logits


def draw_token(logits: Logits, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
    """A `Draw` in NumPy. Weights are relative to the best token's, and each filter comes down to a least weight."""
    if not np.isfinite(peak := logits[logits.argmax()]):
        return len(logits)
    weights = _weigh(logits, peak, temperature)
    if floor := max(_least_weight(weights, top_k, top_p), min_p):
        kept = np.flatnonzero(weights >= floor)
        return int(kept[_invert(weights[kept], uniform)])
    return _invert(weights, uniform)


def _least_weight(weights: Logits, top_k: int, top_p: float) -> float:
    floor = 0.0
    if top_k:
        floor = float(np.partition(weights, -top_k)[-top_k])
        weights = weights[weights >= floor]
    if top_p < 1:
        total = float(weights.sum())
        # All tokens below this weight together hold less than the share that is dropped, so they need no sorting.
        descending = np.sort(weights[weights >= min((1 - top_p) * total / len(weights), 1)])[::-1]
        last = np.searchsorted(descending.cumsum(dtype=np.float64), top_p * total)
        floor = float(descending[min(int(last), len(descending) - 1)])
    return floor


def _weigh(logits: Logits, peak: np.float32, temperature: float) -> Logits:
    weights: Logits = logits - peak
    weights /= np.float32(temperature)
    return np.exp(weights, out=weights)


def _invert(weights: Logits, uniform: float) -> int:
    """The index at which the running sum passes `uniform` of the total, found by block first: cumsum is slow."""
    starts = np.arange(0, len(weights), DRAW_BLOCK)
    ends = np.add.reduceat(weights, starts).cumsum(dtype=np.float64)
    block = int(np.searchsorted(ends, uniform * ends[-1], side="right"))
    before = ends[block - 1] if block else 0.0
    inside = weights[starts[block] : starts[block] + DRAW_BLOCK].cumsum(dtype=np.float64)
    share = min((uniform * ends[-1] - before) / (ends[block] - before), 1 - 1e-12)
    return int(starts[block] + np.searchsorted(inside, share * inside[-1], side="right"))


def token_logprob(logits: Logits, token: int, alternatives: int) -> TokenLogprob:
    """`token`'s log-probability, and those of the likeliest `alternatives`."""
    if not np.isfinite(peak := logits.max()):
        raise _not_finite()
    normalizer = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    alternatives = min(alternatives, len(logits))
    best = np.argpartition(logits, -alternatives)[-alternatives:].tolist() if alternatives else []
    top = {other: float(logits[other]) - normalizer for other in sorted(best, key=lambda i: (-logits[i], i))}
    return TokenLogprob(token_id=token, logprob=float(logits[token]) - normalizer, top=top)


def _not_finite() -> EngineError:
    return EngineError(
        "The model produced NaN or infinite logits. Check its weights, and that its keys and values fit float16."
    )
