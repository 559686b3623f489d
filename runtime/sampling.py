"""Choose a token from a row of logits."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import EngineError
from precast.runtime.nucleus import draw_from_nucleus
from precast.runtime.params import SamplingParams
from precast.runtime.results import TokenLogprob

Logits = NDArray[np.float32]

GREEDY_BELOW = 1e-5
DRAW_BLOCK = 256
TOP_K_GROUP = 32
CONFIDENCE_RANGE = 8  # tokens further below the best, in units of the temperature, hardly add to the total


class Sampler:
    """One request's choices. They depend on its logits and its seed alone, never on the rest of the batch."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._params = params
        self._temperature = 1.0 if params.temperature is None else params.temperature
        self._random: np.random.Generator | None = None
        if self._temperature >= GREEDY_BELOW:
            self._random = np.random.default_rng(None if params.seed is None else int(params.seed) % 2**64)
        self._uniforms: deque[float] = deque()  # one for each of the next tokens, as far as a guess has looked
        self._seen = set(prompt) if params.repetition_penalty not in (None, 1) else None
        self._counts: Counter[int] | None = Counter() if params.presence_penalty or params.frequency_penalty else None

    @property
    def is_plain_greedy(self) -> bool:
        """Whether it always takes the largest raw logit."""
        return self._random is None and self._seen is None and self._counts is None and not self._params.logit_bias

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        """The next token, from among the `allowed`. `logits` is left as it was."""
        logits = self._adjust(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        token = int(logits.argmax())  # a NaN counts as the largest
        require_finite(logits[token])
        if self._random is not None:
            uniform = self._uniforms.popleft() if self._uniforms else self._random.random()
            token = self._draw(logits, logits[token], uniform)
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        return token

    def guess(self, logits: Logits, *, ahead: int) -> tuple[int, float] | None:
        """What another model's logits would give for the token `ahead` of the next, and how likely they make it.

        It draws the random number that `sample` will use there, so the two agree as far as their logits do.
        """
        logits = self._adjust(logits)
        token = int(logits.argmax())
        if not np.isfinite(peak := logits[token]):
            return None
        temperature = 1.0
        if self._random is not None:
            while len(self._uniforms) <= ahead:
                self._uniforms.append(self._random.random())
            token, temperature = self._draw(logits, peak, self._uniforms[ahead]), self._temperature
        total = _weigh(logits[logits >= peak - CONFIDENCE_RANGE * temperature], peak, temperature).sum()
        return token, float(np.exp((logits[token] - peak) / temperature) / total)

    def _adjust(self, logits: Logits) -> Logits:
        params = self._params
        if not (params.logit_bias or self._seen or self._counts):
            return logits
        logits = logits.copy()
        if params.logit_bias:
            logits[list(params.logit_bias)] += np.fromiter(params.logit_bias.values(), np.float32)
        if self._seen and (penalty := params.repetition_penalty):
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= counts * (params.frequency_penalty or 0) + (params.presence_penalty or 0)
        return logits

    def _draw(self, logits: Logits, peak: np.float32, uniform: float) -> int:
        """Weigh as few tokens as the filters allow."""
        top_k, top_p, temperature = self._params.top_k, self._params.top_p, self._temperature
        if top_k and top_k <= (groups := len(logits) // TOP_K_GROUP):
            # The k-th largest of some groups' peaks is at most the k-th largest logit.
            peaks = logits[: groups * TOP_K_GROUP].reshape(TOP_K_GROUP, groups).max(axis=0)
            head = np.flatnonzero(logits >= np.partition(peaks, -top_k)[-top_k])
            return int(head[self._draw_weighted(_weigh(logits[head], peak, temperature), uniform)])
        only_top_p = top_p is not None and top_p < 1 and not top_k and not self._params.min_p
        if (
            only_top_p
            and (token := draw_from_nucleus(logits, float(peak), temperature, top_p or 0, uniform)) is not None
        ):
            return token
        return self._draw_weighted(_weigh(logits, peak, temperature), uniform)

    def _draw_weighted(self, weights: Logits, uniform: float) -> int:
        """`weights` are relative to the best token's, which is 1. Each filter comes down to a least weight."""
        if floor := max(self._least_weight(weights), self._params.min_p or 0):
            kept = np.flatnonzero(weights >= floor)
            return int(kept[_invert(weights[kept], uniform)])
        return _invert(weights, uniform)

    def _least_weight(self, weights: Logits) -> float:
        top_k, top_p, floor = self._params.top_k, self._params.top_p, 0.0
        if top_k and top_k < len(weights):
            floor = float(np.partition(weights, -top_k)[-top_k])
            weights = weights[weights >= floor]
        if top_p is not None and top_p < 1:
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
    peak = logits.max()
    require_finite(peak)
    normalizer = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    alternatives = min(alternatives, len(logits))
    best = np.argpartition(logits, -alternatives)[-alternatives:].tolist() if alternatives else []
    top = {other: float(logits[other]) - normalizer for other in sorted(best, key=lambda i: (-logits[i], i))}
    return TokenLogprob(token_id=token, logprob=float(logits[token]) - normalizer, top=top)


def require_finite(peak: np.floating) -> None:
    """Refuse to go on from a row whose largest logit is not a number."""
    if not np.isfinite(peak):
        raise EngineError(
            "The model produced NaN or infinite logits. Check its weights, and that its keys and values fit float16."
        )
