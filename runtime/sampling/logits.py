"""A row of logits, and what every reader of one shares."""

import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import EngineError

Logits = NDArray[np.float32]


def relative_weights(logits: Logits, peak: np.float32, temperature: float) -> Logits:
    """Return each token's probability over that of the token whose logit is `peak`."""
    weights: Logits = logits - peak
    weights /= np.float32(temperature)
    return np.exp(weights, out=weights)


def not_finite_error() -> EngineError:
    """Return the error for a row whose largest logit is NaN or infinite."""
    return EngineError(
        "The model produced NaN or infinite logits. Check its weights, and that its keys and values fit float16."
    )
