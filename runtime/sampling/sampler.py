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
from precast.runtime.sampling.row_sampling import RowSampling

GREEDY_BELOW = 1e-5
UNIFORMS_AT_ONCE = 32
MAX_TOP_K = 1 << 24  # more than any vocabulary, and exact in a device's float32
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

    @property
    def follows_reply(self) -> bool:
        """Whether a choice depends on the tokens chosen before it."""
        return self._penalties is not None and self._penalties.follows_reply

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        """Return the next token, from among the `allowed`. `logits` is left as it was."""
        if self._penalties:
            logits = self._penalties.apply(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        if (token := self._choose(logits, 0)) is None:
            raise not_finite_error()
        self.accept(token)
        return token

    def describe(self, ahead: int, allowed: NDArray[np.bool_] | None, alternatives: int | None) -> RowSampling:
        """Return how a device is to choose the token `ahead` of the next, which must then be passed to `accept`."""
        row = RowSampling(
            temperature=self._temperature if self._random else 0.0,
            top_p=self._top_p,
            min_p=self._min_p,
            uniform=self._uniform(ahead) if self._random else 0.0,
            top_k=min(self._top_k, MAX_TOP_K),
            alternatives=-1 if alternatives is None else alternatives,
            mask=b"" if allowed is None else np.packbits(allowed, bitorder="little").tobytes(),
        )
        return self._penalties.describe(row) if self._penalties else row

    def accept(self, token: int) -> None:
        """Move past the next token."""
        if self._random:
            self._uniform(0)  # a token that was chosen elsewhere has used its number too
            self._uniforms.popleft()
        if self._penalties:
            self._penalties.record(token)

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
        top_k = self._top_k if self._top_k < len(logits) else 0
        token = self._sample_token(logits, self._temperature, top_k, self._top_p, self._min_p, self._uniform(ahead))
        return token if token < len(logits) else None

    def _uniform(self, ahead: int) -> float:
        if self._random and ahead >= len(self._uniforms):
            self._uniforms.extend(self._random.random(ahead + UNIFORMS_AT_ONCE).tolist())
        return self._uniforms[ahead]
