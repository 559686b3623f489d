"""Change logits by a request's `logit_bias` and its repetition, presence and frequency penalties."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.runtime.params import SamplingParams
from precast.runtime.sampling.logits import Logits


@dataclass(frozen=True)
class Bias:
    """A `logit_bias` as arrays, which many samplers can share."""

    tokens: NDArray[np.intp]
    values: Logits

    @classmethod
    def of(cls, params: SamplingParams) -> "Bias | None":
        """Return the parameters' bias, or None if they have none."""
        bias = params.logit_bias
        return cls(np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)) if bias else None


class Penalties:
    """Keeps the tokens that one request has seen, and applies its bias and penalties."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], bias: Bias | None) -> None:
        self._bias = bias
        self._repetition = params.repetition_penalty or 1
        self._presence = params.presence_penalty or 0
        self._frequency = params.frequency_penalty or 0
        self._seen = set(prompt) if self._repetition != 1 else None  # in the prompt or the reply
        self._counts: Counter[int] | None = Counter() if self._presence or self._frequency else None  # in the reply

    @property
    def is_neutral(self) -> bool:
        """Whether it will never change a logit."""
        return self._bias is None and self._seen is None and self._counts is None

    def apply(self, logits: Logits) -> Logits:
        """Return a changed copy of `logits`."""
        logits = logits.copy()
        if self._bias:
            logits[self._bias.tokens] += self._bias.values
        if self._seen:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] *= np.where(logits[seen] > 0, 1 / self._repetition, self._repetition)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= counts * self._frequency + self._presence
        return logits

    def record(self, token: int) -> None:
        """Count a token of the reply."""
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
