"""Choose one request's tokens from its rows of logits."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from precast.runtime.params import SamplingParams
from precast.runtime.sampling import categorical
from precast.runtime.sampling.logits import Logits, not_finite_error, relative_weights
from precast.runtime.sampling.penalties import Bias, Penalties

GREEDY_BELOW = 1e-5
UNIFORMS_AT_ONCE = 32
CONFIDENCE_RANGE = 8  # tokens further below the best, in units of the temperature, hardly add to the total


class Sampler:
    """Chooses a request's tokens from its logits and its seed alone, never from the rest of the batch."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        kernel: categorical.SampleToken | None = None,
        bias: Bias | None = None,
    ) -> None:
        """Sample with `kernel`, or else in NumPy. `bias` stands for `params.logit_bias`, so that it can be shared."""
        self._sample_token = kernel or categorical.sample_token
        self._temperature = 1.0 if params.temperature is None else float(params.temperature)
        self._top_k = int(params.top_k or 0)
        self._top_p = 1.0 if params.top_p is None else float(params.top_p)
        self._min_p = float(params.min_p or 0)
        seed = None if params.seed is None else int(params.seed) % 2**64
        self._random = np.random.default_rng(seed) if self._temperature >= GREEDY_BELOW else None
        self._uniforms: deque[float] = deque()  # one for each of the next tokens
        penalties = Penalties(params, prompt, bias or Bias.of(params))
        self._penalties = None if penalties.is_neutral else penalties

    @property
    def is_plain_greedy(self) -> bool:
        """Whether it always takes the largest raw logit."""
        return self._random is None and self._penalties is None

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        """Return the next token, from among the `allowed`. `logits` is left as it was."""
        if self._penalties:
            logits = self._penalties.apply(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        if (token := self._choose(logits, 0)) is None:
            raise not_finite_error()
        if self._uniforms:
            self._uniforms.popleft()
        if self._penalties:
            self._penalties.record(token)
        return token

    def propose(self, logits: Logits, *, ahead: int) -> tuple[int, float] | None:
        """Return what a draft model's logits give for the token `ahead` of the next, and how likely they make it.

        It uses the random number that `sample` will use there, so the two agree as far as their logits do.
        """
        if self._penalties:
            logits = self._penalties.apply(logits)
        if (token := self._choose(logits, ahead)) is None:
            return None
        peak = logits[logits.argmax()]
        temperature = self._temperature if self._random else 1.0
        total = relative_weights(logits[logits >= peak - CONFIDENCE_RANGE * temperature], peak, temperature).sum()
        return token, math.exp((logits[token] - peak) / temperature) / float(total)

    def _choose(self, logits: Logits, ahead: int) -> int | None:
        if self._random is None:
            token = int(logits.argmax())  # a NaN counts as the largest
            return token if math.isfinite(logits[token]) else None
        if ahead >= len(self._uniforms):
            self._uniforms.extend(self._random.random(ahead + UNIFORMS_AT_ONCE).tolist())
        top_k = self._top_k if self._top_k < len(logits) else 0
        token = self._sample_token(logits, self._temperature, top_k, self._top_p, self._min_p, self._uniforms[ahead])
        return token if token < len(logits) else None
