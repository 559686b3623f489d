"""Report log-probabilities, which are those of the model's raw logits."""

import numpy as np

from precast.runtime.results import TokenLogprob
from precast.runtime.sampling.logits import Logits, not_finite_error


def token_logprob(logits: Logits, token: int, alternatives: int) -> TokenLogprob:
    """Return `token`'s log-probability, with those of the likeliest `alternatives`."""
    if not np.isfinite(peak := logits.max()):
        raise not_finite_error()
    normalizer = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    alternatives = min(alternatives, len(logits))
    best = np.argpartition(logits, -alternatives)[-alternatives:].tolist() if alternatives else []
    top = {other: float(logits[other]) - normalizer for other in sorted(best, key=lambda i: (-logits[i], i))}
    return TokenLogprob(token_id=token, logprob=float(logits[token]) - normalizer, top=top)
