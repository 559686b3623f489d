"""What the readers of quantized checkpoints share."""

import math
from collections.abc import Callable

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.quantize.weight import Weight

Scheme = Callable[[Checkpoint, str, int, int], Weight | None]
"""A function from a module's name, outputs and inputs to its quantized weight, or to None if it was left in float."""


def count_words(fields: int, bits: int) -> int:
    """Return how many 32-bit words hold this many packed fields."""
    return math.ceil(fields * bits / 32)
