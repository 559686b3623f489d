"""Change logits by a request's `logit_bias` and its repetition, presence and frequency penalties."""

import functools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.runtime.params import SamplingParams
from precast.runtime.sampling.logits import Logits
from precast.runtime.sampling.row_sampling import RowSampling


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

    @functools.cached_property
    def pairs(self) -> bytes:
        """The bias as `RowSampling` holds it."""
        return np.stack([self.tokens.astype(np.int32), self.values.view(np.int32)], axis=1).tobytes()


class Penalties:
    """Keeps the tokens that one request has seen, and applies its bias and penalties."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], bias: Bias | None) -> None:
        self._bias = bias
        self._repetition = params.repetition_penalty or 1
        self._presence = params.presence_penalty or 0
        self._frequency = params.frequency_penalty or 0
        self.follows_reply = self._repetition != 1 or bool(self._presence or self._frequency)
        # Only the repetition penalty applies to the prompt's tokens.
        self._places = {token: i for i, token in enumerate(set(prompt) if self._repetition != 1 else ())}
        self._seen = array("i", [word for token in self._places for word in (token, 0)])  # as in `RowSampling`

    @property
    def is_neutral(self) -> bool:
        """Whether it will never change a logit."""
        return self._bias is None and not self.follows_reply

    def apply(self, logits: Logits) -> Logits:
        """Return a changed copy of `logits`."""
        logits = logits.copy()
        if self._bias:
            logits[self._bias.tokens] += self._bias.values
        seen, counts = np.array(self._seen, np.intp).reshape(-1, 2).T
        if self._repetition != 1:
            logits[seen] *= np.where(logits[seen] > 0, 1 / self._repetition, self._repetition)
        if self._presence or self._frequency:
            logits[seen[counts > 0]] -= counts[counts > 0].astype(np.float32) * self._frequency + self._presence
        return logits

    def describe(self, row: RowSampling) -> RowSampling:
        """Return `row` with what a device needs in order to do as `apply` does."""
        return row._replace(
            repetition_penalty=self._repetition,
            presence_penalty=self._presence,
            frequency_penalty=self._frequency,
            bias=self._bias.pairs if self._bias else b"",
            seen=self._seen.tobytes(),
        )

    def record(self, token: int) -> None:
        """Count a token of the reply."""
        if self.follows_reply:
            if token not in self._places:
                self._places[token] = len(self._places)
                self._seen.extend((token, 0))
            self._seen[2 * self._places[token] + 1] += 1
